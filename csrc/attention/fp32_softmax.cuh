// An OnlineSoftmax to fp32's precision.
#pragma once

#include "attention/softmax.cuh"

namespace cute_attn {

// The reference is the row's maximum, whose weight is then exactly 1. A key that has all of the
// weight gives exactly its value, so that dP and delta cancel.
template <int kRows>
class Fp32Softmax {
 public:
  using Factors = float[kRows];

  CUTE_DEVICE explicit Fp32Softmax(float sink) {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) peak_[r] = sink, sum_[r] = sink == -kInfinity ? 0 : 1. / kQuad;
  }

  template <class Scores, class Rescale>
  CUTE_DEVICE void update(const Scores& scores, float scale, Rescale rescale) {
    Factors factors;
    bool rescales = false;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float old = peak_[r];
      peak_[r] = fmaxf(old, __fmul_rn(lanes_max<kQuad>(row_max(scores, r)), scale));
      factors[r] = factor_from(old, r);
      rescales |= peak_[r] != old;
      // An error of the sum is common to a whole row of the output, and so adds up in delta. The
      // weights' high bits add exactly, and the rest is small.
      constexpr float kRounder = 1024;
      float high = 0, low = 0;
      CUTE_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) {
        scores(r, c) = fast_exp2(shifted(scores(r, c), scale, shift(r)) * kLog2e);
        const float rough = __fadd_rn(scores(r, c), kRounder) - kRounder;
        high += rough, low += scores(r, c) - rough;
      }
      sum_[r] = sum_[r] * factors[r] + high + low;
    }
    if (any_lane(rescales)) rescale(factors);
  }

  // Takes in the softmax and the output that the same lane of another warp has for other keys.
  template <class Output>
  CUTE_DEVICE void absorb(const Output& output, const Fp32Softmax& other, const Output& others) {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float old = peak_[r];
      peak_[r] = fmaxf(old, other.peak_[r]);
      const float own = factor_from(old, r), theirs = factor_from(other.peak_[r], r);
      sum_[r] = sum_[r] * own + other.sum_[r] * theirs;
      CUTE_UNROLL
      for (int c = 0; c < Output::kColumns; ++c)
        output(r, c) = fmaf(output(r, c), own, others(r, c) * theirs);
    }
  }

  template <class Output>
  CUTE_DEVICE void normalize(const Output& output, float gain) {
    Factors high, low;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sum_[r] = lanes_sum<kQuad>(sum_[r]);
      const double factor = sum_[r] == 0 ? 0 : gain / sum_[r];
      high[r] = factor, low[r] = factor - high[r];
    }
    output.for_each(
        [&](int r, int c) { output(r, c) = fmaf(output(r, c), high[r], output(r, c) * low[r]); });
  }

  // This is store_lse, but a logarithm in fp64 is so long that a quad's lanes take a row each.
  template <class Output>
  CUTE_DEVICE void store_lse(SplitLse* first, const Output& output, int rows) const {
    static_assert(kRows <= kQuad, "a lane takes one row");
    int row = rows;
    float own_shift = 0;
    double own_sum = 0;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const bool is_own = lane_index() % kQuad == r;
      const float row_shift = shift(r);
      const double row_sum = sum_[r];
      if (is_own) row = output.row(r), own_shift = row_shift, own_sum = row_sum;
    }
    if (row < rows) first[row] = precise_lse(own_shift, log(own_sum));
  }

 private:
  CUTE_DEVICE float shift(int r) const { return peak_[r] == -kInfinity ? 0 : peak_[r]; }
  CUTE_DEVICE float factor_from(float lower_peak, int r) const {
    return fast_exp2((lower_peak - shift(r)) * kLog2e);
  }

  float peak_[kRows];
  double sum_[kRows];
};

}  // namespace cute_attn
