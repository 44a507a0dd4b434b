// Rounds to int8; quantized.h has the formats.
//
// An integer cannot hold NaN or an infinity, so those make their scale NaN or infinite instead.
#pragma once

#include "attention/quantized.h"
#include "tile/numeric.cuh"

namespace cute_attn {

using Channels = cutlass::Array<float, 8>;  // A thread has so many adjacent ones of a row.

template <class Element>
CUTE_DEVICE Channels as_channels(const uint4& vector) {
  return cutlass::NumericArrayConverter<float, Element, Channels::kElements>{}(
      reinterpret_cast<const cutlass::Array<Element, Channels::kElements>&>(vector));
}

CUTE_DEVICE Channels channels_at(const float* first) {
  return *reinterpret_cast<const cutlass::AlignedArray<float, Channels::kElements, 16>*>(first);
}

CUTE_DEVICE float int8_scale(float peak) {
  return max_or_nan(peak * (1 / kLargestInt8), kLeastScale);
}

CUTE_DEVICE uint2 as_int8(const Channels& values, float scale) {
  const auto rounded = cutlass::NumericArrayConverter<int8_t, float, Channels::kElements>{}(
      values * __fdividef(1, scale));
  return reinterpret_cast<const uint2&>(rounded);
}

}  // namespace cute_attn
