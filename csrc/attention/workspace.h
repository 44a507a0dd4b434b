// The backward's scratch memory: statistics of each query, and fp32 accumulators for dQ.
#pragma once

#include "primitives/integer.h"

namespace cute_attn {

// What the backward needs of each query in a tile, as one contiguous copy.
template <int kQueries>
struct alignas(16) QueryStats {
  float shift[kQueries];     // See SplitLse.
  float log2_sum[kQueries];  // SplitLse::rest in base 2; +inf where the query sees no key.
  float delta[kQueries];     // dO . O, less the gradient of the LSE.
};

constexpr int kStatsPerQuery = sizeof(QueryStats<4>) / sizeof(float) / 4;

// dQ accumulates in the order of the MMA fragments, so that a warp's additions are contiguous: 16 x
// 8 atoms in row-major order, and inside an atom each lane's four values in runs of `run`.
struct Workspace {
  static constexpr int kAtomRows = 16, kAtomColumns = 8, kAtomSize = kAtomRows * kAtomColumns;
  static constexpr int kTokensPerTile = 8;

  float* stats;   // (flat head, tile) of QueryStats<tile_queries>
  float* grad_q;  // (flat head, queries / 16, dim / 8, atom)
  int* tokens;    // (flat head, tile, warp), for Turnstile; null if the order of additions is free.
  int tile_queries;
  int queries;  // Padded to whole tiles.
  int dim;      // Padded to the kernel's head dim; 0 if the kernel writes dQ itself.
  int run;      // 1 for scalar additions, 4 for vector additions.

  constexpr int64_t stats_size(int64_t heads) const { return heads * queries * kStatsPerQuery; }
  constexpr int64_t grad_q_size(int64_t heads) const { return heads * queries * dim; }

  CUTE_ATTN_HOST_DEVICE float* tile_stats(int64_t flat_head, int tile) const {
    return stats + (flat_head * queries + tile * tile_queries) * kStatsPerQuery;
  }

  // A query's entry in one of the arrays of its QueryStats.
  CUTE_ATTN_HOST_DEVICE float& stat(int64_t flat_head, int query, int array) const {
    const int tile = tile_of(query, tile_queries);
    return tile_stats(flat_head, tile)[query + (array - tile) * tile_queries];
  }

  constexpr int64_t tokens_size(int64_t heads) const {
    return heads * (queries / tile_queries) * kTokensPerTile;
  }

  CUTE_ATTN_HOST_DEVICE int* tile_tokens(int64_t flat_head, int tile) const {
    return tokens + (flat_head * tile_of(queries, tile_queries) + tile) * kTokensPerTile;
  }

  // The strip of atoms that starts at `query`, a multiple of 16.
  CUTE_ATTN_HOST_DEVICE float* grad_q_strip(int64_t flat_head, int query) const {
    return grad_q + (flat_head * queries + query) * dim;
  }

  // The distance from a strip to the atom that holds (row, column).
  CUTE_ATTN_HOST_DEVICE static constexpr int atom_offset(unsigned row, unsigned column, int dim) {
    return row / kAtomRows * kAtomRows * dim + column / kAtomColumns * kAtomSize;
  }

  CUTE_ATTN_HOST_DEVICE static constexpr int offset_in_atom(int lane, int value, int run) {
    return value / run * 32 * run + lane * run + value % run;
  }
};

}  // namespace cute_attn
