// Applies MaskBits to a tile of scores.
//
// A thread's scores are spread over many words of the patterns, and each word may lie in a block of
// its own. So a lane looks up only one block for every 32 of its scores, and loads two whole words.
// The lanes that share those words then transpose them, which leaves each with its own 32 bits.
#pragma once

#include "attention/tile_coord.h"
#include "tile/fragment.cuh"

namespace cute_attn {

// `Scores` is a (query, key) Matrix. A whole warp calls each function.
template <class Scores>
class PatternBits {
  // The accumulator's rows are keys if the Matrix is a transposed view of it.
  static constexpr bool kRowsAreKeys = !Scores::kPairedColumns;
  // A word serves 16 rows and 64 columns of the accumulator.
  static constexpr int kDown = (kRowsAreKeys ? Scores::kColumns : Scores::kRows) / 2;
  static constexpr int kAcross = ceil_div(kRowsAreKeys ? Scores::kRows : Scores::kColumns, 16);

 public:
  // It reads no score, so their product may still be running.
  CUTE_DEVICE void fetch(const Scores& scores, const MaskBits& mask, const TileCoord& coord) {
    const int plane = mask.plane(not_hoisted(coord.batch), coord.head);
    const unsigned lane = not_hoisted(lane_index());
    for_each_word([&](int down, int across) {
      if constexpr (kRowsAreKeys) {
        // The eight lanes that hold a pair of queries each take another pair.
        const int query = coord.first_query + scores.row(16 * across + lane / kQuad * 2);
        const uint16_t* pair = mask.word(plane, query, coord.first_key + scores.column(2 * down));
        words_[down][across] = *reinterpret_cast<const uint32_t*>(pair);
      } else {
        // The four lanes that hold two queries each take another 16 keys.
        const int key = coord.first_key + scores.column(16 * across + lane % kQuad * 4);
        const uint16_t* word = mask.word(plane, coord.first_query + scores.row(2 * down), key);
        words_[down][across] = word[0] | word[scores.row_offset(1)] << 16;
      }
    });
  }

  // Sets the hidden scores to -inf.
  CUTE_DEVICE void hide(const Scores& scores) const {
    uint32_t all = ~0u;
    for_each_word([&](int down, int across) { all &= words_[down][across]; });
    if (!any_lane(all != ~0u)) return;
    const unsigned lane = not_hoisted(lane_index());
    for_each_word([&](int down, int across) {
      // ptxas turns a finished word into predicates several bits at a time, if they come in order.
      const uint32_t word = not_hoisted(transposed(words_[down][across], lane));
      CUTE_UNROLL
      for (int bit = 0; bit < 32; ++bit) {
        const int half = bit / 16, byte = bit / 8 % 2, in_byte = bit % 8;
        const int r = (kRowsAreKeys ? 16 * across + 2 * in_byte : 2 * down) + half;
        const int c =
            kRowsAreKeys ? 2 * down + byte : 16 * across + in_byte / 2 * 4 + byte * 2 + in_byte % 2;
        if (r < Scores::kRows && c < Scores::kColumns && !(word & 1u << bit))
          scores(r, c) = -kInfinity;
      }
    });
  }

 private:
  template <class Visit>
  CUTE_DEVICE static void for_each_word(Visit visit) {
    CUTE_UNROLL
    for (int i = 0; i < kDown * kAcross; ++i) visit(i / kAcross, i % kAcross);
  }

  // Each byte has a field for each lane that shares the word: two bits for the four of a quad, or
  // one bit for the eight of a column. Lane i's field j and lane j's field i change places.
  CUTE_DEVICE static uint32_t transposed(uint32_t word, unsigned lane) {
    CUTE_UNROLL
    for (int bits = kRowsAreKeys ? 1 : 2; bits < 8; bits *= 2) {
      const int distance = kRowsAreKeys ? bits * kQuad : bits / 2;
      const uint32_t low_fields = ~0u / ((1 << bits) + 1);
      const uint32_t kept = lane & distance ? ~low_fields : low_fields;
      const uint32_t other = __shfl_xor_sync(kWholeWarp, word, distance);
      word =
          (word & kept) | (__funnelshift_l(other, other, lane & distance ? -bits : bits) & ~kept);
    }
    return word;
  }

  uint32_t words_[kDown][kAcross];
};

}  // namespace cute_attn
