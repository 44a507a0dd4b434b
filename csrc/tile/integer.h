// Integer helpers that compile for the host and the device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define CUTE_ATTN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CUTE_ATTN_HOST_DEVICE inline
#endif

namespace cute_attn {

CUTE_ATTN_HOST_DEVICE constexpr int min(int a, int b) { return a < b ? a : b; }
CUTE_ATTN_HOST_DEVICE constexpr int max(int a, int b) { return a > b ? a : b; }

// The divisions take no negative numbers, so a division by a constant is one shift or product.
CUTE_ATTN_HOST_DEVICE constexpr int tile_of(unsigned index, unsigned tile) { return index / tile; }

CUTE_ATTN_HOST_DEVICE constexpr int ceil_div(int length, int tile) {
  return tile_of(length + tile - 1, tile);
}

CUTE_ATTN_HOST_DEVICE constexpr int round_up(int length, int tile) {
  return ceil_div(length, tile) * tile;
}

CUTE_ATTN_HOST_DEVICE constexpr int floor_log2(int n) {
  int log = 0;
  while (n >> (log + 1)) ++log;
  return log;
}

// Returns the sum of cost(size) over the tiles of `length`, of which only the last may be short.
template <class Cost>
constexpr double summed_over_tiles(int length, int tile, Cost cost) {
  return length / tile * cost(tile) + (length % tile ? cost(length % tile) : 0);
}

// Divides a non-negative int by a multiplication and a shift. The device has no integer division,
// and its emulation would move block-uniform values into each thread's registers.
class FastDivmod {
 public:
  constexpr FastDivmod(int value = 1) : value_(value) {
    while (int64_t{1} << (shift_ - 31) < value) ++shift_;
    if (value > 0) multiplier_ = ((uint64_t{1} << shift_) + value - 1) / value;
  }

  CUTE_ATTN_HOST_DEVICE constexpr operator int() const { return value_; }
  CUTE_ATTN_HOST_DEVICE constexpr int quotient(int n) const {
    return uint64_t{unsigned(n)} * multiplier_ >> shift_;
  }
  CUTE_ATTN_HOST_DEVICE constexpr int remainder(int n) const { return n - quotient(n) * value_; }

  // Replaces n by the quotient, and returns the remainder.
  CUTE_ATTN_HOST_DEVICE constexpr int divmod(int& n) const {
    const int digit = remainder(n);
    n = quotient(n);
    return digit;
  }

 private:
  int value_;
  int shift_ = 31;
  uint32_t multiplier_ = 0;
};

CUTE_ATTN_HOST_DEVICE constexpr int tile_of(unsigned index, const FastDivmod& tile) {
  return tile.quotient(index);
}

// The half-open interval [begin, end).
struct Range {
  int begin, end;

  CUTE_ATTN_HOST_DEVICE constexpr int size() const { return max(end - begin, 0); }
  CUTE_ATTN_HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  CUTE_ATTN_HOST_DEVICE constexpr bool contains(int i) const { return begin <= i && i < end; }
};

CUTE_ATTN_HOST_DEVICE constexpr Range tile_range(int tile, int width) {
  return {tile * width, (tile + 1) * width};
}

// Bisects for the first index at which `holds` turns true. Returns `range.end` if it never does.
template <class Condition>
CUTE_ATTN_HOST_DEVICE constexpr int first_where(Range range, Condition holds) {
  while (!range.empty()) {
    const int middle = range.begin + range.size() / 2;
    range = holds(middle) ? Range{range.begin, middle} : Range{middle + 1, range.end};
  }
  return range.begin;
}

// Cuts a range into `count` pieces whose sizes differ by at most 1, and returns one of them.
template <class Count>
CUTE_ATTN_HOST_DEVICE constexpr Range even_split(Range whole, int index, const Count& count) {
  const int least = tile_of(whole.size(), count), longer = whole.size() - least * count;
  const int begin = whole.begin + index * least + min(index, longer);
  return {begin, begin + least + (index < longer)};
}

}  // namespace cute_attn
