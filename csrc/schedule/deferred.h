// Where a backward that defers dQ keeps dS, for a second launch to multiply by K.
#pragma once

#include "attention/band.h"

namespace cute_attn {

// Whole tiles, as they lay in shared memory, and only those that the band leaves. A tile of keys
// shares a line with its mirror image, each from one end, so a causal head fills a rectangle too.
struct DeferredScores {
  static constexpr int kGradQRows = 128;  // Of the second launch's tiles.

  uint16_t* data = nullptr;
  int key_tiles = 0, line = 0;  // A line holds this many tiles.
  int first_head = 0;           // Of those that are kept now, counted through the batch.
  bool is_complete = false;     // Then this is the second launch.

  // `band` is (key, query).
  static constexpr DeferredScores make(const Band& band, int tile_keys, int tile_queries) {
    DeferredScores result{.key_tiles = tiles_in(band.rows, tile_keys)};
    auto visits = [&](int tile) {
      return band.tiles_seen_by(tile_range(tile, tile_keys), tile_queries).size();
    };
    for (int low = 0, high = result.key_tiles - 1; low <= high; ++low, --high) {
      result.line = greater(result.line, visits(low) + (low < high ? visits(high) : 0));
    }
    return result;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int lines() const { return tiles_in(key_tiles, 2); }

  // `rank` counts the tiles of queries that this tile of keys visits.
  CUTE_ATTN_HOST_DEVICE constexpr int index(int head, int key_tile, int rank) const {
    const int mirror = key_tiles - 1 - key_tile;
    return ((head - first_head) * lines() + lesser(key_tile, mirror)) * line +
           (key_tile <= mirror ? rank : line - 1 - rank);
  }
};

}  // namespace cute_attn
