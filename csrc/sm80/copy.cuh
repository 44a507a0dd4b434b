// Copies by a block, or by one warp, between global memory and tiles.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "attention/lengths.h"
#include "tile/swizzled_tile.cuh"

namespace cute_attn::sm80 {

// A place in a row of global memory, and whether the row exists.
struct RowAddress {
  char* address;
  bool exists;
};

// The rows of one head in global memory. Only `rows` x `columns` elements exist.
template <class Element>
struct GlobalRows {
  Element* data;
  unsigned stride;  // In bytes.
  int rows, columns;
  int first = 0;  // Where the tile starts.

  CUTE_DEVICE GlobalRows from(int row) const { return {data, stride, rows, columns, row}; }
  CUTE_DEVICE GlobalRows from_column(int column) const {
    return {data + column, stride, rows, columns - column, first};
  }

  CUTE_DEVICE RowAddress at(int row, int column) const {
    const unsigned index = first + row;
    return {reinterpret_cast<char*>(data + column) + uint64_t{index} * stride, int(index) < rows};
  }
};

// Rows that lie anywhere: find(row of the tile) returns one's start, or null.
template <class Find>
struct GatheredRows {
  int columns;
  Find find;

  CUTE_DEVICE RowAddress at(int row, int column) const {
    auto* start = find(row);
    return {reinterpret_cast<char*>(start + column), start != nullptr};
  }
};

template <class Element>
CUTE_DEVICE GlobalRows<Element> head_rows(const Operand& operand, Span span, int head,
                                          int columns) {
  const unsigned stride = unsigned(operand.row_stride) * sizeof(Element);
  return {operand.row<Element>(span.entry, head, span.first_row), stride, span.length, columns};
}

// Divides a tile's 16-byte vectors among kThreads, and calls visit(shared, global, exists) for
// each.
template <int kThreads, class Tile, class Rows, class Visit>
CUTE_DEVICE void for_each_vector(Tile& tile, const Rows& global, Visit visit) {
  constexpr int kWidth = kVector<typename Tile::Element>;
  constexpr int kAcross = Tile::kPanel / kWidth, kDown = kThreads / kAcross;
  static_assert(Tile::kRows % kDown == 0, "the threads must cover whole rows of the tile");
  const unsigned thread = not_hoisted(kThreads == 32 ? lane_index() : threadIdx.x);
  const int row = thread / kAcross;
  const int column = thread % kAcross * kWidth;
  CUTE_UNROLL
  for (int r = 0; r < Tile::kRows; r += kDown) {
    const auto shared = tile.cursor(row + r % 8, column);  // A cursor moves by 8 rows at a time.
    const auto [address, exists] = global.at(row + r, column);
    const int columns = not_hoisted(exists ? global.columns : 0);
    auto* vectors = reinterpret_cast<uint128_t*>(address);
    CUTE_UNROLL
    for (int c = 0; c < Tile::kColumns; c += Tile::kPanel) {
      visit(shared.at(r / 8 * 8, c), vectors[c / kWidth], column + c < columns);
    }
  }
}

// Starts loading a tile. What lies past the end reads as 0.
template <int kThreads, class Tile, class Rows>
CUTE_DEVICE void load_async(Tile& tile, const Rows& global) {
  for_each_vector<kThreads>(tile, global, [](uint128_t& shared, uint128_t& source, bool exists) {
    SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>::copy(source, shared, exists);
  });
}

// Does the same for a tile that nobody will read again, so that L2 evicts it first.
template <int kThreads, class Tile, class Rows>
CUTE_DEVICE void load_once_async(Tile& tile, const Rows& global) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  for_each_vector<kThreads>(tile, global, [&](uint128_t& shared, uint128_t& source, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                     cast_smem_ptr_to_uint(&shared)),
                 "l"(&source), "r"(exists ? 16 : 0), "l"(policy));
  });
}

template <int kThreads, class Struct>
CUTE_DEVICE void load_struct_async(Struct& shared, const void* global) {
  constexpr int kVectors = sizeof(Struct) / sizeof(uint128_t);
  static_assert(kVectors <= kThreads, "each thread copies at most one vector");
  if (threadIdx.x < kVectors) {
    SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>::copy(static_cast<const uint128_t*>(global)[threadIdx.x],
                                               reinterpret_cast<uint128_t*>(&shared)[threadIdx.x]);
  }
}

// Waits until the whole block's loads have landed.
CUTE_DEVICE void await_loads() {
  cp_async_wait<0>();
  __syncthreads();
}

template <int kThreads, class Tile, class Rows>
CUTE_DEVICE void store_tile(Tile& tile, const Rows& global) {
  for_each_vector<kThreads>(tile, global, [](uint128_t& shared, uint128_t& target, bool exists) {
    if (exists) reinterpret_cast<uint4&>(target) = reinterpret_cast<uint4&>(shared);
  });
}

// Writes a Matrix straight from the registers.
template <class Values, class Element>
CUTE_DEVICE void store_pairs(const Values& values, const GlobalRows<Element>& global) {
  using Pair = conditional_t<sizeof(Element) == 2, uint32_t, float2>;
  CUTE_UNROLL
  for (int r = 0; r < Values::kRows; ++r) {
    const int row = global.first + values.row(r);
    const int columns = row < global.rows ? global.columns - values.column(0) : 0;
    char* start = reinterpret_cast<char*>(global.data + values.column(0));
    auto* pairs = reinterpret_cast<Pair*>(start + uint64_t{global.stride} * unsigned(row));
    CUTE_UNROLL
    for (int c = 0; c < Values::kColumns; c += 2) {
      const int offset = values.column_offset(c);
      if (offset < columns) pairs[offset / 2] = reinterpret_cast<const Pair&>(values(r, c));
    }
  }
}

}  // namespace cute_attn::sm80
