// GQA packing and split-KV: how a decoding variant fills its tiles and the card when queries are
// few.
#pragma once

#include "attention/problem.h"

namespace cute_attn {

// The query heads of a GQA group lie on top of each other in one tile, so that K and V are read
// once for all of them. The score rules know one head a warp, so heads share a warp only if no
// rule tells them apart. The keys are split over blocks, and the combine pass merges the results.
struct GqaPacking {
  static constexpr int kWarpRows = 16;

  FastDivmod rows;   // One head takes so many rows of a tile, a power of two.
  int heads = 1;     // A tile holds so many heads.
  FastDivmod packs;  // A group takes so many tiles.
  FastDivmod splits;

  static constexpr GqaPacking make(const Problem& problem, int tile_queries) {
    const int least_rows = problem.tells_heads_apart() || problem.dtypes.is_fp32() ? kWarpRows : 1;
    int rows = tile_queries;
    while (rows > least_rows && rows / 2 >= problem.queries &&
           tile_queries / rows < problem.group) {
      rows /= 2;
    }
    return {rows, tile_queries / rows, ceil_div(problem.group, tile_queries / rows)};
  }
};

}  // namespace cute_attn
