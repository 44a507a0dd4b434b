// Merges the results of a row's segments within one block, as the combine pass would; see
// segment.h.
#pragma once

#include "attention/block_sums.cuh"
#include "attention/segment.h"

namespace cute_attn {

// Normalises an output, and returns its rows' LSEs.
template <class Softmax, class Output, int kRows = Output::kRows>
CUTE_DEVICE RowLses<kRows> normalized(Softmax softmax, const Output& output, float gain) {
  softmax.normalize(output, gain);
  RowLses<kRows> lses;
  CUTE_UNROLL
  for (int r = 0; r < kRows; ++r) lses.rows[r] = softmax.lse(r);
  return lses;
}

// `sink(r)` returns the logit of row r's sink, or -inf.
template <class Sums, class Softmax = OnlineSoftmax<2, true>>
class SegmentSum {
  static constexpr int kRows = 2;
  using Weight = PartialWeight<fp16>;
  using Blends = Weight::Blend[kRows];

 public:
  CUTE_DEVICE explicit SegmentSum(Sums sums) : sums_(sums) {}

  // Takes in a finished segment, and clears the output for the next.
  template <class Output, class Sink>
  CUTE_DEVICE void add(const Softmax& softmax, const Output& output, float gain, Sink sink) {
    constexpr int kCount = kVectors<Output>;
    float4* own = sums_.template own<kCount>();
    Blends blends;
    const bool rescales = weigh(normalized(softmax, output, gain), sink, blends);
    if (any_lane(rescales && !is_empty_))
      scale_sums<Sums, kCount>(own, blends[0].own, blends[1].own);
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      float* values = output.values + 4 * i;
      const float upper = blends[0].others, lower = blends[1].others;
      const float4 terms{values[0] * upper, values[1] * upper, values[2] * lower,
                         values[3] * lower};
      is_empty_ ? Sums::store(own, i, terms) : Sums::add(own, i, terms);
      values[0] = values[1] = values[2] = values[3] = 0;
    }
    is_empty_ = false;
  }

  // Takes in the last segment, leaves the row's result in `output`, and starts afresh.
  template <class Output, class Sink>
  CUTE_DEVICE RowLses<kRows> finish(const Softmax& softmax, const Output& output, float gain,
                                    bool has_sinks, Sink sink) {
    RowLses<kRows> lses = normalized(softmax, output, gain);
    if (is_empty_ && !has_sinks) {
      // This is all that a merge with nothing would do.
      output.for_each([&](int r, int c) { output(r, c) = add_as_l2(0, output(r, c)); });
      return lses;
    }
    Blends blends;
    weigh(lses, sink, blends);
    blend(blends, output);
    float gains[kRows];
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) gains[r] = weights_[r].gain(), lses.rows[r] = weights_[r].lse();
    output.scale_rows(gains);
    is_empty_ = true;
    return lses;
  }

 private:
  template <class Output>
  static constexpr int kVectors = Output::kRows * Output::kColumns / 4;

  // Returns whether the earlier sums need a factor.
  template <class Sink>
  CUTE_DEVICE bool weigh(const RowLses<kRows>& lses, Sink sink, Blends& blends) {
    bool rescales = false;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (is_empty_) weights_[r] = Weight::of_sink(sink(r));
      blends[r] = weights_[r].absorb(Weight::of(lses.lse(r)));
      rescales |= blends[r].own != 1;
    }
    return rescales;
  }

  template <class Output>
  CUTE_DEVICE void blend(const Blends& blends, const Output& output) const {
    const float4* own = sums_.template own<kVectors<Output>>();
    CUTE_UNROLL
    for (int i = 0; i < kVectors<Output>; ++i) {
      const float4 earlier = is_empty_ ? float4{} : Sums::load(own, i);
      float* values = output.values + 4 * i;
      values[0] = blends[0](earlier.x, values[0]), values[1] = blends[0](earlier.y, values[1]);
      values[2] = blends[1](earlier.z, values[2]), values[3] = blends[1](earlier.w, values[3]);
    }
  }

  Sums sums_;
  Weight weights_[kRows];
  bool is_empty_ = true;
};

}  // namespace cute_attn
