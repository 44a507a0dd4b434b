// Which keys a query sees. Lengths, causal masks and windows are all one diagonal band.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// Lengths stay below this, so that sums of a position and a distance fit an int.
constexpr int kMaxLength = 1 << 29;

// How far a query sees to each side of its diagonal, inclusive. Causal is `right = 0`.
struct Window {
  static constexpr int kOpen = kMaxLength;

  int left = kOpen;
  int right = kOpen;
  bool bottom_right = false;  // Otherwise the diagonal starts at the top left corner.

  // The key on the first query's diagonal.
  CUTE_ATTN_HOST_DEVICE constexpr int diagonal(int queries, int keys) const {
    return bottom_right ? keys - queries : 0;
  }

  bool operator==(const Window&) const = default;
};

// Row i of a rows x columns matrix sees the columns from i + lower to i + upper. Rows are queries;
// a kernel whose blocks own keys works with the transposed band.
struct Band {
  int rows, columns;
  int lower, upper;

  CUTE_ATTN_HOST_DEVICE static constexpr Band of(int queries, int keys, Window window) {
    const int offset = window.diagonal(queries, keys);
    return {queries, keys, offset - window.left, offset + window.right};
  }

  CUTE_ATTN_HOST_DEVICE constexpr Band transposed() const {
    return {columns, rows, -upper, -lower};
  }

  CUTE_ATTN_HOST_DEVICE constexpr Range clipped(Range row_range) const {
    return {row_range.begin, min(row_range.end, rows)};
  }

  // Returns the columns that any of these rows sees.
  CUTE_ATTN_HOST_DEVICE constexpr Range seen_by(Range row_range) const {
    const Range live = clipped(row_range);
    return {max(live.begin + lower, 0), live.empty() ? 0 : min(live.end + upper, columns)};
  }

  // Returns the tiles of columns of which these rows see at least one element.
  CUTE_ATTN_HOST_DEVICE constexpr Range tiles_seen_by(Range row_range, int width) const {
    const Range seen = seen_by(row_range);
    if (seen.empty()) return {0, 0};
    return {tile_of(seen.begin, width), ceil_div(seen.end, width)};
  }

  // Returns the tiles of columns that these rows see whole, and that therefore need no masking.
  CUTE_ATTN_HOST_DEVICE constexpr Range tiles_covered_by(Range row_range, int width) const {
    const int begin = max(row_range.end - 1 + lower, 0);
    const int end = min(row_range.begin + upper + 1, columns);
    if (row_range.end > rows || end <= begin) return {0, 0};
    return {ceil_div(begin, width), tile_of(end, width)};
  }

  // Whether rows differ in how many columns they see.
  CUTE_ATTN_HOST_DEVICE constexpr bool is_uneven() const {
    return rows - 1 + lower > 0 || upper < columns - 1;
  }
};

}  // namespace cute_attn
