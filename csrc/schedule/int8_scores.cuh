// From the int8 products of one work tile to its scores; attention/quantized.h has the formats.
#pragma once

#include "attention/softmax.cuh"
#include "schedule/quantized_params.h"

namespace cute_attn {

// One small MMA multiplies the queries by the centres of kGroup tiles of keys. Each warp keeps its
// own rows of the result.
template <int kGroup, int kQueries>
struct CentreProducts {
  float of_tiles[kGroup][kQueries];
};

template <class Tile>
CUTE_DEVICE QueryScale query_scale(const QuantizedParams& params, const Tile& tile, int row) {
  if (row >= tile.live_rows()) return {};
  return params.quantized.query_scales[tile.first_index(params.problem) + row];
}

// `Rows` is any Matrix that has the thread's queries as its rows.
template <class Rows, int kGroup, int kQueries>
class Int8Scores {
  static constexpr int kRows = Rows::kRows;

 public:
  template <class Tile>
  CUTE_DEVICE Int8Scores(const QuantizedParams& params, const Tile& tile, const Rows& rows,
                         CentreProducts<kGroup, kQueries>& centres)
      : quantized_(params.quantized),
        first_row_(rows.first_row),
        centres_(centres),
        first_tile_(params.first_key_tile(tile)) {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r)
      scales_[r] = max_or_nan(query_scale(params, tile, rows.row(r)).scale * params.problem.scale,
                              kLeastScale);
  }

  CUTE_DEVICE bool needs_centres(int tile) const { return tile_of(tile, kGroup) != group_; }

  // Returns the row of Quantized::centres at which a tile's group starts.
  CUTE_DEVICE int first_centre(int tile) const { return first_tile_ + (tile & -kGroup); }

  // A whole warp calls this with the (query, centre) products of a tile's group.
  template <class Products>
  CUTE_DEVICE void keep_centres(int tile, const Products& products) {
    group_ = tile_of(tile, kGroup);
    __syncwarp();
    products.for_each([&](int r, int c) {
      centres_.of_tiles[products.column(c)][products.row(r)] = int(products(r, c)) * scales_[r];
    });
    __syncwarp();
  }

  // These are two halves, so that the product can run while the first waits for memory.
  CUTE_DEVICE KeyScale fetch(int tile) const { return quantized_.key_scales[first_tile_ + tile]; }
  CUTE_DEVICE RowScales<kRows> scales(int tile, KeyScale fetched) const {
    RowScales<kRows> found;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      found.factors[r] = scales_[r] * fetched.keys;
      found.terms[r] =
          centres_.of_tiles[tile & (kGroup - 1)][first_row_ + Rows::row_offset(r)] * fetched.centre;
    }
    return found;
  }

 private:
  const Quantized& quantized_;
  const int first_row_;
  CentreProducts<kGroup, kQueries>& centres_;
  const int first_tile_;
  int group_ = -1;
  float scales_[kRows];  // They include the problem's scale.
};

// Returns the LSEs of a normalised softmax, with what K's mean would have added to them.
template <class Tile, class Rows, class Softmax>
CUTE_DEVICE auto lses_with_mean(const QuantizedParams& params, const Tile& tile, const Rows& rows,
                                const Softmax& softmax) {
  RowLses<Rows::kRows> lses;
  CUTE_UNROLL
  for (int r = 0; r < Rows::kRows; ++r) {
    SplitLse& lse = lses.rows[r] = softmax.lse(r);
    const float dot_mean = query_scale(params, tile, not_hoisted(rows.row(r))).dot_mean;
    if (lse.rest != -kInfinity) lse.shift = fmaf(dot_mean, params.problem.scale, lse.shift);
  }
  return lses;
}

}  // namespace cute_attn
