// Applies a SparseMask to a tile of scores.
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
  CUTE_DEVICE PatternBits(const Scores& scores, const SparseMask& mask, const TileCoord& coord)
      : is_open_(coord.kind == TileKind::open) {
    if (is_open_) return;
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
    if (is_open_) return;
    uint32_t all = ~0u, own[kDown][kAcross];
    for_each_word([&](int down, int across) { all &= words_[down][across]; });
    if (!any_lane(all != ~0u)) return;
    const unsigned lane = not_hoisted(lane_index());
    for_each_word(
        [&](int down, int across) { own[down][across] = transposed(words_[down][across], lane); });
    scores.for_each([&](int r, int c) {
      const uint32_t word = kRowsAreKeys ? own[c / 2][r / 16] : own[r / 2][c / 16];
      const int in_half =
          kRowsAreKeys ? c % 2 * 8 + r / 2 % 8 : c / 2 % 2 * 8 + c / 4 % 4 * 2 + c % 2;
      if (!(word & 1u << (r % 2 * 16 + in_half))) scores(r, c) = -kInfinity;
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

  bool is_open_;
  uint32_t words_[kDown][kAcross];
};

struct NoPatternBits {
  template <class Scores>
  CUTE_DEVICE void hide(const Scores&) const {}
};

// A plain variant that takes a SparseMask calls this before it waits for its scores.
template <bool kSparse, class Scores>
CUTE_DEVICE auto fetch_pattern_bits(const Scores& scores, const Mask& mask,
                                    const TileCoord& coord) {
  if constexpr (kSparse) {
    return PatternBits<Scores>(scores, mask.sparse, coord);
  } else {
    return NoPatternBits{};
  }
}

}  // namespace cute_attn
