// A warp's 16 rows of a tensor, reached straight from the registers.
#pragma once

#include "attention/lengths.h"
#include "tile/fragment.cuh"

namespace cute_attn {

// Some of a strip's rows, from `first` on in steps of kStep. Rows past the end repeat the last.
template <class Element, int kCount, int kStep>
class StripRows {
 public:
  CUTE_DEVICE StripRows(const Operand& operand, const RowStrip& strip, int first) {
    Element* top =
        operand.row<Element>(strip.span.entry, strip.head, strip.span.first_row + strip.first);
    const unsigned row_bytes = operand.row_stride * sizeof(Element);
    CUTE_UNROLL
    for (int r = 0; r < kCount; ++r) {
      const unsigned row = lesser(first + r * kStep, strip.live_rows() - 1);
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

// Scales an accumulator, and rounds it into those of `columns` that it reaches.
template <class Element, class Sum>
CUTE_DEVICE void store_strip(Sum& sum, float scale, const Operand& operand, const RowStrip& strip,
                             Range columns) {
  const int row = lane_index() / kQuad;
  const int column = columns.begin + lane_index() % kQuad * kVector<Element>;
  const StripRows<Element, 2, 8> rows(operand, strip, row);
  as_matrix<16, 16>(sum, 0, 0).scale(scale);
  for_each_row_vector(rounded<Element>(sum), [&](int r, int further, uint4 vector) {
    uint4* target = rows.vector(r, column, further);
    if (row + 8 * r < strip.live_rows() && column + further < columns.end) __stcg(target, vector);
  });
}

}  // namespace cute_attn
