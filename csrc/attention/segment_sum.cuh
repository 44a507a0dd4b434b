// Merges the results of a row's segments within one block, as the combine pass would; see
// segment.h.
#pragma once

#include "attention/partial_result.cuh"
#include "attention/segment.h"

namespace cute_attn {

template <int kRows>
struct RowLses {
  SplitLse rows[kRows];

  CUTE_DEVICE SplitLse lse(int r) const { return rows[r]; }
};

// Normalises an output, and returns its rows' LSEs.
template <int kRows, bool kInvariant, class Output>
CUTE_DEVICE RowLses<kRows> normalized(OnlineSoftmax<kRows, kInvariant> softmax,
                                      const Output& output, float gain) {
  softmax.normalize(output, gain);
  RowLses<kRows> lses;
  CUTE_UNROLL
  for (int r = 0; r < kRows; ++r) lses.rows[r] = softmax.lse(r);
  return lses;
}

CUTE_DEVICE float4 sum_of(float4 a, float4 b) {
  return {add_as_l2(a.x, b.x), add_as_l2(a.y, b.y), add_as_l2(a.z, b.z), add_as_l2(a.w, b.w)};
}

// These hold one output for a block's kThreads computing threads, for which registers have no room.
// own<kCount>() returns where a thread's kCount vectors start, and they lie kThreads apart.
template <int kThreads>
struct SharedSums {
  float4* of_block;

  template <int>
  CUTE_DEVICE float4* own() const {
    return of_block + threadIdx.x % kThreads;
  }
  CUTE_DEVICE static float4 load(const float4* own, int i) { return own[i * kThreads]; }
  CUTE_DEVICE static void store(float4* own, int i, float4 vector) { own[i * kThreads] = vector; }
  CUTE_DEVICE static void add(float4* own, int i, float4 v) {
    store(own, i, sum_of(load(own, i), v));
  }
};

// L2 is asked to keep the sums until they are loaded, although K and V stream through it.
template <int kThreads>
struct GlobalSums {
  float* const& of_blocks;

  template <int kCount>
  CUTE_DEVICE float4* own() const {
    return reinterpret_cast<float4*>(of_blocks) +
           not_hoisted(blockIdx.x * kCount * kThreads + threadIdx.x % kThreads);
  }
  CUTE_DEVICE static float4 load(const float4* own, int i) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    float4 v;
    asm volatile("ld.global.cg.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "l"(own + i * kThreads), "l"(policy));
    return v;
  }
  CUTE_DEVICE static void store(float4* own, int i, float4 v) {
    asm volatile("st.global.cg.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;"
                 :
                 : "l"(own + i * kThreads), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "l"(keeping()));
  }
  // Nobody waits for a reduction, whereas loads would stall the tensor cores for microseconds.
  CUTE_DEVICE static void add(float4* own, int i, float4 v) {
    if constexpr (__CUDA_ARCH__ < 900) {
      store(own, i, sum_of(load(own, i), v));
    } else {
      asm volatile("red.global.add.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;"
                   :
                   : "l"(own + i * kThreads), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w),
                     "l"(keeping()));
    }
  }

 private:
  CUTE_DEVICE static uint64_t keeping() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
    return policy;
  }
};

// `sink(r)` returns the logit of row r's sink, or -inf.
template <class Sums>
class SegmentSum {
  static constexpr int kRows = 2;  // A vector is one atom: two columns of a thread's two rows.
  using Softmax = OnlineSoftmax<kRows, true>;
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
    if (any_lane(rescales && !is_empty_)) {
      CUTE_NO_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto [x, y, z, w] = Sums::load(own, i);
        const float upper = blends[0].own, lower = blends[1].own;
        Sums::store(own, i, {x * upper, y * upper, z * lower, w * lower});
      }
    }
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
