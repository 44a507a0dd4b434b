// How a block of a quantising pass reads rows, and reduces over them channel by channel.
#pragma once

#include "attention/int8.cuh"
#include "passes/quantize.h"

namespace cute_attn::passes {

// A row goes to a power of two of lanes, so that a thread always meets the same channels.
class RowLanes {
 public:
  CUTE_DEVICE explicit RowLanes(int dim)
      : dim_(dim), log_lanes_(32 - __clz(ceil_div(max(dim, 16), Channels::kElements) - 1)) {}

  CUTE_DEVICE int lanes() const { return 1 << log_lanes_; }
  CUTE_DEVICE int column() const { return (threadIdx.x & (lanes() - 1)) * Channels::kElements; }

  // Calls use(row, vector of 16-bit values) for the thread's part of `count` rows. find(row)
  // returns the start of one. Columns past the end read as 0.
  template <class Find, class Use>
  CUTE_DEVICE void for_each_row(int count, Find find, Use use) const {
    constexpr int kInFlight = 6;
    const int step = kQuantizeThreads >> log_lanes_;
    for (int own = threadIdx.x >> log_lanes_; own < count; own += kInFlight * step) {
      uint4 loaded[kInFlight] = {};
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (own + i * step < count && column() < dim_)
          loaded[i] = *reinterpret_cast<const uint4*>(find(own + i * step) + column());
      }
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (own + i * step < count) use(own + i * step, loaded[i]);
      }
    }
  }

  // The whole block calls this. Thread c gets the result for channel c, or 0 past the last one.
  template <class Value, class Op>
  CUTE_DEVICE Value across_rows(const Value (&own)[Channels::kElements], Op op) const {
    __shared__ __align__(16) Value all[kQuantizeThreads * Channels::kElements];
    __syncthreads();
    CUTE_UNROLL
    for (int c = 0; c < Channels::kElements; ++c)
      all[threadIdx.x * Channels::kElements + c] = own[c];
    __syncthreads();
    if (threadIdx.x >= dim_) return {};
    const int width = lanes() * Channels::kElements;
    Value result = all[threadIdx.x];
#pragma unroll 8
    for (int i = threadIdx.x + width; i < kQuantizeThreads * Channels::kElements; i += width)
      result = op(result, all[i]);
    return result;
  }

 private:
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
