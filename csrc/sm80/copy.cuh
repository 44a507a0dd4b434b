// Block-wide copies between global memory and tiles.
#pragma once

#include "attention/params.h"
#include "primitives/swizzled_tile.cuh"

namespace cute_attn::sm80 {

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
};

template <class Element>
CUTE_DEVICE GlobalRows<Element> head_rows(const Operand& operand, int batch, int head, int first,
                                          int rows, int columns) {
  const unsigned stride = unsigned(operand.row_stride) * sizeof(Element);
  return {operand.row<Element>(batch, head, first), stride, rows, columns};
}

// Shares a tile's 16-byte vectors among kThreads: visit(shared, global, exists) for each.
template <int kThreads, class Tile, class Element, class Visit>
CUTE_DEVICE void for_each_vector(Tile& tile, const GlobalRows<Element>& global, Visit visit) {
  constexpr int kAcross = Tile::kPanel / kVector<Element>;
  constexpr int kDown = kThreads / kAcross;
  static_assert(Tile::kRows % kDown == 0, "the threads must cover whole rows of the tile");
  const unsigned thread = not_hoisted(threadIdx.x);
  const int row = thread / kAcross;
  const int column = thread % kAcross * kVector<Element>;
  const auto shared = tile.cursor(row, column);
  char* base = reinterpret_cast<char*>(global.data + column);
  CUTE_UNROLL
  for (int r = 0; r < Tile::kRows; r += kDown) {
    const unsigned index = global.first + row + r;
    const int columns = not_hoisted(int(index) < global.rows ? global.columns : 0);
    auto* vectors = reinterpret_cast<uint128_t*>(base + uint64_t{index} * global.stride);
    CUTE_UNROLL
    for (int c = 0; c < Tile::kColumns; c += Tile::kPanel) {
      visit(shared.at(r, c), vectors[c / kVector<Element>], column + c < columns);
    }
  }
}

// Starts loading a tile. What lies past the end reads as 0.
template <int kThreads, class Tile, class Element>
CUTE_DEVICE void load_async(Tile& tile, const GlobalRows<Element>& global) {
  for_each_vector<kThreads>(tile, global, [](uint128_t& shared, uint128_t& source, bool exists) {
    SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>::copy(source, shared, exists);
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

template <int kThreads, class Tile, class Element>
CUTE_DEVICE void store_tile(Tile& tile, const GlobalRows<Element>& global) {
  for_each_vector<kThreads>(tile, global, [](uint128_t& shared, uint128_t& target, bool exists) {
    if (exists) reinterpret_cast<uint4&>(target) = reinterpret_cast<uint4&>(shared);
  });
}

// Writes a 16-bit Matrix straight from the registers.
template <class Values, class Element>
CUTE_DEVICE void store_pairs(const Values& values, const GlobalRows<Element>& global) {
  CUTE_UNROLL
  for (int r = 0; r < Values::kRows; ++r) {
    const int row = global.first + values.row(r);
    const int columns = row < global.rows ? global.columns - values.column(0) : 0;
    char* start = reinterpret_cast<char*>(global.data + values.column(0));
    auto* pairs = reinterpret_cast<uint32_t*>(start + uint64_t{global.stride} * unsigned(row));
    CUTE_UNROLL
    for (int c = 0; c < Values::kColumns; c += 2) {
      const int offset = values.column_offset(c);
      if (offset < columns) pairs[offset / 2] = reinterpret_cast<const uint32_t&>(values(r, c));
    }
  }
}

}  // namespace cute_attn::sm80
