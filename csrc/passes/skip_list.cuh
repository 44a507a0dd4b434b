// Classes a kernel's tiles by their cells, and links each to the nearest visible one.
#pragma once

#include "passes/config.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

// The union of the flags of one in `parts` of a tile's rows of cells.
CUTE_DEVICE uint32_t tile_flags(const Mask& mask, const Links& links, int64_t plane, int query_tile,
                                int key_tile, int part, int parts) {
  auto cells = [](Range tile, int cell, int count) {
    return count == 1 ? Range{0, 1}
                      : Range{tile_of(tile.begin, cell), lesser(tiles_in(tile.end, cell), count)};
  };
  const Range rows =
      cells(tile_range(query_tile, links.tile_queries), Mask::kCellQueries, mask.cell_rows);
  const Range columns =
      cells(tile_range(key_tile, links.tile_keys), Mask::kCellKeys, mask.cell_columns);
  uint32_t flags = 0;
  for (int row = rows.begin + part; row < rows.end; row += parts) {
    const uint8_t* cell = mask.cells + (plane * mask.cell_rows + row) * mask.cell_columns;
#pragma unroll 8
    for (int column = columns.begin; column < columns.end; ++column) flags |= cell[column];
  }
  return flags;
}

// A block takes a row of tiles, 32 at a time. Its warps share the rows of cells.
CUTE_DEVICE void link(const LinkParams& params) {
  constexpr int kWarps = kMaskThreads / 32;
  __shared__ uint32_t warp_flags[kWarps][32];
  const auto& [mask, links] = params;
  const int64_t plane = blockIdx.x / links.rows;
  const int row = blockIdx.x % links.rows;
  int carried = Visit{-1, TileKind::open}.encoded();
  for (int first = 0; first < links.columns; first += 32) {
    const int tile = first + lane_index();
    const int query_tile = links.rows_are_keys ? tile : row,
              key_tile = links.rows_are_keys ? row : tile;
    warp_flags[warp_index()][lane_index()] =
        tile < links.columns
            ? tile_flags(mask, links, plane, query_tile, key_tile, warp_index(), kWarps)
            : 0;
    __syncthreads();
    uint32_t flags = 0;
    for (const auto& of_warp : warp_flags) flags |= of_warp[lane_index()];
    __syncthreads();

    const TileKind kind = flags & Mask::kValued   ? TileKind::values
                          : flags & Mask::kHidden ? TileKind::bits
                                                  : TileKind::open;
    const uint32_t visible =
        __ballot_sync(kWholeWarp, flags & Mask::kVisible) & low_bits(lane_index() + 1);
    const int nearest = __shfl_sync(kWholeWarp, Visit{tile, kind}.encoded(), 31 - __clz(visible));
    const int link = visible ? nearest : carried;
    if (warp_index() == 0 && tile < links.columns) links.row(plane, row)[tile] = link;
    carried = __shfl_sync(kWholeWarp, link, 31);
  }
}

}  // namespace cute_attn::passes
