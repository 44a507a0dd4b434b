// Integer helpers that compile for the host and the device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define CUTE_ATTN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CUTE_ATTN_HOST_DEVICE inline
#endif

namespace cute_attn {

CUTE_ATTN_HOST_DEVICE constexpr int lesser(int a, int b) { return a < b ? a : b; }
CUTE_ATTN_HOST_DEVICE constexpr int greater(int a, int b) { return a > b ? a : b; }

// These take no negative numbers.
CUTE_ATTN_HOST_DEVICE constexpr int tile_of(unsigned index, unsigned tile) { return index / tile; }

CUTE_ATTN_HOST_DEVICE constexpr int tiles_in(int length, int tile) {
  return tile_of(length + tile - 1, tile);
}

CUTE_ATTN_HOST_DEVICE constexpr int padded(int length, int tile) {
  return tiles_in(length, tile) * tile;
}

// The sum of cost(n) over the tiles of `length`, of which only the last may be short.
template <class Cost>
constexpr double summed_over_tiles(int length, int tile, Cost cost) {
  return length / tile * cost(tile) + (length % tile ? cost(length % tile) : 0);
}

// The columns in one panel of a SwizzledTile of this width.
CUTE_ATTN_HOST_DEVICE constexpr int panel_width(int columns) { return columns % 64 == 0 ? 64 : 32; }

// Divides a non-negative int by a multiplication and a shift. The device has no integer division,
// and its emulation would move block-uniform values into each thread's registers.
class Divisor {
 public:
  constexpr Divisor(int value = 1) : value_(value) {
    while (int64_t{1} << (shift_ - 31) < value) ++shift_;
    if (value > 0) multiplier_ = ((uint64_t{1} << shift_) + value - 1) / value;
  }

  CUTE_ATTN_HOST_DEVICE constexpr operator int() const { return value_; }
  CUTE_ATTN_HOST_DEVICE constexpr int quotient(int n) const {
    return uint64_t{unsigned(n)} * multiplier_ >> shift_;
  }
  CUTE_ATTN_HOST_DEVICE constexpr int remainder(int n) const { return n - quotient(n) * value_; }

  // Removes the lowest digit, in this base, from n.
  CUTE_ATTN_HOST_DEVICE constexpr int take(int& n) const {
    const int digit = remainder(n);
    n = quotient(n);
    return digit;
  }

 private:
  int value_;
  int shift_ = 31;
  uint32_t multiplier_ = 0;
};

// The half-open interval [begin, end).
struct Range {
  int begin, end;

  CUTE_ATTN_HOST_DEVICE constexpr int size() const { return greater(end - begin, 0); }
  CUTE_ATTN_HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  CUTE_ATTN_HOST_DEVICE constexpr bool contains(int i) const { return begin <= i && i < end; }
};

CUTE_ATTN_HOST_DEVICE constexpr Range tile_range(int tile, int width) {
  return {tile * width, (tile + 1) * width};
}

// The first index at which a condition that stays true from there on holds; `range.end` if none.
template <class Condition>
CUTE_ATTN_HOST_DEVICE constexpr int first_where(Range range, Condition holds) {
  while (!range.empty()) {
    const int middle = range.begin + range.size() / 2;
    range = holds(middle) ? Range{range.begin, middle} : Range{middle + 1, range.end};
  }
  return range.begin;
}

// One of `parts` runs of nearly equal size.
CUTE_ATTN_HOST_DEVICE constexpr Range share_of(Range whole, int part, int parts) {
  const int least = tile_of(whole.size(), parts), longer = whole.size() - least * parts;
  const int begin = whole.begin + part * least + lesser(part, longer);
  return {begin, begin + least + (part < longer)};
}

}  // namespace cute_attn
