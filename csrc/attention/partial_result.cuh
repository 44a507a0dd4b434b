// Attention over some of a query's keys, and how two such results merge.
//
// Products and sums are fused explicitly, so that every kernel that merges gets the same bits.
#pragma once

#include "attention/softmax.cuh"

namespace cute_attn {

// The weights of a partial result are relative to exp(shift + rest), and add up to `total`.
template <class Element>
struct PartialWeight {
  using Real = typename ElementTraits<Element>::Sum;

  // Merges a sum that had the earlier weight with one that had the absorbed weight.
  struct Blend {
    Real own, others;

    CUTE_DEVICE Real operator()(Real earlier, Real absorbed) const {
      return fma(earlier, own, absorbed * others);
    }
  };

  float shift, rest;
  Real total;

  CUTE_DEVICE static PartialWeight of(SplitLse lse) { return {lse.shift, lse.rest, 1}; }
  CUTE_DEVICE static PartialWeight of_sink(float logit) {
    if (logit == -kInfinity) return {0, -kInfinity, 0};
    return is_far(logit) ? of({logit, 0}) : of({0, logit});
  }

  CUTE_DEVICE Blend absorb(const PartialWeight& other) {
    const Real lead = other.rest == -kInfinity
                          ? -kInfinity
                          : (Real{other.shift} - shift) + (Real{other.rest} - rest);
    const Real factor = kIsCoarse<Element> ? fast_exp2(-fabsf(lead) * kLog2e) : exp(-fabs(lead));
    const Blend blend{lead > 0 ? factor : 1, lead > 0 ? 1 : factor};
    if (lead > 0) shift = other.shift, rest = other.rest;
    total = blend(total, other.total);
    return blend;
  }

  CUTE_DEVICE SplitLse lse() const {
    if constexpr (kIsCoarse<Element>) {
      return {shift, plus_log(rest, total)};
    } else {
      return precise_lse(shift, rest + log(total));
    }
  }

  // Returns what normalises the sums.
  CUTE_DEVICE Real gain() const {
    return total == 0 ? 0 : kIsCoarse<Element> ? __fdividef(1, total) : 1 / total;
  }
};

// A weight, and kRuns runs of four columns of the output.
template <class Element, int kRuns = 1>
struct PartialResult {
  using Weight = PartialWeight<Element>;
  using Real = typename Weight::Real;

  Weight weight;
  Real sums[kRuns][4];

  CUTE_DEVICE static PartialResult of_sink(float logit) { return {Weight::of_sink(logit)}; }

  // load(run) returns a float4 of the normalised output.
  template <class Load>
  CUTE_DEVICE static PartialResult of(SplitLse lse, Load load) {
    PartialResult result{Weight::of(lse)};
    CUTE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const float4 output = load(run);
      Real* sums = result.sums[run];
      sums[0] = output.x, sums[1] = output.y, sums[2] = output.z, sums[3] = output.w;
    }
    return result;
  }

  CUTE_DEVICE void absorb(const PartialResult& other) {
    const auto blend = weight.absorb(other.weight);
    CUTE_UNROLL
    for (int i = 0; i < 4 * kRuns; ++i)
      sums[i / 4][i % 4] = blend(sums[i / 4][i % 4], other.sums[i / 4][i % 4]);
  }

  template <class Value>
  CUTE_DEVICE void store(Value* output, int run = 0) const {
    struct alignas(4 * sizeof(Value)) Run {
      Value values[4];
    };
    const Real gain = weight.gain();
    *reinterpret_cast<Run*>(output) = {Value(sums[run][0] * gain), Value(sums[run][1] * gain),
                                       Value(sums[run][2] * gain), Value(sums[run][3] * gain)};
  }
};

}  // namespace cute_attn
