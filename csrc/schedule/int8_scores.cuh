// From the int8 products of one work tile to its scores; attention/quantized.h has the formats.
#pragma once

#include "attention/quantized_softmax.cuh"
#include "schedule/quantized_queries.cuh"

namespace cute_attn {

// One small MMA multiplies the queries by the centres of a group of kGroup tiles of keys. A warp
// keeps what its steps need of those tiles.
template <int kGroup, int kRowPairs>
struct GroupScales {
  float2 terms[kGroup][kRowPairs][32 / kQuad];
  float keys[kGroup];
};

// Returns the first tile of a tile's group.
template <int kGroup>
CUTE_DEVICE int first_of_group(int tile) {
  return tile & -kGroup;
}

// A thread has kRows queries.
template <int kRows, int kGroup>
class Int8Scores {
  static constexpr int kColumns = kGroup / kQuad;

 public:
  using Table = GroupScales<kGroup, kRows / 2>;
  using Fetched = array<KeyScale, kColumns>;

  template <class Tile>
  CUTE_DEVICE Int8Scores(const QuantizedParams& params, const Tile& tile,
                         const array<float, kRows>& query_scales, Table& table)
      : quantized_(params.quantized), table_(table), first_tile_(params.first_key_tile(tile)) {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r)
      gains_[r] = max_or_nan(query_scales[r] * params.problem.scale * kLog2e, kLeastScale);
  }

  // Returns the number in Quantized of the first tile in this one's group.
  CUTE_DEVICE int group_of(int tile) const { return first_tile_ + first_of_group<kGroup>(tile); }

  // A whole warp enters a tile's group in two halves, so that other work can hide the wait for
  // memory. `products` is the (query, centre) Matrix.
  template <class Products>
  CUTE_DEVICE Fetched fetch(int tile, const Products& products) const {
    const KeyScale* first = quantized_.key_scales + group_of(tile);
    Fetched fetched;
    CUTE_UNROLL
    for (int c = 0; c < kColumns; ++c) fetched[c] = first[products.column(c)];
    return fetched;
  }

  // The products of the steps will be too large by `bias`.
  template <class Products>
  CUTE_DEVICE void enter(const Fetched& fetched, const Products& products, float bias = 0) {
    __syncwarp();
    CUTE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      auto term = [&](int r) {
        return fmaf(-bias, gains_[r] * fetched[c].keys,
                    int(products(r, c)) * gains_[r] * fetched[c].centre);
      };
      CUTE_UNROLL
      for (int r = 0; r < kRows; r += 2)
        table_.terms[products.column(c)][r / 2][lane_index() / kQuad] = {term(r), term(r + 1)};
      if (lane_index() < kQuad) table_.keys[products.column(c)] = fetched[c].keys;
    }
    __syncwarp();
  }

  CUTE_DEVICE RowScales<kRows> scales(int tile) const {
    const int place = tile & (kGroup - 1);
    RowScales<kRows> found;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float2 terms = table_.terms[place][r / 2][lane_index() / kQuad];
      found.gains[r] = gains_[r] * table_.keys[place], found.terms[r] = r % 2 ? terms.y : terms.x;
    }
    return found;
  }

 private:
  const Quantized& quantized_;
  Table& table_;
  const int first_tile_;
  float gains_[kRows];
};

}  // namespace cute_attn
