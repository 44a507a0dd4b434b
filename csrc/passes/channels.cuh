// How a block of a quantising pass reads rows, and reduces over them channel by channel.
#pragma once

#include "passes/quantize.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

using Channels = cutlass::Array<float, 8>;  // A thread has so many adjacent ones of a row.

// A row goes to a power of two of lanes, so that shuffles can reduce along it.
class RowLanes {
 public:
  CUTE_DEVICE explicit RowLanes(int dim)
      : dim_(dim), log_lanes_(32 - __clz(ceil_div(max(dim, 16), Channels::kElements) - 1)) {}

  CUTE_DEVICE int lanes() const { return 1 << log_lanes_; }
  CUTE_DEVICE int column() const { return (threadIdx.x & (lanes() - 1)) * Channels::kElements; }

  // All threads call use(row, channels) equally often, with zeros where a row or a column is past
  // the end. find(row) returns the start of one of the `count` rows.
  template <class Element, class Find, class Use>
  CUTE_DEVICE void for_each_row(int count, Find find, Use use) const {
    constexpr int kInFlight = 4;
    using Loaded = cutlass::AlignedArray<Element, Channels::kElements>;
    const int step = kQuantizeThreads >> log_lanes_;
    for (int first = 0; first < count; first += kInFlight * step) {
      const int own = first + (threadIdx.x >> log_lanes_);
      uint4 loaded[kInFlight] = {};
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (own + i * step < count && column() < dim_)
          loaded[i] = *reinterpret_cast<const uint4*>(find(own + i * step) + column());
      }
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        use(own + i * step, cutlass::NumericArrayConverter<float, Element, Channels::kElements>{}(
                                reinterpret_cast<const Loaded&>(loaded[i])));
      }
    }
  }

  template <class Op>
  CUTE_DEVICE float along_row(float x, Op op) const {
    for (int step = 1; step < lanes(); step *= 2) x = op(x, __shfl_xor_sync(kWholeWarp, x, step));
    return x;
  }

  // The whole block calls this. Thread c gets the result for channel c, or 0 past the last one.
  template <class Op>
  CUTE_DEVICE float across_rows(const Channels& own, Op op) const {
    const float* all = exchanged(own);
    if (threadIdx.x >= dim_) return 0;
    const int width = lanes() * Channels::kElements;
    float result = all[threadIdx.x];
    for (int i = threadIdx.x + width; i < kQuantizeThreads * Channels::kElements; i += width)
      result = op(result, all[i]);
    return result;
  }

 private:
  CUTE_DEVICE static const float* exchanged(const Channels& own) {
    __shared__ cutlass::AlignedArray<float, Channels::kElements, 16> all[kQuantizeThreads];
    __syncthreads();
    static_cast<Channels&>(all[threadIdx.x]) = own;
    __syncthreads();
    return all[0].data();
  }

  int dim_, log_lanes_;
};

// The whole block calls this. It returns the largest magnitude, or NaN if there is one: the bits of
// magnitudes order as integers, and NaN's come last.
CUTE_DEVICE float block_peak(float x) {
  constexpr int kWarps = kQuantizeThreads / 32;
  __shared__ unsigned peaks[kWarps];
  __syncthreads();
  const unsigned of_warp = __reduce_max_sync(kWholeWarp, __float_as_uint(x) & INT32_MAX);
  if (lane_index() == 0) peaks[warp_index()] = of_warp;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kWholeWarp, peaks[lane_index() % kWarps]));
}

}  // namespace cute_attn::passes
