// Promotion: an FP8 accumulator keeps 13 bits and truncates each term, so a long sum of like signs
// would fall short. The output is therefore added to fp32 sums every few steps, and starts anew.
#pragma once

#include "attention/block_sums.cuh"

namespace cute_attn {

// `Output` is a Matrix with two rows to a thread.
template <class Sums, class Output>
class PromotedOutput {
  static constexpr int kCount = Output::kColumns / 2;

 public:
  CUTE_DEVICE PromotedOutput(Sums sums, const Output& output) : sums_(sums), output_(output) {}

  // The sums catch up when they are next needed.
  CUTE_DEVICE void scale_rows(const float (&factors)[2]) {
    output_.scale_rows(factors);
    owed_[0] *= factors[0], owed_[1] *= factors[1];
  }

  CUTE_DEVICE void promote() {
    float4* own = sums_.template own<kCount>();
    if (is_empty_) {
      drain([&](int i, float4 terms) { Sums::store(own, i, terms); });
    } else {
      if (any_lane(owed_[0] != 1 || owed_[1] != 1))
        scale_sums<Sums, kCount>(own, owed_[0], owed_[1]);
      drain([&](int i, float4 terms) { Sums::add(own, i, terms); });
    }
    owed_[0] = owed_[1] = 1, is_empty_ = false;
  }

  // Leaves the whole sum in the output. Adding to the sums first saves the registers of a copy.
  CUTE_DEVICE void finish() {
    if (is_empty_) return;
    promote();
    const float4* own = sums_.template own<kCount>();
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto [x, y, z, w] = Sums::load(own, i);
      float* values = output_.values + 4 * i;
      values[0] = x, values[1] = y, values[2] = z, values[3] = w;
    }
  }

 private:
  template <class Take>
  CUTE_DEVICE void drain(Take take) const {
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      float* values = output_.values + 4 * i;
      take(i, float4{values[0], values[1], values[2], values[3]});
      values[0] = values[1] = values[2] = values[3] = 0;
    }
  }

  Sums sums_;
  const Output output_;
  float owed_[2] = {1, 1};
  bool is_empty_ = true;
};

}  // namespace cute_attn
