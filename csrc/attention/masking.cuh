// Applies the band and the user's mask to a tile of scores.
#pragma once

#include "attention/tile_coord.h"
#include "tile/fragment.cuh"

namespace cute_attn {

// ptxas turns several bits of a word into predicates at once (R2P), which is half the price of
// comparing indices. It does so only if the word arrives finished, so this is a function of its
// own.
template <class Scores>
CUTE_DEVICE void hide_columns(const Scores& scores, int r, int first, uint32_t visible) {
  CUTE_UNROLL
  for (int c = first; c < min(first + 32, Scores::kColumns); ++c) {
    if (!(visible & 1u << (c - first))) scores(r, c) = -kInfinity;
  }
}

// Sets the scores outside the band to -inf. The tile starts at (first_row, first_column).
template <class Scores>
CUTE_DEVICE void mask_band(const Scores& scores, const Band& band, int first_row,
                           int first_column) {
  CUTE_UNROLL
  for (int r = 0; r < Scores::kRows; ++r) {
    const int row = first_row + scores.row(r);
    const Range seen = band.seen_by({row, row + 1});
    const int begin = scores.columns_before(seen.begin - first_column);
    const int end = scores.columns_before(seen.end - first_column);
    CUTE_UNROLL
    for (int first = 0; first < Scores::kColumns; first += 32) {
      hide_columns(scores, r, first, low_bits(end - first) & ~low_bits(begin - first));
    }
  }
}

// The functions below take (query, key) scores.

template <class Scores>
CUTE_DEVICE void mask_drafts(const Scores& scores, const DraftMask& drafts,
                             const Sequence& sequence, const TileCoord& coord) {
  const Band& band = sequence.band;
  const int first = not_hoisted(coord.first_key + scores.column(0) - (band.columns - band.rows));
  CUTE_UNROLL
  for (int r = 0; r < Scores::kRows; ++r) {
    const int query = min(coord.first_query + scores.row(r), band.rows - 1);
    const uint8_t* row = drafts.data + (sequence.first_token() + query) * drafts.stride + first;
    uint32_t visible = ~0u;
    static_assert(Scores::kColumns <= 32, "a word has a bit for each of the thread's columns");
    CUTE_NO_UNROLL
    for (int c = scores.columns_before(scores.column(0) - first); c < Scores::kColumns; ++c) {
      const int offset = scores.column_offset(c);
      if (first + offset >= band.rows) break;
      if (!row[offset]) visible ^= 1u << c;
    }
    hide_columns(scores, r, 0, visible);
  }
}

// The functions that add a mask multiply the scores by `scale` first. Each rounds only once,
// because a backward must meet the forward's scores again even where a fill has swamped them.

// Adds the values of a mask whose tile has no column past the edge, with 4-byte aligned rows.
template <class Element, class Scores>
CUTE_DEVICE void add_mask_pairs(const Scores& scores, float scale, const Element* first,
                                int64_t query_stride, int rows) {
  struct alignas(4) Pair {
    Element values[2];
  };
  CUTE_UNROLL
  for (int r = 0; r < Scores::kRows; ++r) {
    const Element* row = first + min(scores.row_offset(r), rows - 1) * query_stride;
    CUTE_UNROLL
    for (int c = 0; c < Scores::kColumns; c += Scores::kPairedColumns ? 2 : 1) {
      if constexpr (Scores::kPairedColumns) {
        const Pair pair = *reinterpret_cast<const Pair*>(row + scores.column_offset(c));
        scores(r, c) = fmaf(scores(r, c), scale, float(pair.values[0]));
        scores(r, c + 1) = fmaf(scores(r, c + 1), scale, float(pair.values[1]));
      } else {
        scores(r, c) = fmaf(scores(r, c), scale, float(row[scores.column_offset(c)]));
      }
    }
  }
}

// Adds the values of a mask of any alignment, and reads nothing past its edges.
template <class Value, class Scores>
CUTE_DEVICE void add_mask_singly(const Scores& scores, float scale, const Value* first,
                                 int64_t query_stride, int rows, int columns) {
  CUTE_UNROLL
  for (int r = 0; r < Scores::kRows; ++r) {
    const Value* row = first + scores.row_offset(r) * query_stride;
    const int limit = not_hoisted(scores.row_offset(r) < rows ? columns : 0);
    CUTE_UNROLL
    for (int c = 0; c < Scores::kColumns; ++c) {
      const int offset = scores.column_offset(c);
      scores(r, c) = fmaf(scores(r, c), scale, float(offset < limit ? row[offset] : Value{}));
    }
  }
}

template <class Element, class Scores>
CUTE_DEVICE void add_mask(const Scores& scores, float scale, const Mask& mask,
                          const TileCoord& coord, const Band& band) {
  const int query = coord.first_query + scores.row(0), key = coord.first_key + scores.column(0);
  const int rows = band.rows - query, columns = band.columns - key;
  const int64_t first = mask.offset(coord.batch, coord.head, query, key);
  const auto* elements = static_cast<const Element*>(mask.data) + first;
  const auto* floats = static_cast<const float*>(mask.data) + first;
  const bool is_fp32 = !kIsCoarse<Element> || mask.type == Mask::Type::fp32;
  const bool overhangs = scores.column_offset(Scores::kColumns - 1) >= columns;
  if (mask.key_stride == 0) {
    CUTE_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const int64_t index = scores.row_offset(r) * mask.query_stride;
      const float value = scores.row_offset(r) >= rows ? 0
                          : is_fp32                    ? floats[index]
                                                       : float(elements[index]);
      CUTE_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) scores(r, c) = fmaf(scores(r, c), scale, value);
    }
  } else if (is_fp32) {
    add_mask_singly(scores, scale, floats, mask.query_stride, rows, columns);
  } else if (mask.alignment < 4 || any_lane(overhangs)) {
    add_mask_singly(scores, scale, elements, mask.query_stride, rows, columns);
  } else {
    add_mask_pairs(scores, scale, elements, mask.query_stride, rows);
  }
}

}  // namespace cute_attn
