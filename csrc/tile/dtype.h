// The types of elements, as the host knows them. element.cuh has them for the device.
#pragma once

#include <cstdint>
#include <string_view>

#include "tile/integer.h"

namespace cute_attn {

enum class Dtype : uint8_t { fp16, bf16, fp32, e4m3 };

constexpr int kHalfBytes = 2;  // This is the size of fp16 and of bf16.

constexpr int bytes_of(Dtype dtype) {
  return dtype == Dtype::fp32 ? 4 : dtype == Dtype::e4m3 ? 1 : kHalfBytes;
}

constexpr std::string_view name_of(Dtype dtype) {
  constexpr std::string_view kNames[] = {"fp16", "bf16", "fp32", "e4m3"};
  return kNames[int(dtype)];
}

// The dtypes of a call's tensors. A gradient has that of its tensor.
struct Dtypes {
  Dtype query, key_value, output;

  constexpr Dtypes(Dtype all = {}) : query(all), key_value(all), output(all) {}
  constexpr bool is_fp32() const { return query == Dtype::fp32; }
  constexpr bool has_fp8_cache() const { return key_value == Dtype::e4m3; }

  bool operator==(const Dtypes&) const = default;
};

// Returns the bytes in a row of one panel of a SwizzledTile, which is also the span of its swizzle.
CUTE_ATTN_HOST_DEVICE constexpr int panel_bytes(int row_bytes) {
  return row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 ? 64 : 32;
}

// Returns where a byte lies in a SwizzledTile whose size is known only at run time.
CUTE_ATTN_HOST_DEVICE constexpr int swizzled_offset(int rows, int row_bytes, int row, int byte) {
  const int panel = panel_bytes(row_bytes), within = row * panel + (byte & (panel - 1));
  return (byte & -panel) * rows + (within ^ (within >> 3 & (panel - 16)));
}

}  // namespace cute_attn
