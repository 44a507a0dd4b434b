// Reads a 16-bit fragment back as floats, beside accumulators that leave few registers free.
#pragma once

#include "tile/fragment.cuh"
#include "tile/numeric.cuh"

namespace cute_attn {

// Calls visit(r, index, value) for each value of a fragment that is one atom high.
template <class Tensor, class Visitor>
CUTE_DEVICE void for_each_widened(const Tensor& fragment, Visitor visit) {
  using Element = typename Tensor::value_type;
  // Without a 0 that it cannot foresee, ptxas unpacks the values early, and holds them twice.
  const uint32_t zero = uniform(threadIdx.y);
  CUTE_UNROLL
  for (int i = 0; i < int{sizeof(Tensor) / sizeof(uint32_t)}; ++i) {
    const uint32_t word = registers(fragment)[i] | zero;
    const auto pair = cutlass::NumericArrayConverter<float, Element, 2>{}(
        reinterpret_cast<const cutlass::Array<Element, 2>&>(word));
    visit(i % 2, 2 * i, pair[0]), visit(i % 2, 2 * i + 1, pair[1]);
  }
}

}  // namespace cute_attn
