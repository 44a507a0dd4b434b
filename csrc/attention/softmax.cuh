// The online softmax, and the exponentials that every softmax takes.
//
// A weight is exp2(score * gain - offset), one fused multiply-add and one MUFU. Far from 0 the
// rounding of `offset` alone could overflow it, so such rows first subtract a shift exactly.
#pragma once

#include "attention/statistics.h"
#include "tile/fragment.cuh"

namespace cute_attn {

CUTE_DEVICE bool is_far(float score) { return fabsf(score) > 256.f; }

// The product is not fused with the subtraction, because the row's maximum was rounded the same way
// and must come out as exactly 0.
CUTE_DEVICE float shifted(float score, float scale, float shift) {
  return __fmul_rn(score, scale) - shift;
}

// Returns shift + rest as two floats even near 0, because the rounding of a single float would show
// in fp32 gradients.
CUTE_DEVICE SplitLse precise_lse(float shift, double rest) {
  const float moved = is_far(shift) || rest == -kInfinity ? shift : float(shift + rest);
  return {moved, float(double{shift} - moved + rest)};
}

// Replaces each score by exp(score * scale - shift(r)) / 2^offset(r), as precisely as inputs of
// type Element need. Unless `any_shift`, all shifts are 0.
// kWhole promises whole offsets, and shifts that are 0 or far.
template <class Element, bool kWhole = false, class Scores, class Shift, class Offset>
CUTE_DEVICE void exponentiate(const Scores& scores, float scale, bool any_shift, Shift shift,
                              Offset offset) {
  if constexpr (!kIsCoarse<Element>) {
    // A subtraction rounds, so only a far shift takes one.
    auto far_shift = [&](int r) { return is_far(shift(r)) ? shift(r) : 0; };
    bool far = false;
    CUTE_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) far |= is_far(shift(r));
    scores.for_each([&](int r, int c) { scores(r, c) = __fmul_rn(scores(r, c), scale); });
    if (any_lane(far)) scores.for_each([&](int r, int c) { scores(r, c) -= far_shift(r); });
    CUTE_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const PreciseExp<kWhole> exp(shift(r) - far_shift(r), offset(r));
      CUTE_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) scores(r, c) = exp(scores(r, c));
    }
  } else {
    float gain = scale * kLog2e;
    if (any_shift) {
      scores.for_each([&](int r, int c) { scores(r, c) = shifted(scores(r, c), scale, shift(r)); });
      gain = kLog2e;
    }
    scores.for_each(
        [&](int r, int c) { scores(r, c) = fast_exp2(scores(r, c) * gain - offset(r)); });
  }
}

// Returns the maximum over this thread's columns.
template <class Scores>
CUTE_DEVICE float row_max(const Scores& scores, int r) {
  float peak = scores(r, 0);
  CUTE_UNROLL
  for (int c = 1; c < Scores::kColumns; ++c) peak = fmaxf(peak, scores(r, c));
  return peak;
}

// Returns max(row_max, 0) at half the price on Hopper, which has an instruction for the maximum of
// three integers. Positive floats order as their bits do.
template <class Scores>
CUTE_DEVICE float positive_row_max(const Scores& scores, int r) {
  int peak = 0;
  CUTE_UNROLL
  for (int c = 0; c < Scores::kColumns; c += 2) {
    peak = __vimax3_s32(peak, __float_as_int(scores(r, c)), __float_as_int(scores(r, c + 1)));
  }
  return __int_as_float(peak);
}

// Completes each row's sum over its quad, and multiplies the output by gain / sum. A row that saw
// no key stays 0.
template <class Output, int kRows>
CUTE_DEVICE void normalize_rows(const Output& output, float (&sums)[kRows], float gain) {
  float factors[kRows];
  CUTE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    sums[r] = lanes_sum<kQuad>(sums[r]);
    factors[r] = sums[r] == 0 ? 0.f : __fdividef(gain, sums[r]);
  }
  output.scale_rows(factors);
}

// The running softmax of the kRows rows that a thread holds. With kInvariant, a row's bits depend
// on that row alone. Otherwise all rows of a warp move their references when one of them must.
template <int kRows, bool kInvariant = false>
class OnlineSoftmax {
 public:
  using Factors = float[kRows];

  CUTE_DEVICE OnlineSoftmax() {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) reference_[r] = -kInfinity, sum_[r] = 0;
  }

  // Adds a sink, which is a logit with no value, to every row. Call it before the first update.
  template <class Logit>
  CUTE_DEVICE void add_sink(Logit logit_of_row) {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      reference_[r] = logit_of_row(r);
      sum_[r] = reference_[r] == -kInfinity ? 0 : 1.f / kQuad;
    }
  }

  // Replaces a tile of scores, which still lack `scale`, by unnormalised weights. If earlier
  // weights no longer match them, the whole warp calls rescale(factors) with what those must be
  // multiplied by.
  template <class Scores, class Rescale>
  CUTE_DEVICE void update(const Scores& scores, float scale, Rescale rescale) {
    float offset[kRows];
    bool needs_rescale = false;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      needs_rescale |= must_move(r, positive_row_max(scores, r), scale);
      offset[r] = reference_[r] * kLog2e;
    }

    float gain = scale * kLog2e;
    if (any_lane(needs_rescale)) {
      Factors factors;
      bool far = false;
      CUTE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float old = reference_[r], peak = lanes_max<kQuad>(row_max(scores, r));
        if (!kInvariant || must_move(r, peak, scale))
          reference_[r] = fmaxf(old, __fmul_rn(peak, scale));
        factors[r] = reference_[r] == old ? 1.f : fast_exp2((old - reference_[r]) * kLog2e);
        sum_[r] = __fmul_rn(sum_[r], factors[r]);
        offset[r] = unshifted(r) * kLog2e;
        far |= shift(r) != 0;
      }
      rescale(factors);
      if (any_lane(far)) {
        // Under kInvariant the other rows keep their gain, so a far row is scaled back.
        const float back = kInvariant ? __frcp_rn(scale) : 1;
        scores.for_each([&](int r, int c) {
          if (!kInvariant || shift(r) != 0)
            scores(r, c) = shifted(scores(r, c), scale, shift(r)) * back;
        });
        if (!kInvariant) gain = kLog2e;
      }
    }

    // A row's multiply-adds follow each other, so that its offset comes from the operand reuse
    // cache in whatever bank ptxas has put it. That is worth 4% at head dim 64.
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      CUTE_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c)
        scores(r, c) = fmaf(scores(r, c), gain, -offset[r]);
    }
    scores.for_each([&](int r, int c) {
      scores(r, c) = fast_exp2(scores(r, c));
      sum_[r] += scores(r, c);
    });
  }

  template <class Output>
  CUTE_DEVICE void normalize(const Output& output, float gain) {
    normalize_rows(output, sum_, gain);
  }

  // Call this after normalize.
  CUTE_DEVICE SplitLse lse(int r) const { return {shift(r), plus_log(unshifted(r), sum_[r])}; }

 private:
  // The reference trails the row's maximum by up to this much, so most tiles skip the shuffles and
  // the rescaling. Weights stay below 2^8, well inside fp16.
  static constexpr float kHeadroom = 5.5f;

  CUTE_DEVICE bool must_move(int r, float peak, float scale) const {
    return !(fmaf(peak, scale, -reference_[r]) <= kHeadroom) || is_far(reference_[r]);
  }
  CUTE_DEVICE float shift(int r) const {
    return is_far(reference_[r]) && reference_[r] != -kInfinity ? reference_[r] : 0.f;
  }
  CUTE_DEVICE float unshifted(int r) const { return is_far(reference_[r]) ? 0.f : reference_[r]; }

  float reference_[kRows];  // A scaled score, or -inf until the row meets a key.
  float sum_[kRows];        // Until normalize, it covers only this thread's columns.
};

template <int kRows>
struct RowLses {
  SplitLse rows[kRows];

  CUTE_DEVICE SplitLse lse(int r) const { return rows[r]; }
};

// Stores a normalised softmax's LSE. `first` points at the tile's first row, and `rows` of them
// exist.
template <class Softmax, class Output>
CUTE_DEVICE void store_lse(const Softmax& softmax, SplitLse* first, const Output& output,
                           int rows) {
  CUTE_UNROLL
  for (int r = 0; r < Output::kRows; ++r) {
    if (lane_index() % kQuad == 0 && output.row(r) < rows) first[output.row(r)] = softmax.lse(r);
  }
}

}  // namespace cute_attn
