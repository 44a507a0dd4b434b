// The Philox 4x32 counter-based generator (Salmon et al., SC 2011).
#pragma once

#include "tile/integer.h"

namespace cute_attn {

struct PhiloxBlock {
  uint32_t words[4];
};

template <int kRounds>
CUTE_ATTN_HOST_DEVICE constexpr PhiloxBlock philox(PhiloxBlock counter, uint64_t key) {
  uint32_t low_key = key, high_key = key >> 32;
  for (int round = 0; round < kRounds; ++round, low_key += 0x9e3779b9, high_key += 0xbb67ae85) {
    const auto [a, b, c, d] = counter.words;
    const uint64_t first = uint64_t{a} * 0xd2511f53, second = uint64_t{c} * 0xcd9e8d57;
    counter = {uint32_t(second >> 32) ^ b ^ low_key, uint32_t(second),
               uint32_t(first >> 32) ^ d ^ high_key, uint32_t(first)};
  }
  return counter;
}

}  // namespace cute_attn
