// Loads rows of e4m3 into a 16-bit tile, which holds each such value exactly.
//
// A thread has 16 bytes copied to one of the two vectors that they will fill, and later widens them
// in place. That takes no further buffer, and no barrier between the two steps.
#pragma once

#include "tile/swizzled_tile.cuh"

namespace cute_attn {

// Converts the two values in the low half of a word.
template <class Element>
CUTE_DEVICE uint32_t widened_pair(uint32_t bytes) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bytes)));
#else
  // Moved into fp16's fields, a value is 2^-8 times itself. Only NaN's 0x7f carries into bit 7.
  const uint32_t spread = __byte_perm(bytes, 0, 0x4140), magnitudes = spread & 0x007f007f;
  halves = (spread & 0x00800080) << 8 | (magnitudes | (magnitudes + 0x00010001) & 0x00800080) << 7;
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5c005c00));
#endif
  if constexpr (is_same_v<Element, fp16>) return halves;
  // The values have so few bits that the upper half of a float holds them.
  const float2 floats = __half22float2(reinterpret_cast<const __half2&>(halves));
  return __byte_perm(__float_as_uint(floats.x), __float_as_uint(floats.y), 0x7632);
}

// kThreads threads load kRows rows of a tile, from `first_row` on.
template <int kThreads, int kRows, class Tile>
class Fp8Rows {
  static constexpr int kWidth = 16, kAcross = Tile::kPanel / kWidth;
  static constexpr int kDown = cute_attn::min(kThreads / kAcross, kRows);
  static constexpr int kStep = kThreads / kAcross / kDown * Tile::kPanel;
  static_assert(kRows % kDown == 0 && Tile::kColumns % kStep == 0, "the threads must cover them");

 public:
  CUTE_DEVICE Fp8Rows(Tile& tile, unsigned thread, int first_row = 0)
      : tile_(tile),
        row_(first_row + thread / kAcross % kDown),
        column_(thread / kAcross / kDown * Tile::kPanel + thread % kAcross * kWidth) {}

  // find(down, row of the tile) returns a row's start, or null for zeros. `down` is a constant: how
  // far that row lies below the thread's first.
  template <class Find>
  CUTE_DEVICE void load_async(int columns, Find find) const {
    const auto cursor = tile_.cursor(row_, column_);
    CUTE_UNROLL
    for (int r = 0; r < kRows; r += kDown) {
      const auto* start = reinterpret_cast<const uint128_t*>(find(r, row_ + r));
      CUTE_UNROLL
      for (int c = 0; c < Tile::kColumns; c += kStep) {
        SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>::copy(
            start[(column_ + c) / kWidth], cursor.at(r, c), start && column_ + c < columns);
      }
    }
  }

  // Call this once the thread's own copies have landed.
  CUTE_DEVICE void widen() const {
    constexpr int kCount = Tile::kColumns / kStep;
    const auto cursor = tile_.cursor(row_, column_);
    auto of = [](uint32_t low, uint32_t high) {
      using Element = typename Tile::Element;
      return uint4{widened_pair<Element>(low), widened_pair<Element>(low >> 16),
                   widened_pair<Element>(high), widened_pair<Element>(high >> 16)};
    };
    // A load cannot pass the stores before it, so each is issued one vector ahead.
    auto load = [&](int i) {
      return cursor.template at<uint4>(i / kCount * kDown, i % kCount * kStep);
    };
    constexpr int kVectors = kRows / kDown * kCount;
    uint4 next = load(0);
    CUTE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const uint4 bytes = next;
      if (i + 1 < kVectors) next = load(i + 1);
      const int r = i / kCount * kDown, c = i % kCount * kStep;
      cursor.template at<uint4>(r, c) = of(bytes.x, bytes.y);
      cursor.template at<uint4>(r, c + kWidth / 2) = of(bytes.z, bytes.w);
    }
  }

 private:
  Tile& tile_;
  int row_, column_;
};

}  // namespace cute_attn
