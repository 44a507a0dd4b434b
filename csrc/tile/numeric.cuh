// Scalar math, conversions and reductions.
#pragma once

#include <cutlass/array.h>
#include <cutlass/numeric_conversion.h>

// cute/tensor.hpp would add the atoms of every architecture, and a second to each compilation.
#include <cute/arch/mma_sm80.hpp>
#include <cute/tensor_impl.hpp>

#include "tile/element.cuh"
#include "tile/integer.h"

namespace cute_attn {

using namespace cute;

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kInfinity = __builtin_huge_valf();
constexpr unsigned kWholeWarp = 0xffffffff;

// This is one MUFU instruction, whereas exp2f adds a range check for subnormal results.
CUTE_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Returns x + log(y). Left to the compiler, the addition would be fused in some kernels only.
CUTE_DEVICE float plus_log(float x, float y) { return fmaf(__log2f(y), 0.6931471805599453f, x); }

CUTE_DEVICE float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// exp(x - shift) / 2^offset to fp32's precision, for a moderate shift. No rounding error passes
// through a large exponent: the whole powers of two are counted apart from the fraction.
// kWhole promises that the divisor is a power of two.
template <bool kWhole>
class PreciseExp {
 public:
  CUTE_DEVICE PreciseExp(float shift, float offset) {
    offset = fminf(offset, 1000);
    const float whole = rintf(fmaf(shift, kLog2e, offset));
    fraction_ = kWhole ? 0 : fmaf(shift, kLog2e, -whole) + fmaf(shift, kLog2eTail, offset);
    rounder_ = kRounder + kBias - whole;
    floor_ = (whole - kBias) * (1 / kLog2e);
  }

  CUTE_DEVICE float operator()(float x) const {
    x = max_or_nan(x, floor_);
    const float biased = fmaf(x, kLog2e, rounder_);  // Its last bits are the result's exponent.
    const float rest = fmaf(x, kLog2eTail, fmaf(x, kLog2e, rounder_ - biased)) - fraction_;
    return fast_exp2(rest) * __int_as_float(__float_as_int(biased) << 23);
  }

 private:
  static constexpr float kLog2eTail = 1.925963e-8f, kRounder = 0x1.8p23f, kBias = 127;

  float fraction_, rounder_, floor_;
};

// This is one MUFU instruction. Its error of 2^-11 is below the rounding of a 16-bit score.
CUTE_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Returns a word whose lowest `count` bits are set. `count` is clamped to 0 ... 32.
CUTE_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

// Returns x, but keeps the compiler from hoisting what depends on it out of a loop, where the
// results would hold registers all the time.
CUTE_DEVICE int not_hoisted(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Returns x, but keeps the compiler from computing it past later branches, where its inputs would
// hold registers all the time.
CUTE_DEVICE float not_sunk(float x) {
  asm volatile("" : "+f"(x));
  return x;
}

CUTE_DEVICE unsigned lane_index() { return threadIdx.x % 32; }
CUTE_DEVICE unsigned warp_index() { return threadIdx.x / 32; }

CUTE_DEVICE void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}
CUTE_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Shows the compiler that all lanes hold the same value. Loop bounds and wgmma's descriptors then
// live in uniform registers.
CUTE_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// The hardware's numbered barriers; __syncthreads has number 0.
CUTE_DEVICE void named_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
CUTE_DEVICE void named_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

CUTE_DEVICE bool any_lane(bool condition) { return __any_sync(kWholeWarp, condition); }

// These reduce over aligned groups of kLanes lanes. Every lane gets the result.
template <int kLanes>
CUTE_DEVICE float lanes_max(float x) {
  CUTE_UNROLL
  for (int step = 1; step < kLanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, step));
  return x;
}

template <int kLanes, class Value>
CUTE_DEVICE Value lanes_sum(Value x) {
  CUTE_UNROLL
  for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
  return x;
}

// 8 x 8 x 4 on fp64 tensor cores. A lane gives one value of each factor, at depth `lane % 4`, and
// holds two neighbouring columns of the sum.
CUTE_DEVICE void multiply_add_fp64(double& even, double& odd, double left, double right) {
  SM80_8x8x4_F64F64F64F64_TN::fma(even, odd, left, right, even, odd);
}

// Rounds a compact fp32 tensor of registers, two values an instruction.
template <class Element, size_t kSize, class Layout>
CUTE_DEVICE auto rounded(const Tensor<ArrayEngine<float, kSize>, Layout>& source) {
  Tensor<ArrayEngine<Element, kSize>, Layout> target;
  auto* from = reinterpret_cast<const cutlass::Array<float, 2>*>(source.data());
  auto* to = reinterpret_cast<cutlass::Array<Element, 2>*>(target.data());
  CUTE_UNROLL
  for (int i = 0; i < int{kSize} / 2; ++i) {
    to[i] = cutlass::NumericArrayConverter<Element, float, 2>{}(from[i]);
  }
  return target;
}

// Converts a compact accumulator of any product. CUTLASS holds some signed ones as unsigned.
template <class Value, size_t kSize, class Layout>
CUTE_DEVICE auto as_floats(const Tensor<ArrayEngine<Value, kSize>, Layout>& source) {
  using Signed = conditional_t<is_same_v<Value, float>, float, int>;
  Tensor<ArrayEngine<float, kSize>, Layout> target;
  CUTE_UNROLL
  for (int i = 0; i < int{kSize}; ++i) target.data()[i] = Signed(source.data()[i]);
  return target;
}

// Programmatic dependent launch: waits until the stream's earlier work is complete, and lets the
// next kernel's blocks take their places meanwhile. That hides most of the gap between two
// launches. Before this call, a thread may touch only what the previous launch leaves alone, and
// only if that launch is one of ours: all work before that one is then complete.
CUTE_DEVICE void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace cute_attn
