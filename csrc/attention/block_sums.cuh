// Keeps a block's sums of outputs in shared or in global memory.
#pragma once

#include "attention/partial_result.cuh"

namespace cute_attn {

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

// A vector is one atom: two columns of a thread's upper row, and two of its lower one.
template <class Sums, int kCount>
CUTE_DEVICE void scale_sums(float4* own, float upper, float lower) {
  CUTE_NO_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const auto [x, y, z, w] = Sums::load(own, i);
    Sums::store(own, i, {x * upper, y * upper, z * lower, w * lower});
  }
}

}  // namespace cute_attn
