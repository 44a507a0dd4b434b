// How the gradient of an additive mask is summed over the dims along which it broadcasts.
#pragma once

#include "attention/tile_coord.h"
#include "schedule/backward_params.h"

namespace cute_attn {

// The sizes of a mask as the user shaped it. Its batch divides the problem's.
struct MaskShape {
  int batch, heads, queries, keys;

  bool operator==(const MaskShape&) const = default;
};

// The kernel writes (splits, batch, heads, rows, columns). The `sum_partials` pass adds up the
// little that is left: the splits, which exist to fill the card, and one tile's rows or columns
// where the mask has only one.
struct MaskGradient {
  void* data;
  bool is_fp32;  // Otherwise the data has Q's dtype.
  int splits, rows, columns;
  int tile_queries, tile_keys;
  FastDivmod batches, heads, query_tiles, key_tiles;  // These are the gradient's sizes.
  // These count the terms that add to each tile of the gradient.
  FastDivmod repeat, summed_heads, summed_query_tiles, summed_key_tiles;

  static constexpr MaskGradient make(const Problem& problem, MaskShape shape, int tile_queries,
                                     int tile_keys, int resident_blocks) {
    const int rows = shape.queries > 1 ? problem.queries : min(problem.queries, tile_queries);
    const int columns = shape.keys > 1 ? problem.keys : min(problem.keys, tile_keys);
    MaskGradient result{
        .splits = 1,
        .rows = rows,
        .columns = columns,
        .tile_queries = tile_queries,
        .tile_keys = tile_keys,
        .batches = shape.batch,
        .heads = shape.heads,
        .query_tiles = ceil_div(rows, tile_queries),
        .key_tiles = ceil_div(columns, tile_keys),
        .repeat = problem.batch / shape.batch,
        .summed_heads = problem.heads / shape.heads,
        .summed_query_tiles = shape.queries > 1 ? 1 : ceil_div(problem.queries, tile_queries),
        .summed_key_tiles = shape.keys > 1 ? 1 : ceil_div(problem.keys, tile_keys)};
    // One wave fills the card. More keep the last from being half empty, but each split's result
    // costs as much as a term or two.
    constexpr int kSomeTerms = 4, kMostWaves = 8, kManyTerms = 64;
    auto splits_for = [&](int waves, int least_terms) {
      return min(waves * resident_blocks / result.blocks(), result.terms() / least_terms);
    };
    const int wanted = max(max(splits_for(1, 1), splits_for(2, kSomeTerms)),
                           max(splits_for(kMostWaves, kManyTerms), 1));
    result.splits = ceil_div(result.terms(), ceil_div(result.terms(), wanted));
    return result;
  }

  constexpr int64_t blocks() const {
    return int64_t{splits} * batches * heads * query_tiles * key_tiles;
  }

  constexpr int64_t size_of_a_split() const { return int64_t{batches} * heads * rows * columns; }

  CUTE_ATTN_HOST_DEVICE constexpr int terms() const {
    return repeat * summed_heads * summed_query_tiles * summed_key_tiles;
  }

  CUTE_ATTN_HOST_DEVICE constexpr bool sums_one_tile() const {
    return summed_query_tiles * summed_key_tiles == 1;
  }

  // Returns whether the kernel's result is the gradient, with nothing left to sum.
  constexpr bool is_final(MaskShape shape) const {
    return splits == 1 && rows == shape.queries && columns == shape.keys;
  }

  struct Block {
    int64_t plane;  // The index of (split, batch, head).
    int batch, head, query_tile, key_tile;
    Range terms;
  };

  CUTE_ATTN_HOST_DEVICE constexpr Block block(int index, const Band& band) const {
    const int key_tile = key_tiles.divmod(index), query_tile = query_tiles.divmod(index),
              plane = index;
    const int head = heads.divmod(index), batch = batches.divmod(index);
    const int per_split = ceil_div(terms(), splits);
    const bool unseen =
        sums_one_tile() &&
        !band.tiles_seen_by(tile_range(query_tile, tile_queries), tile_keys).contains(key_tile);
    const Range own_terms{index * per_split, unseen ? 0 : min((index + 1) * per_split, terms())};
    return {plane, batch, head, query_tile, key_tile, own_terms};
  }

  // Along each dim, either the block's coordinate or the term's is 0.
  CUTE_ATTN_HOST_DEVICE constexpr TileCoord coord(const Block& block, int term) const {
    const int key_tile = block.key_tile + summed_key_tiles.divmod(term);
    const int query_tile = block.query_tile + summed_query_tiles.divmod(term);
    const int head = block.head + summed_heads.divmod(term);
    return {block.batch * repeat + term, head, query_tile * tile_queries, key_tile * tile_keys,
            TileKind::values};
  }
};

struct MaskGradientParams : WorkspaceParams {
  MaskGradient gradient;
};

}  // namespace cute_attn
