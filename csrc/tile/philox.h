// The Philox 4x32 counter-based generator (Salmon et al., SC 2011).
#pragma once

#include "tile/integer.h"

namespace cute_attn {

struct PhiloxBlock {
  uint32_t words[4];
};

// Given a plain product, ptxas follows each multiplication with an addition of 0.
CUTE_ATTN_HOST_DEVICE uint64_t wide_product(uint32_t a, uint32_t b) {
  uint64_t product = uint64_t{a} * b;
#ifdef __CUDA_ARCH__
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
#endif
  return product;
}

template <int kRounds>
CUTE_ATTN_HOST_DEVICE PhiloxBlock philox(PhiloxBlock counter, uint64_t key) {
  uint32_t low_key = key, high_key = key >> 32;
  for (int round = 0; round < kRounds; ++round, low_key += 0x9e3779b9, high_key += 0xbb67ae85) {
    const auto [a, b, c, d] = counter.words;
    const uint64_t first = wide_product(a, 0xd2511f53), second = wide_product(c, 0xcd9e8d57);
    counter = {uint32_t(second >> 32) ^ b ^ low_key, uint32_t(second),
               uint32_t(first >> 32) ^ d ^ high_key, uint32_t(first)};
  }
  return counter;
}

}  // namespace cute_attn
