// fp32 values as sums of bf16 parts. Three parts hold all 24 bits over all of fp32's range.
#pragma once

#include "blocked/params.h"
#include "primitives/numeric.cuh"

namespace cute_attn::blocked {

// The type of the user's tensors.
template <class Element, int kParts>
using ValueOf = conditional_t<kParts == 1, Element, float>;

// Calls emit(part, fragment) for each part of an fp32 tensor of registers, largest first.
template <class Element, int kParts, class Values, class Emit>
CUTE_DEVICE void for_each_part(Values& values, Emit emit) {
  CUTE_UNROLL
  for (int part = 0; part < kParts; ++part) {
    const auto fragment = rounded<Element>(values);
    emit(part, fragment);
    if (part + 1 == kParts) break;
    CUTE_UNROLL
    for (int i = 0; i < int{sizeof(Values) / sizeof(float)}; ++i) {
      values.data()[i] -= float(fragment.data()[i]);
    }
  }
}

// Eight neighbouring values in scratch.
template <class Element, int kParts>
CUTE_DEVICE auto read_parts(const Source& source, Position at) {
  Tensor values = make_tensor<float>(Int<kVector<Element>>{});
  CUTE_UNROLL
  for (int part = kParts - 1; part >= 0; --part) {
    const uint4 vector = *reinterpret_cast<const uint4*>(source.address<Element>(at, part));
    CUTE_UNROLL
    for (int i = 0; i < kVector<Element>; ++i) {
      const float value = float(reinterpret_cast<const Element*>(&vector)[i]);
      values.data()[i] = part == kParts - 1 ? value : values.data()[i] + value;
    }
  }
  return values;
}

template <class Element, int kParts, class Values>
CUTE_DEVICE void write_parts(Values& values, const Source& target, Position at) {
  for_each_part<Element, kParts>(values, [&](int part, const auto& vector) {
    *reinterpret_cast<uint4*>(target.address<Element>(at, part)) =
        *reinterpret_cast<const uint4*>(vector.data());
  });
}

// Calls multiply(part of A, part of B, is_first) for each product that fp32 would not round away,
// and flush() to add those since the first to the sum. Tensor cores truncate to the precision of
// their largest term, so the small products come first; in scores, whose error the exponential
// magnifies, they are flushed on their own.
template <int kParts, bool kScores, class Multiply, class Flush>
CUTE_DEVICE void for_each_pair(Multiply multiply, Flush flush) {
  CUTE_UNROLL
  for (int order = kParts - 1; order >= 0; --order) {
    const bool starts = order == kParts - 1 || (kScores && order == 0);
    CUTE_UNROLL
    for (int a = 0; a <= order; ++a) multiply(a, order - a, starts && a == 0);
    if (order == 0 || (kScores && order == 1)) flush();
  }
}

template <class Sum>
CUTE_DEVICE void add_to(Sum& sum, const Sum& term) {
  CUTE_UNROLL
  for (int i = 0; i < int{sizeof(Sum) / sizeof(float)}; ++i) sum.data()[i] += term.data()[i];
}

}  // namespace cute_attn::blocked
