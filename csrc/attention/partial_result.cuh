// Attention over some of a query's keys, in kRuns runs of four columns of the output, and how two
// such results merge.
#pragma once

#include "attention/softmax.cuh"

namespace cute_attn {

// The weights are relative to exp(shift + rest), and add up to `total`.
template <class Element, int kRuns = 1>
struct PartialResult {
  using Real = typename ElementTraits<Element>::Sum;

  float shift, rest;
  Real total, sums[kRuns][4];

  // load(run) returns a float4 of the normalised output.
  template <class Load>
  CUTE_DEVICE static PartialResult of(SplitLse lse, Load load) {
    PartialResult result{lse.shift, lse.rest, 1};
    CUTE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const float4 output = load(run);
      Real* sums = result.sums[run];
      sums[0] = output.x, sums[1] = output.y, sums[2] = output.z, sums[3] = output.w;
    }
    return result;
  }
  CUTE_DEVICE static PartialResult of_no_key() { return {0, -kInfinity}; }

  CUTE_DEVICE void absorb(const PartialResult& other) {
    const Real lead = other.rest == -kInfinity
                          ? -kInfinity
                          : (Real{other.shift} - shift) + (Real{other.rest} - rest);
    const Real factor = kIsCoarse<Element> ? fast_exp2(-fabsf(lead) * kLog2e) : exp(-fabs(lead));
    const Real own = lead > 0 ? factor : 1, others = lead > 0 ? 1 : factor;
    if (lead > 0) shift = other.shift, rest = other.rest;
    total = total * own + other.total * others;
    CUTE_UNROLL
    for (int i = 0; i < 4 * kRuns; ++i) {
      Real& sum = sums[i / 4][i % 4];
      sum = sum * own + other.sums[i / 4][i % 4] * others;
    }
  }

  CUTE_DEVICE SplitLse lse() const {
    if constexpr (kIsCoarse<Element>) {
      return {shift, rest + __logf(total)};
    } else {
      return precise_lse(shift, rest + log(total));
    }
  }

  template <class Value>
  CUTE_DEVICE void store(Value* output, int run = 0) const {
    struct alignas(4 * sizeof(Value)) Run {
      Value values[4];
    };
    const Real gain = total == 0 ? 0 : kIsCoarse<Element> ? __fdividef(1, total) : 1 / total;
    *reinterpret_cast<Run*>(output) = {Value(sums[run][0] * gain), Value(sums[run][1] * gain),
                                       Value(sums[run][2] * gain), Value(sums[run][3] * gain)};
  }
};

}  // namespace cute_attn
