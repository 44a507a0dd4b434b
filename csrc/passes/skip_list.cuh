// Builds a SkipList from the mask's cells, from a sparse mask's blocks, or from a key mask itself.
#pragma once

#include "attention/key_mask.cuh"
#include "passes/fills.cuh"
#include "passes/summarize.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

// Returns the union of the flags in every `warps`-th row of a tile's cells. An anchored cell of
// more than `deepest` is not visible.
CUTE_DEVICE uint32_t tile_flags(const SkipListParams& params, uint32_t deepest, int64_t plane,
                                int query_tile, int key_tile, int warp, int warps) {
  const Mask& mask = params.mask;
  const SkipList& skip_list = params.skip_list;
  auto cells = [](Range tile, int cell, int count) {
    return count == 1 ? Range{0, 1}
                      : Range{tile_of(tile.begin, cell), min(ceil_div(tile.end, cell), count)};
  };
  const Range rows =
      cells(tile_range(query_tile, skip_list.tile_queries), Mask::kCellQueries, mask.cell_rows);
  const Range columns =
      cells(tile_range(key_tile, skip_list.tile_keys), Mask::kCellKeys, mask.cell_columns);
  uint32_t flags = 0;
  for (int row = rows.begin + warp; row < rows.end; row += warps) {
    const int64_t flat_row = plane * mask.cell_rows + row, first = flat_row * mask.cell_columns;
    const bool has_fills = deepest < depth_of(-kInfinity) && params.fills.is_anchored[flat_row];
#pragma unroll 8
    for (int column = columns.begin; column < columns.end; ++column) {
      const bool is_filled = has_fills && params.fills.depths[first + column] > deepest;
      flags |= mask.cells[first + column] & ~(is_filled ? kVisible : 0);
    }
  }
  return flags;
}

// Returns the flags of a tile's keys, of which each warp takes a part.
template <class Element>
CUTE_DEVICE uint32_t key_tile_flags(const SkipListParams& params, int64_t plane, int key_tile,
                                    int warp, int warps) {
  constexpr int kInFlight = 16;
  const Mask& mask = params.mask;
  const KeyMask<Element> row(mask, unsigned(plane) / mask.heads * mask.repeat,
                             unsigned(plane) % mask.heads, params.keys);
  const Range keys = tile_range(key_tile, params.skip_list.tile_keys);
  uint32_t flags = 0;
  for (int first = keys.begin + warp * kInFlight; first < keys.end; first += warps * kInFlight) {
    float terms[kInFlight];
    row.load(terms, [&](int i) { return first + i; });
    CUTE_UNROLL
    for (float term : terms)
      flags |= term == -kInfinity ? kHidden : kVisible | (term != 0 ? kValued : 0);
  }
  return flags;
}

// A block takes a row of tiles, 32 at a time. Its warps divide the rows of cells.
template <class Element>
CUTE_DEVICE void build_skip_list(const SkipListParams& params) {
  __shared__ uint32_t warp_flags[kMaskThreads / 32][32];
  const int warps = blockDim.x / 32;
  const SkipList& skip_list = params.skip_list;
  const uint32_t deepest = deepest_with_weight(params.fills, params.scale);
  const int64_t plane = blockIdx.x / skip_list.rows;
  const int row = blockIdx.x % skip_list.rows;
  const Range seen =
      params.band.tiles_seen_by(tile_range(row, skip_list.height()), skip_list.width());
  int carried = Visit{-1, TileKind::open}.encoded(), steps = 0;
  for (int first = 0; first < skip_list.columns; first += 32) {
    const int tile = first + lane_index();
    const int query_tile = skip_list.rows_are_keys ? tile : row,
              key_tile = skip_list.rows_are_keys ? row : tile;
    warp_flags[warp_index()][lane_index()] =
        tile >= skip_list.columns ? 0
        : params.mask.is_sparse()
            ? params.mask.bits.flags(plane, tile_range(query_tile, skip_list.tile_queries),
                                     tile_range(key_tile, skip_list.tile_keys), warp_index(), warps)
        : params.mask.cells
            ? tile_flags(params, deepest, plane, query_tile, key_tile, warp_index(), warps)
            : key_tile_flags<Element>(params, plane, key_tile, warp_index(), warps);
    __syncthreads();
    uint32_t flags = 0;
    for (int warp = 0; warp < warps; ++warp) flags |= warp_flags[warp][lane_index()];
    __syncthreads();

    const TileKind kind = params.mask.kind_of(flags);
    const uint32_t visible =
        __ballot_sync(kWholeWarp, flags & kVisible) & low_bits(lane_index() + 1);
    const int nearest = __shfl_sync(kWholeWarp, Visit{tile, kind}.encoded(), 31 - __clz(visible));
    const int entry = visible ? nearest : carried;
    if (warp_index() == 0 && tile < skip_list.columns) skip_list.row(plane, row)[tile] = entry;
    carried = __shfl_sync(kWholeWarp, entry, 31);
    steps += (flags & kVisible) && seen.contains(tile);
  }
  steps = lanes_sum<32>(steps);
  if (params.steps && threadIdx.x == 0) params.steps[blockIdx.x] = steps;
}

}  // namespace cute_attn::passes
