// How a decoding variant fills its tiles, and the card, when queries are few.
#pragma once

#include "attention/problem.h"

namespace cute_attn {

// The heads of a group lie on top of each other in one tile, so that K and V are read once for all.
// Each has whole warps, which lets every rule go on seeing one head. The keys are split over
// blocks.
struct Stacking {
  static constexpr int kWarpRows = 16;

  Divisor rows;    // Of one head in a tile.
  int heads = 1;   // In a tile.
  Divisor stacks;  // Tiles that one group takes.
  Divisor splits;

  static constexpr Stacking make(const Problem& problem, int tile_queries) {
    int rows = tile_queries;
    while (rows > kWarpRows && rows / 2 >= problem.queries && tile_queries / rows < problem.group) {
      rows /= 2;
    }
    return {rows, tile_queries / rows, tiles_in(problem.group, tile_queries / rows)};
  }
};

}  // namespace cute_attn
