// TMA descriptors, and what it takes to make one.
#pragma once

#include <cstdint>

namespace cute_attn {

// This is a CUtensorMap.
struct alignas(64) TensorMap {
  char opaque[128];
};

// The innermost dim comes first, and is contiguous.
struct TensorMapSpec {
  static constexpr int kRank = 5;

  uintptr_t address;
  uint64_t sizes[kRank];
  uint64_t byte_strides[kRank - 1];
  uint32_t box[kRank];
  int element_bytes, swizzle_bytes;
  int promotion_bytes;  // L2 fetches so many at a miss.
};

}  // namespace cute_attn
