// Widens e4m3 to 16 bits, which hold each such value exactly.
#pragma once

#include <cute/arch/copy_sm80.hpp>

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

// kThreads threads load kRows rows of e4m3 into a 16-bit tile, from `first_row` on.
//
// The bytes of two panels land side by side in the first of them, and are later widened in place.
// That takes no further buffer, and since a row belongs to one warp, no barrier of the block's.
template <int kThreads, int kRows, class Tile>
class Fp8Rows {
  static constexpr int kPanel = Tile::kPanel, kWidth = 16;
  static constexpr int kStep = cute_attn::min(2 * kPanel, Tile::kColumns), kAcross = kStep / kWidth;
  static constexpr int kDown = kThreads / kAcross,
                       kSteps = cute_attn::ceil_div(Tile::kColumns, kStep);
  static_assert(kPanel == 64 && kRows % kDown == 0, "the threads must cover whole rows");

 public:
  CUTE_DEVICE Fp8Rows(Tile& tile, unsigned thread, int first_row = 0)
      : tile_(tile), row_(first_row + thread / kAcross), column_(thread % kAcross * kWidth) {}

  // find(down, row of the tile) returns a row's start, or null for zeros. `down` is a constant: how
  // far that row lies below the thread's first.
  template <class Find>
  CUTE_DEVICE void load_async(int columns, Find find) const {
    CUTE_UNROLL
    for (int r = 0; r < kRows; r += kDown) {
      const auto* start = reinterpret_cast<const uint128_t*>(find(r, row_ + r));
      CUTE_UNROLL
      for (int c = 0; c < Tile::kColumns; c += kStep) {
        SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>::copy(start[(column_ + c) / kWidth],
                                                         at<uint128_t>(r, c, column_ / 2),
                                                         start && column_ + c < columns);
      }
    }
  }

  // Whole warps call this, once their own copies have landed.
  CUTE_DEVICE void widen() const {
    auto of = [](uint32_t low, uint32_t high) {
      using Element = typename Tile::Element;
      return uint4{widened_pair<Element>(low), widened_pair<Element>(low >> 16),
                   widened_pair<Element>(high), widened_pair<Element>(high >> 16)};
    };
    // The second panel's lanes store their halves in the other order, and so in other banks.
    const bool swaps = column_ >= kPanel;
    constexpr int kVectors = kRows / kDown * kSteps, kInFlight = 2;
    CUTE_UNROLL
    for (int first = 0; first < kVectors; first += kInFlight) {
      uint4 landed[kInFlight];
      CUTE_UNROLL
      for (int i = first; i < first + kInFlight; ++i)
        landed[i - first] = at<uint4>(i / kSteps * kDown, i % kSteps * kStep, column_ / 2);
      __syncwarp();
      CUTE_UNROLL
      for (int i = first; i < first + kInFlight; ++i) {
        const int r = i / kSteps * kDown, c = i % kSteps * kStep;
        const auto [x, y, z, w] = landed[i - first];
        if (c + kStep > Tile::kColumns && swaps) continue;
        at<uint4>(r, c, column_ + (swaps ? 8 : 0)) = of(swaps ? z : x, swaps ? w : y);
        at<uint4>(r, c, column_ + (swaps ? 0 : 8)) = of(swaps ? x : z, swaps ? y : w);
      }
    }
  }

 private:
  // A cursor moves by 8 rows at a time.
  template <class Access>
  CUTE_DEVICE Access& at(int down, int across, int column) const {
    return tile_.cursor(row_ + down % 8, column).template at<Access>(down / 8 * 8, across);
  }

  Tile& tile_;
  int row_, column_;
};

}  // namespace cute_attn
