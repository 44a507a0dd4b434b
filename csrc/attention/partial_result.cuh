// Attention over some of a query's keys, and how two such results merge.
//
// Each rounding is spelt out, so that every kernel that merges gets the same bits.
#pragma once

#include "attention/softmax.cuh"

namespace cute_attn {

// Adds as an atomic does, which flushes subnormal numbers. It is never fused with a product.
CUTE_DEVICE float add_as_l2(float x, float y) {
  asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// The weights of a partial result are relative to exp(shift + rest), and add up to `total`.
template <class Element>
struct PartialWeight {
  using Real = typename ElementTraits<Element>::Sum;

  // Merges a sum that had the earlier weight with one that had the absorbed weight.
  struct Blend {
    Real own, others;

    CUTE_DEVICE Real operator()(Real earlier, Real absorbed) const {
      if constexpr (kIsCoarse<Element>) {
        return add_as_l2(earlier * own, absorbed * others);
      } else {
        return fma(earlier, own, absorbed * others);
      }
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
    const Real lead = lead_of(other);
    if (moves(lead)) shift = other.shift, rest = other.rest;
    const Blend blend = blend_for(lead);
    total = blend(total, other.total);
    return blend;
  }

  // Moves the reference as absorbing the first `count` lanes' weights in turn would, and returns
  // each lane's blend. The lanes between two moves do not wait for each other.
  CUTE_DEVICE Blend follow_lanes(const PartialWeight& own, int count) {
    Real lead;
    for (int first = 0;;) {
      const bool is_left = Range{first, count}.contains(lane_index());
      if (is_left) lead = lead_of(own);
      first = __ffs(__ballot_sync(kWholeWarp, is_left && moves(lead)));
      if (first == 0) return blend_for(lane_index() < count ? lead : -kInfinity);
      shift = __shfl_sync(kWholeWarp, own.shift, first - 1);
      rest = __shfl_sync(kWholeWarp, own.rest, first - 1);
    }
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

 private:
  CUTE_DEVICE Real lead_of(const PartialWeight& other) const {
    if (other.rest == -kInfinity) return -kInfinity;
    return (Real{other.shift} - shift) + (Real{other.rest} - rest);
  }

  // The reference trails, so that earlier sums seldom need a factor, and L2 can add to them.
  CUTE_DEVICE static bool moves(Real lead) { return lead > (kIsCoarse<Element> ? 5 : 0); }

  CUTE_DEVICE static Blend blend_for(Real lead) {
    const Real power = moves(lead) ? -lead : lead;
    const Real factor = kIsCoarse<Element> ? fast_exp2(power * kLog2e) : exp(power);
    return moves(lead) ? Blend{factor, 1} : Blend{1, factor};
  }
};

// So many neighbouring values, which are loaded and stored at once.
template <class Value, int kWidth>
struct alignas(kWidth * sizeof(Value)) Run {
  Value values[kWidth];
};

// A weight, and kRuns runs of columns of the output.
template <class Element, int kWidth, int kRuns = 1>
struct PartialResult {
  using Weight = PartialWeight<Element>;
  using Real = typename Weight::Real;
  using Floats = Run<float, kWidth>;

  Weight weight;
  Real sums[kRuns][kWidth];

  CUTE_DEVICE static PartialResult of_sink(float logit) { return {Weight::of_sink(logit)}; }

  // load(run) returns the Floats of a normalised output.
  template <class Load>
  CUTE_DEVICE static PartialResult of(SplitLse lse, Load load) {
    PartialResult result{Weight::of(lse)};
    CUTE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const Floats output = load(run);
      CUTE_UNROLL
      for (int c = 0; c < kWidth; ++c) result.sums[run][c] = output.values[c];
    }
    return result;
  }

  CUTE_DEVICE void absorb(const PartialResult& other) {
    const auto blend = weight.absorb(other.weight);
    CUTE_UNROLL
    for (int i = 0; i < kRuns * kWidth; ++i) {
      Real& sum = sums[i / kWidth][i % kWidth];
      sum = blend(sum, other.sums[i / kWidth][i % kWidth]);
    }
  }

  template <class Value>
  CUTE_DEVICE void store(Value* output, int run = 0) const {
    const Real gain = weight.gain();
    Run<Value, kWidth> normalized;
    CUTE_UNROLL
    for (int c = 0; c < kWidth; ++c) normalized.values[c] = Value(sums[run][c] * gain);
    *reinterpret_cast<Run<Value, kWidth>*>(output) = normalized;
  }
};

}  // namespace cute_attn
