// The weights that merge attention results over disjoint sets of keys. A whole warp computes them.
#pragma once

#include "tile/numeric.cuh"

namespace cute_attn::passes {

// lse_of(i) returns the log-sum-exp of partial result i. Its type sets the precision of the rest.
template <class LseOf>
class LseWeights {
  using Real = std::invoke_result_t<LseOf, int>;

 public:
  CUTE_DEVICE LseWeights(int partials, LseOf lse_of) : lse_of_(lse_of) {
    Real sum = 0;
    for (int partial = lane_index(); partial < partials; partial += 32)
      peak_ = fmaxf(peak_, lse_of(partial));
    peak_ = lanes_max<32>(peak_);
    if (peak_ == -kInfinity) peak_ = 0;
    for (int partial = lane_index(); partial < partials; partial += 32) sum += weight(partial);
    sum_ = lanes_sum<32>(sum);
  }

  CUTE_DEVICE Real lse() const { return peak_ + log(sum_); }
  CUTE_DEVICE Real operator[](int partial) const { return sum_ == 0 ? 0 : weight(partial) / sum_; }

 private:
  CUTE_DEVICE Real weight(int partial) const { return exp(lse_of_(partial) - peak_); }

  LseOf lse_of_;
  float peak_ = -kInfinity;
  Real sum_;
};

}  // namespace cute_attn::passes
