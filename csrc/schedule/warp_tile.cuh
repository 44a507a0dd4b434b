// A warp's 16 rows of a tensor, reached straight from the registers.
#pragma once

#include "attention/lengths.h"
#include "tile/fragment.cuh"

namespace cute_attn {

// Addresses kCount rows of a warp tile, from `first` on in steps of kStep. Rows past the end repeat
// the last, so that loads need no predicate.
template <class Element, int kCount, int kStep>
class WarpTileRows {
 public:
  CUTE_DEVICE WarpTileRows(const Operand& operand, const WarpTile& warp_tile, int first) {
    Element* top = operand.row<Element>(warp_tile.span.entry, warp_tile.head,
                                        warp_tile.span.first_row + warp_tile.first);
    const unsigned row_bytes = operand.row_stride * sizeof(Element);
    CUTE_UNROLL
    for (int r = 0; r < kCount; ++r) {
      const unsigned row = min(first + r * kStep, warp_tile.live_rows() - 1);
      starts_[r] = reinterpret_cast<char*>(top) + uint64_t{row} * row_bytes;
    }
  }

  // `further` should be a constant, which then costs no addition.
  CUTE_DEVICE uint4* vector(int r, unsigned column, int further) const {
    return reinterpret_cast<uint4*>(reinterpret_cast<Element*>(starts_[r]) + column + further);
  }

 private:
  char* starts_[kCount];
};

// Scales an accumulator, rounds it, and stores it from `columns.begin` on, up to `columns.end`.
template <class Element, class Sum>
CUTE_DEVICE void store_warp_tile(Sum& sum, float scale, const Operand& operand,
                                 const WarpTile& warp_tile, Range columns) {
  const int row = lane_index() / kQuad;
  const WarpTileRows<Element, 2, 8> rows(operand, warp_tile, row);
  const Matrix values = as_matrix<16, 16>(sum, 0, columns.begin);
  values.scale(scale);
  auto store = [&](int r, int column, int further, auto piece) {
    auto* target = reinterpret_cast<decltype(piece)*>(rows.vector(r, column, further));
    if (row + 8 * r < warp_tile.live_rows() && column + further < columns.end)
      __stcg(target, piece);
  };
  if constexpr (is_same_v<Element, fp32>) {
    values.for_each([&](int r, int c) {
      if (c % 2 == 0)
        store(r, values.column(0), values.column_offset(c), float2{values(r, c), values(r, c + 1)});
    });
  } else {
    const int column = columns.begin + lane_index() % kQuad * kVector<Element>;
    for_each_row_vector(rounded<Element>(sum), [&](int r, int further, uint4 vector) {
      store(r, column, further, vector);
    });
  }
}

}  // namespace cute_attn
