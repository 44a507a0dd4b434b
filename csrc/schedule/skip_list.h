// The lists by which a kernel skips the tiles that a mask hides. passes/skip_list.cuh builds them.
#pragma once

#include "attention/mask.h"

namespace cute_attn {

// A tile to visit. Its index is negative if there is none.
struct Visit {
  int tile;
  TileKind kind;

  CUTE_ATTN_HOST_DEVICE constexpr int encoded() const { return tile * 4 + int(kind); }
  CUTE_ATTN_HOST_DEVICE static constexpr Visit decoded(int entry) {
    return {entry >> 2, TileKind(entry & 3)};
  }
};

// For each tile in a row of tiles, the list names the nearest one at or before it that the mask
// leaves visible.
struct SkipList {
  int* data;  // Encoded visits, as (plane, row, column). It is null if no tile is skipped.
  bool rows_are_keys;
  int tile_queries, tile_keys;
  int rows, columns;  // One row serves all if the mask broadcasts along them.

  static constexpr SkipList make(const Mask& mask, bool rows_are_keys, int queries, int keys,
                                 int tile_queries, int tile_keys) {
    const int query_tiles = ceil_div(queries, tile_queries), key_tiles = ceil_div(keys, tile_keys);
    const int rows = rows_are_keys ? (mask.skips_by_key() ? key_tiles : 1)
                                   : (mask.skips_by_query() ? query_tiles : 1);
    return {nullptr,   rows_are_keys, tile_queries,
            tile_keys, rows,          rows_are_keys ? query_tiles : key_tiles};
  }

  CUTE_ATTN_HOST_DEVICE constexpr int height() const {
    return rows_are_keys ? tile_keys : tile_queries;
  }
  CUTE_ATTN_HOST_DEVICE constexpr int width() const {
    return rows_are_keys ? tile_queries : tile_keys;
  }

  constexpr int64_t size(const Mask& mask) const { return mask.bits.planes() * rows * columns; }

  CUTE_ATTN_HOST_DEVICE constexpr int* row(int plane, int index) const {
    return data ? data + int64_t{plane * rows + (rows > 1 ? index : 0)} * columns : nullptr;
  }
};

}  // namespace cute_attn
