// TMA between global memory and tiles, and ldmatrix and stmatrix between tiles and registers.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "attention/lengths.h"
#include "sm90/pipeline.cuh"
#include "tile/fragment.cuh"
#include "tile/swizzled_tile.cuh"

namespace cute_attn::sm90 {

// Where a tile starts in a tensor. TMA reads 0 past the tensor's edges, and does not write there.
struct Origin {
  int batch, head, row, column = 0;
};

CUTE_DEVICE Origin origin_in(Span span, int head, int row) {
  return {span.entry, head, span.first_row + row};
}

// One thread calls the functions from here on.

CUTE_DEVICE void prefetch_map(const TensorMap& map) {
  prefetch_tma_descriptor(reinterpret_cast<const TmaDescriptor*>(&map));
}

// The map's box decides how many rows arrive, from `first_row` of the tile on. It may fill
// kPanels panels with narrower values, which then land in the first of those.
template <int kPanels = 1, class Tile>
CUTE_DEVICE void load_async(Tile& tile, const TensorMap& map, Origin at, uint64_t* barrier,
                            int first_row = 0,
                            TMA::CacheHintSm90 hint = TMA::CacheHintSm90::EVICT_NORMAL) {
  CUTE_UNROLL
  for (int column = 0; column < Tile::kColumns; column += kPanels * Tile::kPanel) {
    SM90_TMA_LOAD_5D::copy(
        &map, barrier, uint64_t(hint), tile.data + column * Tile::kRows + first_row * Tile::kPanel,
        at.column + column, at.row, at.head, at.batch, int{Lengths::kRaggedRows});
  }
}

// Loads contiguous bytes that nobody will read again, so that L2 evicts them first.
CUTE_DEVICE void load_once(void* shared, const void* global, int bytes, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(cast_smem_ptr_to_uint(shared)),
      "l"(global), "r"(bytes), "r"(cast_smem_ptr_to_uint(barrier)),
      "l"(uint64_t(TMA::CacheHintSm90::EVICT_FIRST))
      : "memory");
}

// Loads a ring's next item, once its buffer is free.
template <class Tile, int kStages>
CUTE_DEVICE void load_item(Tile (&buffers)[kStages], Ring<kStages>& ring, unsigned item,
                           const TensorMap& map, Origin at) {
  load_async(buffers[ring.stage(item)], map, at, ring.acquire(item).arrive_expecting(sizeof(Tile)));
}

template <class Tile>
CUTE_DEVICE void prefetch_to_l2(const Tile&, const TensorMap& map, Origin at) {
  CUTE_UNROLL
  for (int column = 0; column < Tile::kColumns; column += Tile::kPanel) {
    SM90_TMA_LOAD_5D::PREFETCH::copy(&map, column, at.row, at.head, at.batch,
                                     int{Lengths::kRaggedRows});
  }
}

CUTE_DEVICE void prefetch_to_l2(const void* global, int bytes) {
  SM90_BULK_COPY_G2S::PREFETCH::copy(global, bytes);
}

template <class Tile>
CUTE_DEVICE void store_async(const Tile& tile, const TensorMap& map, Origin at) {
  CUTE_UNROLL
  for (int row = 0; row < Tile::kRows; row += kWarpRows) {
    CUTE_UNROLL
    for (int column = 0; column < Tile::kColumns; column += Tile::kPanel) {
      SM90_TMA_STORE_5D::copy(&map, tile.data + column * Tile::kRows + row * Tile::kPanel,
                              at.column + column, at.row + row, at.head, at.batch,
                              int{Lengths::kRaggedRows});
    }
  }
  tma_store_arrive();
}

CUTE_DEVICE void store_async(const void* shared, void* global, int bytes) {
  SM90_BULK_COPY_S2G::copy(shared, global, bytes);
  tma_store_arrive();
}

// A whole warp calls the functions from here on.

// Starts loading kRows rows of a tile by cp.async, from `first_row` on. They may lie anywhere:
// find(row of the tile) returns one's start, or null for zeros. Readers need a fence before a
// wgmma.
template <int kRows, class Tile, class Find>
CUTE_DEVICE void gather_async(Tile& tile, int first_row, int columns, Find find) {
  constexpr int kWidth = kVector<typename Tile::Element>;
  constexpr int kAcross = Tile::kPanel / kWidth, kDown = 32 / kAcross;
  const int row = lane_index() / kAcross, column = lane_index() % kAcross * kWidth;
  CUTE_NO_UNROLL
  for (int down = 0; down < kRows; down += 32) {
    const int first = first_row + down;
    const auto own = reinterpret_cast<uint64_t>(find(first + lane_index() % kRows));
    CUTE_UNROLL
    for (int r = 0; r < cute_attn::min(kRows, 32); r += kDown) {
      const auto shared = tile.cursor(first + r % 8 + row, column);
      const uint64_t start = __shfl_sync(kWholeWarp, own, r + row);
      const auto* vectors = reinterpret_cast<const uint128_t*>(start) + column / kWidth;
      CUTE_UNROLL
      for (int c = 0; c < Tile::kColumns; c += Tile::kPanel) {
        SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>::copy(
            vectors[c / kWidth], shared.at(r / 8 * 8, c), start && column + c < columns);
      }
    }
  }
}

// Waits until all but the last kPending of this warp's stores and additions have read their source.
template <int kPending = 0>
CUTE_DEVICE void await_stores() {
  tma_store_wait<kPending>();
  __syncwarp();
}

// Waits until all but the last kPending of them have reached global memory.
template <int kPending = 0>
CUTE_DEVICE void await_landing() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// Calls move(registers, address) for each 16 x 16 block of a warp's 16-bit fragment, whose first
// row lies at `first` in a view of a tile.
template <int kColumns, class Registers, class View, class Move>
CUTE_DEVICE void for_each_block(Registers* registers, const View& view, int first, Move move) {
  const unsigned lane = lane_index() % 8, down = lane_index() / 8 % 2 * 8,
                 across = lane_index() / 16 * 8;
  const auto cursor = View::kTransposed ? view.tile.cursor(across + lane, first + down)
                                        : view.tile.cursor(first + down + lane, across);
  CUTE_UNROLL
  for (int k = 0; k < kColumns; k += 16) {
    move(registers + k / 4, View::kTransposed ? cursor.at(k, 0) : cursor.at(0, k));
  }
}

template <class Tensor, class View>
CUTE_DEVICE void store_rows(const Tensor& fragment, const View& view, int first) {
  using Store = conditional_t<View::kTransposed, SM90_U16x8_STSM_T, SM90_U32x4_STSM_N>;
  compiler_fence();
  for_each_block<View::kDepth>(
      registers(fragment), view, first,
      [](const uint32_t* r, uint128_t& address) { Store::copy(r[0], r[1], r[2], r[3], address); });
}

template <class View, int kColumns = View::kDepth>
CUTE_DEVICE auto load_rows(const View& view, int first, Int<kColumns> = {}) {
  using Load = conditional_t<View::kTransposed, SM75_U16x8_LDSM_T, SM75_U32x4_LDSM_N>;
  Fragment<typename View::Tile::Element, 1, kColumns / 8> fragment;
  for_each_block<kColumns>(
      reinterpret_cast<uint32_t*>(fragment.data()), view, first,
      [](uint32_t* r, uint128_t& address) { Load::copy(address, r[0], r[1], r[2], r[3]); });
  return fragment;
}

// Has TMA store a warp's 16-bit rows, from a buffer that is the warp's own.
template <class Tensor, class Tile>
CUTE_DEVICE void store_rounded_rows_async(const Tensor& fragment, Tile& store_buffer,
                                          const TensorMap& map, Origin at) {
  store_rows(fragment, store_buffer.view(), 0);
  publish_to_async();
  if (elect_one_sync()) store_async(store_buffer, map, at);
}

template <class Tensor, class Tile>
CUTE_DEVICE void store_rows_async(const Tensor& accumulator, Tile& store_buffer,
                                  const TensorMap& map, Origin at) {
  store_rounded_rows_async(rounded<typename Tile::Element>(accumulator), store_buffer, map, at);
}

// Does the same for `rows` of `columns` that follow each other in global memory and are narrower
// than the tile. A tensor map would write them row by row, and L2 pays for each partly written
// sector.
template <class Tensor, class Tile>
CUTE_DEVICE void store_adjacent_rows_async(const Tensor& accumulator, Tile& store_buffer,
                                           typename Tile::Element* global, int rows, int columns) {
  using Element = typename Tile::Element;
  const auto values = rounded<Element>(accumulator);
  const int row = lane_index() % 16, across = lane_index() / 16 * 8;
  Element* own = store_buffer.data + row * columns + across;
  Element* spare = store_buffer.data + 16 * columns + 8 * row;
  compiler_fence();
  CUTE_UNROLL
  for (int k = 0; k < Tile::kColumns; k += 16) {
    const uint32_t* r = registers(values) + k / 4;
    auto* address = reinterpret_cast<uint128_t*>(k + across < columns ? own + k : spare);
    SM90_U32x4_STSM_N::copy(r[0], r[1], r[2], r[3], *address);
  }
  publish_to_async();
  if (rows > 0 && elect_one_sync())
    store_async(&store_buffer, global, rows * columns * sizeof(Element));
}

}  // namespace cute_attn::sm90
