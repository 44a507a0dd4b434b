// The weights with which results over disjoint sets of keys make one. For a whole warp.
#pragma once

#include "tile/numeric.cuh"

namespace cute_attn::passes {

// lse_of(part) is a part's log-sum-exp, in the type that the rest is computed in.
template <class LseOf>
class Shares {
  using Real = std::invoke_result_t<LseOf, int>;

 public:
  CUTE_DEVICE Shares(int parts, LseOf lse_of) : lse_of_(lse_of) {
    Real sum = 0;
    for (int part = lane_index(); part < parts; part += 32) peak_ = fmaxf(peak_, lse_of(part));
    peak_ = lanes_max<32>(peak_);
    if (peak_ == -kInfinity) peak_ = 0;
    for (int part = lane_index(); part < parts; part += 32) sum += weight(part);
    sum_ = lanes_sum<32>(sum);
  }

  CUTE_DEVICE Real lse() const { return peak_ + log(sum_); }
  CUTE_DEVICE Real operator[](int part) const { return sum_ == 0 ? 0 : weight(part) / sum_; }

 private:
  CUTE_DEVICE Real weight(int part) const { return exp(lse_of_(part) - peak_); }

  LseOf lse_of_;
  float peak_ = -kInfinity;
  Real sum_;
};

}  // namespace cute_attn::passes
