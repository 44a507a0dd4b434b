// fp32 values as the exact sum of three bf16 parts, and products of those.
//
// bf16 has fp32's range, so this needs no scaling, whatever the magnitudes. Of the nine products of
// parts, the three smallest are below fp32's rounding.
#pragma once

#include "tile/numeric.cuh"

namespace cute_attn {

constexpr int kBf16Parts = 3;

// Tensor cores truncate their sums, so the product of the largest parts starts from zero after so
// much depth, and its terms are added by ordinary additions.
constexpr int kBf16TermDepth = 32;

// The largest part comes first.
template <class Part>
struct Bf16x3 {
  Part parts[kBf16Parts];
};

// Splits a compact tensor of registers. The first part is truncated, so that it cannot overflow.
template <class Values>
CUTE_DEVICE auto split_in_three(const Values& values) {
  constexpr int kSize = sizeof(Values) / sizeof(float);
  Bf16x3<decltype(rounded<bf16>(values))> split;
  auto words = [&](int part) { return reinterpret_cast<uint32_t*>(split.parts[part].data()); };
  auto high_half = [](uint32_t word) { return __uint_as_float(word & 0xffff0000); };
  Values rest;
  CUTE_UNROLL
  for (int i = 0; i < kSize; i += 2) {
    const uint32_t even = __float_as_uint(values.data()[i]),
                   odd = __float_as_uint(values.data()[i + 1]);
    words(0)[i / 2] = __byte_perm(even, odd, 0x7632);
    rest.data()[i] = values.data()[i] - high_half(even);
    rest.data()[i + 1] = values.data()[i + 1] - high_half(odd);
  }
  split.parts[1] = rounded<bf16>(rest);
  CUTE_UNROLL
  for (int i = 0; i < kSize; i += 2) {
    rest.data()[i] -= __uint_as_float(words(1)[i / 2] << 16);
    rest.data()[i + 1] -= high_half(words(1)[i / 2]);
  }
  split.parts[2] = rounded<bf16>(rest);
  return split;
}

// Calls multiply_add(sum, part of A, part of B) for each product. Tensor cores truncate their sums,
// so the small products have a sum of their own. With kSwapped, B A^T gets the bits of A B^T.
template <bool kSwapped = false, class Sum, class MultiplyAdd>
CUTE_DEVICE void multiply_parts(Sum& large, Sum& small, MultiplyAdd multiply_add) {
  auto add_small = [&](int a, int b) { multiply_add(small, kSwapped ? b : a, kSwapped ? a : b); };
  add_small(2, 0), add_small(0, 2), add_small(1, 1);
  multiply_add(large, 0, 0);
  add_small(1, 0), add_small(0, 1);
}

}  // namespace cute_attn
