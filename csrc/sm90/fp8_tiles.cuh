// The operands of a decoding kernel that multiplies an FP8 cache as it is.
#pragma once

#include "sm90/copy.cuh"

namespace cute_attn::sm90 {

// wgmma cannot transpose 8 bits, so a producer warp does that once V has landed.
template <int kKeys, int kDim>
struct Fp8Values : SwizzledTile<e4m3, kKeys, kDim> {
  SwizzledTile<e4m3, kDim, kKeys> by_channel;  // Its keys are in the order of column_at_depth.

  // ldmatrix transposes pairs of channels. A lane then holds both channels of just the four keys
  // that column_at_depth puts side by side, and has only to sort their bytes.
  template <int kRows>
  CUTE_DEVICE void transpose(int first_key) {
    const unsigned lane = not_hoisted(lane_index()), row = lane % 8;
    // Half of the quads store their odd channel first, so that eight rows hit different banks.
    const unsigned first = lane / 16 ? 0x7531 : 0x6420, second = first ^ 0x1111;
    const auto source = this->cursor(first_key + lane, 0);
    const auto target =
        by_channel.cursor(2 * row + ((row / 4) ^ (lane / 8 % 2)), first_key + lane / 16 * 16);
    constexpr int kInFlight = 4;
    __syncwarp();
    CUTE_UNROLL
    for (int block = 0; block < kRows / 32 * kDim / 16; block += kInFlight) {
      const int key = block / (kDim / 16) * 32, channel = block % (kDim / 16) * 16;
      uint32_t loaded[kInFlight][4];
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        auto& [a, b, c, d] = loaded[i];
        SM75_U16x8_LDSM_T::copy(source.at(key, channel + 16 * i), a, b, c, d);
      }
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const auto& [a, b, c, d] = loaded[i];
        SM90_U32x4_STSM_N::copy(__byte_perm(a, b, first), __byte_perm(a, b, second),
                                __byte_perm(c, d, first), __byte_perm(c, d, second),
                                target.at(channel + 16 * i, key));
      }
    }
  }
};

// Returns a warp's rows of a 16-bit tile as an e4m3 A operand, with its depths in their own order.
template <class Tile>
CUTE_DEVICE auto load_as_fp8(Tile& tile, int first_row) {
  using Four = cutlass::AlignedArray<typename Tile::Element, 4>;
  Fragment<e4m3, 1, Tile::kColumns / 8> operand;
  const auto cursor = tile.cursor(first_row + lane_index() / kQuad, lane_index() % kQuad * 4);
  CUTE_UNROLL
  for (int i = 0; i < Tile::kColumns / 8; ++i) {
    const auto values = cutlass::NumericArrayConverter<float, typename Tile::Element, 4>{}(
        cursor.template at<Four>(i % 2 * 8, i / 2 * 16));
    reinterpret_cast<cutlass::Array<e4m3, 4>*>(operand.data())[i] =
        cutlass::NumericArrayConverter<e4m3, float, 4>{}(values);
  }
  return operand;
}

}  // namespace cute_attn::sm90
