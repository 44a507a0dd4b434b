// Attention as separate products over bounded scratch: for head dims whose output does not fit a
// block's registers, and for fp32.
//
// The scores are cut into chunks. For each, one launch writes the weights (and dS) to scratch, and
// others multiply them by V (or by K, Q and dO). fp32 values travel as two fp16 parts.
#pragma once

#include "schedule/params.h"
#include "schedule/walk.h"
#include "unfused/magnitudes.h"

namespace cute_attn::unfused {

// Heads count through the whole batch. They are whole groups or lie within one, and the other two
// ranges start on a tile.
struct Chunk {
  Range heads, queries, keys;

  CUTE_ATTN_HOST_DEVICE constexpr Range kv_heads(const Problem& problem) const {
    return {problem.kv_head(heads.begin), problem.kv_head(heads.end - 1) + 1};
  }
};

struct HeadInBatch {
  Sequence sequence;
  int head;
};

CUTE_ATTN_HOST_DEVICE constexpr HeadInBatch head_in_batch(const Problem& problem, int flat_head) {
  const int head = problem.heads.divmod(flat_head);
  return {problem.sequence(flat_head), head};
}

// One of the matrices that a launch of products computes.
struct Product {
  Source result;
  Source partial;  // fp32 sums of earlier chunks, if the result takes more than one.
  float scale;
  int column_tiles;
};

enum class Phase {
  scores,    // inputs Q, K, and in the backward dO, V; writes P, and in the backward dS
  by_query,  // inputs P, V or dS, K
  by_key,    // inputs P, dO, dS, Q
};

struct Params {
  Problem problem;
  Phase phase;
  Chunk chunk;
  Schedule schedule;        // Its heads count from the chunk's first.
  FastDivmod column_tiles;  // For each tile of rows in the schedule; of scores, weights of them.
  SkipList skip_list;
  Source inputs[4];
  int input_count;
  Magnitudes* magnitudes;  // Of an fp32 call; null if it takes fp64 products from the start.

  // Of the scores.
  Source scores[2];
  int tile_keys;

  TileSum* tile_sums;  // (key tile, head, query) of the chunk.
  TileSum* row_sums;   // (head, query), over the chunks so far.
  SplitLse* lse;
  Workspace workspace;             // For its statistics.
  bool through_transforms = true;  // Or dS is the gradient of an additive mask.

  // Of the products.
  Product products[2];

  bool is_first, is_last;  // Of the chunks that add to the result.
  float* row_factors;      // Forward: (2, head, query), for the earlier sum and for the result.

  CUTE_ATTN_HOST_DEVICE constexpr int key_tiles() const {
    return ceil_div(chunk.keys.size(), tile_keys);
  }
  CUTE_ATTN_HOST_DEVICE constexpr int64_t rows() const {
    return int64_t{chunk.heads.size()} * chunk.queries.size();
  }
  CUTE_ATTN_HOST_DEVICE constexpr int64_t row_index(int head, int query) const {
    return int64_t{head - chunk.heads.begin} * chunk.queries.size() + query - chunk.queries.begin;
  }

  // The tiles that one row of tiles meets within the chunk.
  template <bool kByKey>
  CUTE_ATTN_HOST_DEVICE constexpr TileWalk walk(const HeadInBatch& of, int row, int height,
                                                int width) const {
    const auto& [sequence, head] = of;
    const Band& band = sequence.band;
    const Range seen =
        (kByKey ? band.transposed() : band).tiles_seen_by(tile_range(row, height), width);
    const Range within = kByKey ? chunk.queries : chunk.keys;
    const Range tiles{max(seen.begin, tile_of(within.begin, width)),
                      min(seen.end, ceil_div(within.end, width))};
    return TileWalk::along<true>(tiles, problem.mask, skip_list, sequence.batch, head, row);
  }
};

struct Fp64Params : Params {
  Source originals[4];  // The inputs, not repacked.
};

constexpr int kPassThreads = 256, kSampleThreads = 1024;

struct RepackParams {
  struct Item {
    Source whole, repacked;
    FastDivmod vectors, rows;  // Of a row, and of a head.
    int blocks;
  };

  Problem problem;
  Item tensors[kUserRoles];
  Magnitudes* magnitudes;
  Workspace workspace;  // Of a backward.
};

// The shape of a variant. dispatch/variants.def holds the chosen values.
struct Config {
  static constexpr int queries = 128;

  int dim = 1024;
  int keys = 128;  // Of a tile of scores.
  int columns;     // Of a tile of a product.
  int parts = 1;
  int stages = 0;

  constexpr int widest() const { return max(keys, columns); }

  constexpr Geometry geometry(int threads, int shared_bytes) const {
    return {.dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = threads,
            .shared_bytes = shared_bytes,
            .columns = columns,
            .parts = parts};
  }
};

}  // namespace cute_attn::unfused
