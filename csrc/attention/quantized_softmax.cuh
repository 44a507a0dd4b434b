// The online softmax of the 8-bit kernels. Their products are so quick that a step takes as long as
// its softmax, so this one does the least that 8 bits' precision allows.
#pragma once

#include "attention/softmax.cuh"

namespace cute_attn {

// score * log2(e) = product * gain + term. A gain is positive.
template <int kRows>
struct RowScales {
  float gains[kRows], terms[kRows];
};

// These are log2 of a new maximum's weight, and of the largest weight that is left alone.
struct WeightRange {
  float lift, limit;
};

constexpr WeightRange kHalfWeights{0, 8};
// e4m3 reaches from 2^-9 to 448.
constexpr WeightRange kFp8Weights{6, 8.8};
// The reference follows every new maximum, whose weight then needs no rounding. That costs
// rescales, and takes a third off the error of peaked rows. Beside int8's error the gain hardly
// shows.
constexpr WeightRange kExactFp8Weights{8, 8.002};

// It has the interface of OnlineSoftmax.
//
// A warp can start an exponential only every eighth cycle, and other instructions are free in
// between, if no branch parts them. So the functions here let a kernel finish its step within each
// of their branches.
template <int kRows, WeightRange kRange>
class QuantizedSoftmax {
 public:
  using Factors = float[kRows];

  CUTE_DEVICE QuantizedSoftmax() {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) reference_[r] = -kInfinity, sum_[r] = 0;
  }

  template <class Scores, class Scale, class Rescale>
  CUTE_DEVICE void update(const Scores& scores, const Scale& scale, Rescale rescale) {
    const RowScales<kRows> scales = by_row(scale);
    Factors peaks, offsets;
    if (must_move(scores, scales, peaks, offsets)) move(scores, scales, peaks, offsets, rescale);
    weigh(scores, scales, offsets);
  }

  // The same, but it ends with finish(factors) if the references have moved, or else with finish().
  template <class Scores, class Scale, class Finish>
  CUTE_DEVICE void update_and(const Scores& scores, const Scale& scale, Finish finish) {
    const RowScales<kRows> scales = by_row(scale);
    Factors peaks, offsets;
    if (must_move(scores, scales, peaks, offsets)) {
      move(scores, scales, peaks, offsets, [&](const Factors& factors) {
        weigh(scores, scales, offsets);
        finish(factors);
      });
    } else {
      weigh(scores, scales, offsets);
      finish();
    }
  }

  template <class Output>
  CUTE_DEVICE void normalize(const Output& output, float gain) {
    normalize_rows(output, sum_, gain);
  }

  CUTE_DEVICE SplitLse lse(int r) const {
    const float reference = reference_[r] * (1 / kLog2e);
    return sum_[r] != 0 && is_far(reference) ? SplitLse{reference, plus_log(0, sum_[r])}
                                             : SplitLse{0, plus_log(reference, sum_[r])};
  }

 private:
  CUTE_DEVICE static RowScales<kRows> by_row(const RowScales<kRows>& scales) { return scales; }
  CUTE_DEVICE static RowScales<kRows> by_row(float scale) {
    RowScales<kRows> scales;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) scales.gains[r] = scale * kLog2e, scales.terms[r] = -0.f;
    return scales;
  }

  template <class Scores>
  CUTE_DEVICE void weigh(const Scores& scores, const RowScales<kRows>& scales,
                         const Factors& offsets) {
    scores.for_each([&](int r, int c) {
      scores(r, c) = fast_exp2(fmaf(scores(r, c), scales.gains[r], offsets[r]));
      sum_[r] += scores(r, c);
    });
  }

  template <class Scores>
  CUTE_DEVICE bool must_move(const Scores& scores, const RowScales<kRows>& scales, Factors& peaks,
                             Factors& offsets) const {
    bool moves = false;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      peaks[r] = positive_row_max(scores, r), offsets[r] = scales.terms[r] - reference_[r];
      moves |= !(fmaf(peaks[r], scales.gains[r], offsets[r]) <= kRange.limit);
    }
    return any_lane(moves);
  }

  template <class Scores, class Rescale>
  CUTE_DEVICE void move(const Scores& scores, const RowScales<kRows>& scales, Factors& peaks,
                        Factors& offsets, Rescale rescale) {
    // A peak of 0 may stand for a negative one. And beyond kHuge, the rounding of an offset could
    // overflow the weights, or leave none.
    constexpr float kHuge = 0x1p12f;
    auto score = [&](int r) { return fmaf(peaks[r], scales.gains[r], scales.terms[r]); };
    bool is_rare = false;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      peaks[r] = lanes_max<kQuad>(peaks[r]);
      is_rare |=
          (peaks[r] == 0) | (fmaf(peaks[r], scales.gains[r], fabsf(scales.terms[r])) > kHuge);
    }
    float tops[kRows], origins[kRows];  // These are the scores of the peak, and of a product of 0.
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) tops[r] = score(r), origins[r] = scales.terms[r];
    if (any_lane(is_rare)) {
      CUTE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        peaks[r] = lanes_max<kQuad>(row_max(scores, r));
        origins[r] = tops[r] = score(r);
      }
      scores.for_each([&](int r, int c) { scores(r, c) -= peaks[r] == -kInfinity ? 0 : peaks[r]; });
    }

    Factors factors;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float old = reference_[r];
      reference_[r] = fmaxf(old, __fsub_ru(tops[r], kRange.lift));
      factors[r] = reference_[r] == old ? 1.f : fast_exp2(old - reference_[r]);
      sum_[r] *= factors[r];
      offsets[r] = reference_[r] == -kInfinity ? 0 : origins[r] - reference_[r];
    }
    rescale(factors);
  }

  float reference_[kRows];  // It is in base 2, and -inf until the row meets a key.
  float sum_[kRows];
};

}  // namespace cute_attn
