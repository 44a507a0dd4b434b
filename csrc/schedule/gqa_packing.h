// GQA packing: how a decoding kernel fills its tiles when queries are few.
#pragma once

#include "attention/problem.h"

namespace cute_attn {

// The query heads of a GQA group lie on top of each other in one tile, so that K and V are read
// once for all of them. The score rules know one head a warp, so heads share a warp only if no
// rule tells them apart.
struct GqaPacking {
  static constexpr int kWarpRows = 16;

  int log_rows;     // One head takes 2^log_rows rows of a tile.
  int heads;        // A tile holds so many heads.
  int packs;        // The group takes so many tiles for the same queries.
  int query_tiles;  // A head's queries take so many tiles.

  // Returns the packing with the fewest tiles, and of those the one whose heads lie closest.
  CUTE_ATTN_HOST_DEVICE static constexpr GqaPacking make(const Problem& problem, int queries,
                                                         int tile_queries) {
    const bool takes_warps = problem.tells_heads_apart() || problem.dtypes.is_fp32();
    const int log_tile = floor_log2(tile_queries);
    auto packing = [&](int log_rows) {
      const int log_heads = log_tile - log_rows;
      return GqaPacking{log_rows, min(1 << log_heads, problem.group),
                        ((problem.group - 1) >> log_heads) + 1, ((queries - 1) >> log_rows) + 1};
    };
    GqaPacking best = packing(log_tile);
    for (int log_rows = log_tile - 1; log_rows >= (takes_warps ? floor_log2(kWarpRows) : 0);
         --log_rows) {
      if (packing(log_rows).tiles() <= best.tiles()) best = packing(log_rows);
    }
    return best;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int rows() const { return 1 << log_rows; }
  CUTE_ATTN_HOST_DEVICE constexpr int tiles() const { return packs * query_tiles; }
};

}  // namespace cute_attn
