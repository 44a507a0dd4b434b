// The lists by which a kernel skips the tiles that a mask hides. passes/skip_list.cuh builds them.
#pragma once

#include "attention/mask.h"

namespace cute_attn {

// A tile to visit. Its index is negative if there is none.
struct Visit {
  int tile;
  TileKind kind;

  CUTE_ATTN_HOST_DEVICE constexpr int encoded() const { return tile * 4 + int(kind); }
  CUTE_ATTN_HOST_DEVICE static constexpr Visit decoded(int link) {
    return {link >> 2, TileKind(link & 3)};
  }
};

// For each tile of a row of tiles, the nearest one at or before it that the mask leaves visible.
struct Links {
  int* data;  // (plane, row, column) of encoded visits; null if tiles are not skipped.
  bool rows_are_keys;
  int tile_queries, tile_keys;
  int rows, columns;  // One row serves all if the mask broadcasts along them.

  static constexpr Links make(const Mask& mask, bool rows_are_keys, int queries, int keys,
                              int tile_queries, int tile_keys) {
    const int query_tiles = tiles_in(queries, tile_queries), key_tiles = tiles_in(keys, tile_keys);
    const int rows =
        rows_are_keys ? (mask.key_stride ? key_tiles : 1) : (mask.query_stride ? query_tiles : 1);
    return {nullptr,   rows_are_keys, tile_queries,
            tile_keys, rows,          rows_are_keys ? query_tiles : key_tiles};
  }

  constexpr int64_t size(const Mask& mask) const { return mask.planes() * rows * columns; }

  CUTE_ATTN_HOST_DEVICE constexpr int* row(int64_t plane, int index) const {
    return data ? data + (plane * rows + (rows > 1 ? index : 0)) * columns : nullptr;
  }
};

}  // namespace cute_attn
