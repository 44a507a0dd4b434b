// The backward's scratch memory: statistics of each query, and fp32 accumulators for dQ.
#pragma once

#include "attention/problem.h"
#include "attention/statistics.h"

namespace cute_attn {

// dQ accumulates in the order of the MMA fragments, so that a warp's additions are contiguous: the
// 16 x 8 atoms are in row-major order, and inside an atom each lane's four values come in runs of
// `run`.
//
// Where walks are split, dK and dV accumulate too. They lie side by side in a second workspace,
// that of the transposed problem, which has no statistics.
struct Workspace {
  static constexpr int kAtomRows = 16, kAtomColumns = 8, kAtomSize = kAtomRows * kAtomColumns;
  static constexpr int kSemaphoresPerTile = 16;

  float* stats;   // (tile) of QueryStats<tile_queries>
  float* grad_q;  // (tile, tile_queries / 16, dim / 8, atom)

  int* semaphores;  // (tile, warp); null unless dQ must be deterministic.

  FastDivmod tile_queries;
  int tiles;  // One head has so many, in a batch entry or in all packed sequences.
  int dim;    // The kernel's head dim, or 0 if the kernel writes dQ itself.
  int run;    // 1 for scalar additions, 4 for vector additions.
  int heads;
  // For determinism, blocks that run at the same time may add to different copies of the
  // accumulators and the semaphores. The postprocess sums those in order.
  FastDivmod copies = 1;
  int tiles_of_a_copy;
  // If set, dQ's accumulators are plain (head, token, dim) of so many packed tokens, with no atoms.
  int dense_tokens = 0;

  // Every packed sequence starts a tile of its own, which many short ones would leave mostly empty.
  static constexpr bool would_be_sparse(const Problem& problem) {
    constexpr int kLeastMeanLength = 80, kLeastSequences = 256;
    return problem.is_packed() && problem.batch >= kLeastSequences &&
           problem.query_lengths.tokens < int64_t{kLeastMeanLength} * problem.batch;
  }

  static constexpr Workspace make(const Problem& problem, int tile_queries, int dim, int run) {
    const int tiles = problem.is_packed()
                          ? problem.query_lengths.tokens / tile_queries + problem.batch
                          : ceil_div(problem.queries, tile_queries);
    return {.tile_queries = tile_queries,
            .tiles = tiles,
            .dim = dim,
            .run = run,
            .heads = problem.heads,
            .tiles_of_a_copy = (problem.is_packed() ? 1 : problem.batch) * problem.heads * tiles};
  }

  CUTE_ATTN_HOST_DEVICE constexpr int64_t floats_of_a_copy() const {
    return (dense_tokens ? int64_t{heads} * dense_tokens
                         : int64_t{tiles_of_a_copy} * tile_queries) *
           dim;
  }

  // Each packed sequence starts a tile of its own. One spare tile for each earlier sequence leaves
  // room for that.
  CUTE_ATTN_HOST_DEVICE constexpr int packed_tile(int batch, int first_token) const {
    return tile_queries.quotient(first_token) + batch;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int64_t first_tile(const Sequence& sequence, int head) const {
    return sequence.is_packed
               ? int64_t{head} * tiles + packed_tile(sequence.batch, sequence.first_token())
               : (int64_t{sequence.batch} * heads + head) * tiles;
  }

  // Returns what to add to a tile's index, to reach the copy that belongs to this adder.
  CUTE_ATTN_HOST_DEVICE constexpr int copy_offset(int adder) const {
    return copies.remainder(adder) * tiles_of_a_copy;
  }

  CUTE_ATTN_HOST_DEVICE float* tile_stats(int64_t tile) const {
    return stats + tile * (tile_queries * kStatsPerQuery);
  }

  // Returns a query's entry in one of the arrays of its QueryStats.
  CUTE_ATTN_HOST_DEVICE float& stat(int64_t first_tile, int query, int array) const {
    const int within = tile_queries.divmod(query);
    return tile_stats(first_tile + query)[array * tile_queries + within];
  }

  CUTE_ATTN_HOST_DEVICE int* tile_semaphores(int64_t tile) const {
    return semaphores + tile * kSemaphoresPerTile;
  }

  // Returns the row of atoms that starts at `query`, a multiple of 16.
  CUTE_ATTN_HOST_DEVICE float* grad_q_rows(int64_t first_tile, int query) const {
    return grad_q + (first_tile * tile_queries + query) * dim;
  }

  CUTE_ATTN_HOST_DEVICE float* dense_row(const Sequence& sequence, int head, int query) const {
    return grad_q + (int64_t{head} * dense_tokens + sequence.first_token() + query) * dim;
  }

  // Returns the distance from a row of atoms to the atom that holds (row, column).
  CUTE_ATTN_HOST_DEVICE static constexpr int atom_offset(unsigned row, unsigned column, int dim) {
    return row / kAtomRows * kAtomRows * dim + column / kAtomColumns * kAtomSize;
  }

  CUTE_ATTN_HOST_DEVICE static constexpr int offset_in_atom(int lane, int value, int run) {
    return value / run * 32 * run + lane * run + value % run;
  }

  // Returns the distance from a row of atoms to an element.
  CUTE_ATTN_HOST_DEVICE static constexpr int offset_of(unsigned row, unsigned column, int dim,
                                                       int run) {
    return atom_offset(row, column, dim) +
           offset_in_atom(row % 8 * 4 + column % 8 / 2, row / 8 % 2 * 2 + column % 2, run);
  }
};

}  // namespace cute_attn
