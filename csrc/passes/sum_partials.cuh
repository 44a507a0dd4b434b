// Adds up what a kernel has left of a mask's gradient, in a fixed order; see MaskGradient.
#pragma once

#include "passes/sum_partials.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

template <class Element>
CUTE_DEVICE void sum_partials(const SumParams& params) {
  using Sum = typename ElementTraits<Element>::Sum;
  __shared__ Sum sums[kSumThreads];
  int team = threadIdx.x;
  const int element = blockIdx.x * params.across + params.across.divmod(team);
  const bool exists = element < params.elements;
  int plane = element;
  const int key = params.keys.divmod(plane), query = params.queries.divmod(plane);
  const float* first =
      params.partials + (int64_t{plane} * params.rows + query) * params.columns + key;

  constexpr int kLoadsInFlight = 4;
  Sum sum = 0;
  CUTE_NO_UNROLL
  for (int term = team; exists && term < params.terms;) {
    float values[kLoadsInFlight];
    CUTE_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i, term += params.teams()) {
      int split = term;
      const int column = params.summed_columns.divmod(split);
      const int row = params.summed_rows.divmod(split);
      values[i] = term < params.terms
                      ? first[split * params.split_stride + row * params.columns + column]
                      : 0;
    }
    CUTE_UNROLL
    for (float value : values) sum += value;
  }

  CUTE_NO_UNROLL
  for (int half = kSumThreads / 2; half >= params.across; half /= 2) {
    if (half <= threadIdx.x && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
  if (exists && team == 0) static_cast<Element*>(params.gradient)[element] = Element(float(sum));
}

}  // namespace cute_attn::passes
