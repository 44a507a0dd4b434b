// The values that one thread holds of an MMA accumulator, and views of them.
//
// mma.sync and wgmma both build accumulators from 16 x 8 atoms, in which a thread holds two
// neighbouring columns of two rows, and the four lanes of a quad hold the same rows.
//
// The layouts are spelled out here, because partitioning a TiledMMA or TiledCopy takes nvcc several
// times as long as the rest of a kernel. tests/layouts.cu checks them against CuTe's.
#pragma once

#include "tile/numeric.cuh"

namespace cute_attn {

constexpr int kQuad = 4;

// A fragment has kDown x kAcross atoms. Atoms that lie side by side are adjacent in the registers,
// as wgmma needs them.
template <class Value, int kDown, int kAcross>
using Fragment = Tensor<ArrayEngine<Value, 4 * kDown * kAcross>,
                        Layout<Shape<Shape<_2, _2>, Int<kDown>, Int<kAcross>>,
                               Stride<Stride<_1, _2>, Int<4 * kAcross>, _4>>>;

// A fragment indexed by (row, column), together with where those lie in the tile. A thread's 16 x
// 16 blocks repeat every kRowStep rows and kColumnStep columns from (first_row, first_column).
template <class Value, int kDown, int kAcross, int kRowStep, int kColumnStep, bool kTransposed>
struct Matrix {
  static constexpr int kRows = 2 * (kTransposed ? kAcross : kDown);
  static constexpr int kColumns = 2 * (kTransposed ? kDown : kAcross);

  static constexpr bool kPairedColumns = !kTransposed;  // Columns 2i and 2i + 1 are neighbours.

  Value* values;
  int first_row, first_column;

  // Returns one lane's view, in a warp whose first atom is at (atom_row, atom_column).
  CUTE_HOST_DEVICE static constexpr Matrix of_lane(Value* values, unsigned lane, int atom_row,
                                                   int atom_column) {
    return {values, int(atom_row + lane / kQuad), int(atom_column + lane % kQuad * 2)};
  }

  CUTE_HOST_DEVICE constexpr Value& operator()(int r, int c) const {
    return kTransposed ? at(c, r) : at(r, c);
  }

  // These offsets are compile-time constants once the loops are unrolled.
  CUTE_HOST_DEVICE static constexpr int row_offset(int r) {
    return kTransposed ? across(r) : down(r);
  }
  CUTE_HOST_DEVICE static constexpr int column_offset(int c) {
    return kTransposed ? down(c) : across(c);
  }

  CUTE_HOST_DEVICE constexpr int row(int r) const { return first_row + row_offset(r); }
  CUTE_HOST_DEVICE constexpr int column(int c) const { return first_column + column_offset(c); }

  // Returns how many of the thread's columns lie before `limit`, as if the tile had no end.
  CUTE_DEVICE int columns_before(int limit) const {
    static_assert(!kTransposed, "only the columns of an accumulator come in pairs");
    const unsigned distance = max(limit - first_column, 0);
    const unsigned in_block = min(distance % kColumnStep, 16);
    return distance / kColumnStep * 4 + in_block / 8 * 2 + min(in_block % 8, 2);
  }

  CUTE_HOST_DEVICE constexpr auto transposed() const {
    using Result = Matrix<Value, kDown, kAcross, kRowStep, kColumnStep, !kTransposed>;
    return Result{values, first_column, first_row};
  }

  // Calls visit(r, c) for each element.
  template <class Visit>
  CUTE_DEVICE static void for_each(Visit visit) {
    CUTE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      CUTE_UNROLL
      for (int r = 0; r < kRows; ++r) visit(r, c);
    }
  }

  template <class Term>
  CUTE_DEVICE void add(const Term& term) const {
    for_each([&](int r, int c) { (*this)(r, c) += float(term(r, c)); });
  }

  template <class Term>
  CUTE_DEVICE void scale_and_add(float factor, const Term& term) const {
    for_each([&](int r, int c) { (*this)(r, c) = fmaf((*this)(r, c), factor, float(term(r, c))); });
  }

  CUTE_DEVICE void scale(float factor) const {
    for_each([&](int r, int c) { (*this)(r, c) *= factor; });
  }

  CUTE_DEVICE void scale_rows(const float (&factors)[kRows]) const {
    for_each([&](int r, int c) { (*this)(r, c) *= factors[r]; });
  }

 private:
  CUTE_HOST_DEVICE static constexpr int down(int i) { return i / 2 * kRowStep + i % 2 * 8; }
  CUTE_HOST_DEVICE static constexpr int across(int j) {
    return j / 4 * kColumnStep + j / 2 % 2 * 8 + j % 2;
  }
  CUTE_HOST_DEVICE constexpr Value& at(int i, int j) const {
    return values[(i / 2 * kAcross + j / 2) * 4 + i % 2 * 2 + j % 2];
  }
};

// Views `fragment` as a Matrix, for a warp whose first atom is at (atom_row, atom_column).
template <int kRowStep, int kColumnStep, class Tensor>
CUTE_DEVICE auto as_matrix(Tensor& fragment, int atom_row, int atom_column) {
  using Atoms = decltype(fragment.shape());
  using Result = Matrix<typename Tensor::value_type, tuple_element_t<1, Atoms>::value,
                        tuple_element_t<2, Atoms>::value, kRowStep, kColumnStep, false>;
  return Result::of_lane(fragment.data(), lane_index(), atom_row, atom_column);
}

// The registers of a 16-bit fragment. Two atoms side by side are the four registers of a 16 x 16 A
// operand, so a rounded accumulator feeds the next MMA as it is.
template <class Tensor>
CUTE_DEVICE const uint32_t* registers(const Tensor& fragment) {
  return reinterpret_cast<const uint32_t*>(fragment.data());
}

// An 8-bit A operand is 32 deep. Each of its registers takes one row of two atoms, so this returns
// the value of an accumulator that becomes its byte i.
CUTE_HOST_DEVICE constexpr int value_of_byte(int i) {
  return (i & ~6) | (i & 2) << 1 | (i & 4) >> 1;
}

// A thread's bytes count as four adjacent depths of each 16, but were two pairs of columns. Rather
// than shuffle them, kernels give the B operand this order: the column that lies at a depth.
CUTE_HOST_DEVICE constexpr int column_at_depth(int depth) {
  return (depth & ~14) | (depth & 12) >> 1 | (depth & 2) << 2;
}

// The B operand must have its depths in the order of column_at_depth.
template <size_t kSize, class Layout>
CUTE_DEVICE auto as_fp8_operand(const Tensor<ArrayEngine<float, kSize>, Layout>& source) {
  Tensor<ArrayEngine<e4m3, kSize>, Layout> target;
  CUTE_UNROLL
  for (int word = 0; word < int{kSize} / 4; ++word) {
    cutlass::Array<float, 4> values;
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = source.data()[value_of_byte(4 * word + i)];
    reinterpret_cast<cutlass::Array<e4m3, 4>*>(target.data())[word] =
        cutlass::NumericArrayConverter<e4m3, float, 4>{}(values);
  }
  return target;
}

// Calls visit(r, first, vector) for both of a thread's rows. The lanes of a quad exchange
// registers, so that each gets 8 adjacent columns of the 32 from `first` on and can store 16 bytes
// at once.
template <class Tensor, class Visit>
CUTE_DEVICE void for_each_row_vector(const Tensor& fragment, Visit visit) {
  constexpr int kAtoms = sizeof(Tensor) / 8;
  static_assert(kAtoms % kQuad == 0, "the fragment has 16-bit values, in multiples of 32 columns");
  CUTE_UNROLL
  for (int i = 0; i < kAtoms / kQuad * 2; ++i) {
    const int first = i / 2 * kQuad, half = i % 2;
    uint32_t words[kQuad];
    CUTE_UNROLL
    for (int j = 0; j < kQuad; ++j) words[j] = registers(fragment)[2 * (first + j) + half];
    CUTE_UNROLL
    for (int bit = 1; bit < kQuad; bit *= 2) {
      const bool is_high = lane_index() & bit;
      CUTE_UNROLL
      for (int j = 0; j < kQuad; ++j) {
        if (j & bit) continue;
        const uint32_t other =
            __shfl_xor_sync(kWholeWarp, is_high ? words[j] : words[j + bit], bit);
        words[j] = is_high ? other : words[j];
        words[j + bit] = is_high ? words[j + bit] : other;
      }
    }
    visit(half, 8 * first, uint4{words[0], words[1], words[2], words[3]});
  }
}

}  // namespace cute_attn
