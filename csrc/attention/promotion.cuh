// Promotion: an FP8 accumulator keeps 13 bits and truncates each term, so a long sum of like signs
// would fall short. Every few steps the output is therefore moved to sums in shared memory.
//
// There is room only for bf16 there. What its rounding leaves over stays in the accumulator, so
// nothing is lost.
#pragma once

#include "tile/numeric.cuh"

namespace cute_attn {

// A warp's sums for 16 rows of an output. A vector is two atoms.
template <int kColumns>
struct PromotedSums {
  uint4 vectors[kColumns / 16][32];
};

// `Output` is a Matrix with two rows to a thread.
template <class Output>
class PromotedOutput {
  using Sums = PromotedSums<Output::kColumns * 4>;

 public:
  CUTE_DEVICE PromotedOutput(Sums& sums, const Output& output) : sums_(sums), output_(output) {
    CUTE_UNROLL
    for (auto& vectors : sums_.vectors) vectors[lane_index()] = {};
  }

  // The sums catch up when they are next needed.
  CUTE_DEVICE void scale_rows(const float (&factors)[2]) {
    output_.scale_rows(factors);
    owed_[0] *= factors[0], owed_[1] *= factors[1];
  }

  CUTE_DEVICE void promote() {
    add_sums([](uint32_t& pair, float& even, float& odd) {
      const auto halves = cutlass::NumericArrayConverter<bf16, float, 2>{}({even, odd});
      pair = reinterpret_cast<const uint32_t&>(halves);
      even -= low(pair), odd -= high(pair);
    });
    owed_[0] = owed_[1] = 1;
  }

  // Leaves the whole sum in the output. The memory is then free for the warp.
  CUTE_DEVICE void finish() {
    add_sums(nullptr);
    __syncwarp();
  }

 private:
  CUTE_DEVICE static float low(uint32_t pair) { return __uint_as_float(pair << 16); }
  // The other value's bits count as part of this one, both ways, which saves masking them.
  CUTE_DEVICE static float high(uint32_t pair) { return __uint_as_float(pair); }

  // Adds the sums to the output. Unless it is null, split(pair, even, odd) then makes new ones.
  template <class Split>
  CUTE_DEVICE void add_sums(Split split) const {
    constexpr bool kSplits = !is_same_v<Split, std::nullptr_t>;
    CUTE_UNROLL
    for (int i = 0; i < Output::kColumns / 4; ++i) {
      uint4 vector = sums_.vectors[i][lane_index()];
      CUTE_UNROLL
      for (int j = 0; j < 4; ++j) {
        uint32_t& pair = (&vector.x)[j];
        float &even = output_.values[8 * i + 2 * j], &odd = output_.values[8 * i + 2 * j + 1];
        even = fmaf(low(pair), owed_[j % 2], even), odd = fmaf(high(pair), owed_[j % 2], odd);
        if constexpr (kSplits) split(pair, even, odd);
      }
      if constexpr (kSplits) sums_.vectors[i][lane_index()] = vector;
    }
  }

  Sums& sums_;
  const Output output_;
  float owed_[2] = {1, 1};
};

}  // namespace cute_attn
