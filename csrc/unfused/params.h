// Attention as separate products over bounded scratch: for head dims whose output does not fit a
// block's registers, and for fp32.
//
// The scores are cut into chunks. For each, one launch writes the weights (and dS) to scratch, and
// others multiply them by V (or by K, Q and dO). fp32 values travel as two fp16 parts.
#pragma once

#include "launch/kernel.h"
#include "schedule/walk.h"
#include "schedule/workspace.h"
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
  Source partial;  // It holds fp32 sums, if the result takes more than one chunk.
  float scale;
  int column_tiles;
};

// A query's sums of P dP and of P over one tile of keys; see summed_delta.cuh. In global memory the
// weight is negated, so that even one of 0 differs from a cleared slot.
struct alignas(8) DeltaTerm {
  static constexpr int kMostTiles = 4;

  float weighted, weight;

  CUTE_ATTN_HOST_DEVICE void add(float p, float grad) { weighted += p * grad, weight += p; }
  CUTE_ATTN_HOST_DEVICE bool has_arrived() const { return __builtin_bit_cast(int, weight) != 0; }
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
  Schedule schedule;  // Its heads count from the chunk's first.
  // A tile of rows has so many work tiles. Each takes one tile of a product, or a few of scores.
  FastDivmod column_tiles;
  SkipList skip_list;
  Source inputs[4];
  int input_count;
  Magnitudes* magnitudes;  // It is null in 16 bits, and if an fp32 call takes fp64 from the start.
  bool has_stand_by;       // If the parts fail, another kernel takes the fp64 engine's place.

  // The phase of the scores uses these.
  Source scores[2];
  int tile_keys;
  TileSum* tile_sums;  // (key tile, head, query) of the chunk
  TileSum* row_sums;   // (head, query), over the chunks so far
  SplitLse* lse;
  Workspace workspace;             // A backward reads its statistics.
  bool through_transforms = true;  // If it is false, dS is the gradient of an additive mask.
  bool sums_delta;                 // The statistics then have a delta of 0.
  DeltaTerm* delta_terms;  // (query, tile of keys); it is null unless a sum spans several tiles.

  // The phases of the products use these.
  Product products[2];
  bool is_first, is_last;  // They place this chunk among those that add to the result.
  float* row_factors;      // A forward has (2, head, query): for the earlier sum, and the result.

  CUTE_ATTN_HOST_DEVICE constexpr int key_tiles() const {
    return ceil_div(chunk.keys.size(), tile_keys);
  }
  CUTE_ATTN_HOST_DEVICE constexpr int64_t rows() const {
    return int64_t{chunk.heads.size()} * chunk.queries.size();
  }
  CUTE_ATTN_HOST_DEVICE constexpr int64_t row_index(int head, int query) const {
    return int64_t{head - chunk.heads.begin} * chunk.queries.size() + query - chunk.queries.begin;
  }

  // Returns the tiles that one row of tiles meets within the chunk.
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
  Source originals[4];  // These are the inputs as the user passed them.
};

constexpr int kPassThreads = 256, kSampleThreads = 1024;

struct RepackParams {
  struct Item {
    Source whole, repacked;
    FastDivmod vectors, rows;  // These count the vectors of a row, and the rows of a head.
    int blocks;
  };

  Problem problem;
  Item tensors[kUserRoles];
  Magnitudes* magnitudes;
  Workspace workspace;  // Only a backward has one.
  int heads_left;       // So many are unfinished before this chunk.
};

// The part of a config that both families have.
struct Tiling {
  static constexpr int queries = 128;

  int dim = 1024;
  int keys = 128;  // A tile of scores is so wide.
  int columns;     // A tile of a product is so wide.
  int parts = 1;   // A value travels in so many 16-bit parts.
  int stages = 0;
  bool holds_queries = false;  // A work tile of scores loads its queries once.

  // Registers hold only one product this wide, so a backward finishes P before it starts dP.
  constexpr bool differentiates_in_turn() const { return keys > 128; }
  constexpr int widest() const { return max(keys, columns); }

  constexpr KernelSpec spec(Pass pass, Family family, int threads, int shared_bytes,
                            int blocks_per_sm) const {
    constexpr int kNever = 1 << 10;  // It pays for the problem's head dims, and not for its own.
    return {.pass = pass,
            .family = family,
            .arithmetic = parts > 1 ? Arithmetic::split : Arithmetic::half,
            .dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = threads,
            .shared_bytes = shared_bytes,
            .blocks_per_sm = blocks_per_sm,
            .hopeless_width = kNever};
  }
};

}  // namespace cute_attn::unfused
