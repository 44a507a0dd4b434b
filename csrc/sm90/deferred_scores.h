// Where a backward that defers dQ keeps dS, for a second launch to multiply by K.
#pragma once

#include "attention/band.h"

namespace cute_attn::sm90 {

// dS is stored as whole tiles, in their shared-memory layout, and only the tiles that the band
// leaves. Tile i of the keys fills a line from its left end, and tile n - 1 - i fills the same line
// from its right end, so the triangle of a causal head packs into a rectangle.
struct DeferredScores {
  static constexpr int kGradQRows = 128;  // A work tile of the second launch has so many queries.

  uint16_t* data = nullptr;
  int key_tiles = 0, line = 0;  // A line holds this many tiles.
  int first_head = 0;           // The first head of the current chunk, counted through the batch.
  bool is_complete = false;     // It is set for the second launch.

  // `band` is (key, query).
  static constexpr DeferredScores make(const Band& band, int tile_keys, int tile_queries) {
    DeferredScores result{.key_tiles = ceil_div(band.rows, tile_keys)};
    auto visits = [&](int tile) {
      return band.tiles_seen_by(tile_range(tile, tile_keys), tile_queries).size();
    };
    for (int low = 0, high = result.key_tiles - 1; low <= high; ++low, --high) {
      result.line = max(result.line, visits(low) + (low < high ? visits(high) : 0));
    }
    return result;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int lines() const { return ceil_div(key_tiles, 2); }

  // `rank` counts the tiles of queries that this tile of keys visits.
  CUTE_ATTN_HOST_DEVICE constexpr int index(int head, int key_tile, int rank) const {
    const int mirror = key_tiles - 1 - key_tile;
    return ((head - first_head) * lines() + min(key_tile, mirror)) * line +
           (key_tile <= mirror ? rank : line - 1 - rank);
  }
};

}  // namespace cute_attn::sm90
