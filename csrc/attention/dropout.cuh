// Which weights dropout keeps. That depends on the seed and the weight's position alone, so every
// kernel and tile size finds the same ones.
//
// One Philox block gives a lane 16 bits for each of its eight weights in a 16 x 16 (query, key)
// block. A transposed fragment draws the same, and transposes the bits.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "attention/tile_coord.h"
#include "tile/fragment.cuh"
#include "tile/philox.h"

namespace cute_attn {

// Calls visit(r, c, kept) for each element of a (query, key) matrix.
template <class Weights, class Visitor>
CUTE_DEVICE void draw_dropout(const Weights& weights, const Dropout& dropout,
                              const TileCoord& coord, Visitor visit) {
  constexpr int kRounds = 7;  // The fewest with which Philox passes BigCrush.
  constexpr bool kNatural = Weights::kPairedColumns;
  constexpr int kDown = kNatural ? 2 : 4, kAcross = 8 / kDown;
  const uint64_t seed = *dropout.seed;
  const uint32_t first_row = tile_of(coord.first_query + weights.row(0), 16);
  const uint32_t first_column =
      tile_of(coord.first_key + weights.column(0), 16) * 32 + lane_index();
  const uint32_t threshold = dropout.threshold << 16;
  CUTE_UNROLL
  for (int r = 0; r < Weights::kRows; r += kDown) {
    CUTE_UNROLL
    for (int c = 0; c < Weights::kColumns; c += kAcross) {
      const PhiloxBlock block =
          philox<kRounds>({first_column + weights.column_offset(c) * 2, uint32_t(coord.head),
                           first_row + weights.row_offset(r) / 16, uint32_t(coord.batch)},
                          seed);
      CUTE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int down = quarter % 2, across = quarter / 2;
        uint32_t word = block.words[quarter];
        if constexpr (kNatural) {
          visit(r + down, c + 2 * across, word << 16 >= threshold);
          visit(r + down, c + 2 * across + 1, word >= threshold);
        } else {
          SM75_U32x1_MOVM_T::copy(word, word);
          visit(r + 2 * down, c + across, word << 16 >= threshold);
          visit(r + 2 * down + 1, c + across, word >= threshold);
        }
      }
    }
  }
}

// Keeps a draw as one bit for each weight. It reads no weight, so their product may be running.
template <class Weights>
class DroppedWeights {
 public:
  CUTE_DEVICE DroppedWeights(const Weights& weights, const Dropout& dropout,
                             const TileCoord& coord) {
    if (!dropout.seed) return;
    draw_dropout(weights, dropout, coord, [&](int r, int c, bool kept) {
      if (!kept) words_[index(r, c) / 32] |= 1u << index(r, c) % 32;
    });
  }

  CUTE_DEVICE bool operator()(int r, int c) const {
    return words_[index(r, c) / 32] & 1u << index(r, c) % 32;
  }

 private:
  CUTE_DEVICE static int index(int r, int c) { return c * Weights::kRows + r; }

  uint32_t words_[ceil_div(Weights::kRows * Weights::kColumns, 32)] = {};
};

// Zeroes the dropped weights. The gain of the others is applied to the output.
template <class Weights>
CUTE_DEVICE void drop_weights(const Weights& weights, const Dropout& dropout,
                              const TileCoord& coord) {
  if (!dropout.seed) return;
  draw_dropout(weights, dropout, coord, [&](int r, int c, bool kept) {
    if (!kept) weights(r, c) = 0;
  });
}

}  // namespace cute_attn
