// Attention over some of a query's keys, in four columns of the output, and how two such results
// merge.
#pragma once

#include "attention/softmax.cuh"

namespace cute_attn {

// The weights are relative to exp(shift + rest), and add up to `total`.
template <class Element>
struct PartialResult {
  using Real = typename ElementTraits<Element>::Sum;

  float shift, rest;
  Real total, sums[4];

  CUTE_DEVICE static PartialResult of(SplitLse lse, float4 output) {
    return {lse.shift, lse.rest, 1, {output.x, output.y, output.z, output.w}};
  }
  CUTE_DEVICE static PartialResult of_no_key() { return {0, -kInfinity}; }

  CUTE_DEVICE void absorb(const PartialResult& other) {
    if (other.rest == -kInfinity) return;
    const Real lead = (Real{other.shift} - shift) + (Real{other.rest} - rest);
    const Real factor = kIsCoarse<Element> ? __expf(-fabsf(lead)) : exp(-fabs(lead));
    const Real own = lead > 0 ? factor : 1, others = lead > 0 ? 1 : factor;
    if (lead > 0) shift = other.shift, rest = other.rest;
    total = total * own + other.total * others;
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = sums[i] * own + other.sums[i] * others;
  }

  CUTE_DEVICE SplitLse lse() const {
    if constexpr (kIsCoarse<Element>) {
      return {shift, rest + __logf(total)};
    } else {
      return precise_lse(shift, rest + log(total));
    }
  }

  template <class Value>
  CUTE_DEVICE void store(Value* output) const {
    struct alignas(4 * sizeof(Value)) Run {
      Value values[4];
    };
    const Real gain = total == 0 ? 0 : kIsCoarse<Element> ? __fdividef(1, total) : 1 / total;
    *reinterpret_cast<Run*>(output) = {Value(sums[0] * gain), Value(sums[1] * gain),
                                       Value(sums[2] * gain), Value(sums[3] * gain)};
  }
};

}  // namespace cute_attn
