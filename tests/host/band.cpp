// Band against the definition of a window, element by element.
#include "attention/band.h"

#include <initializer_list>

#include "expect.h"

using namespace cute_attn;

template <class Sees>
void check_tiles(const Band& band, int height, int width, Sees sees) {
  for (int row_tile = 0; row_tile < ceil_div(band.rows, height); ++row_tile) {
    const Range rows = tile_range(row_tile, height);
    for (int tile = 0; tile <= ceil_div(band.columns, width); ++tile) {
      int visible = 0;
      for (int row = rows.begin; row < rows.end; ++row) {
        for (int column = tile * width; column < (tile + 1) * width; ++column) {
          visible += sees(row, column);
          EXPECT(band.seen_by({row, row + 1}).contains(column) == sees(row, column));
        }
      }
      EXPECT(band.tiles_seen_by(rows, width).contains(tile) == (visible > 0));
      EXPECT(band.tiles_covered_by(rows, width).contains(tile) == (visible == height * width));
    }
  }
}

void check(int queries, int keys, Window window) {
  auto sees = [&](int query, int key) {
    const int diagonal = query + (window.bottom_right ? keys - queries : 0);
    return query < queries && key < keys && diagonal - key <= window.left &&
           key - diagonal <= window.right;
  };
  const Band band = Band::of(queries, keys, window);
  EXPECT(band.is_uneven() == !(sees(0, keys - 1) && sees(queries - 1, 0)));
  for (int height : {1, 3, 4}) {
    for (int width : {1, 2, 5}) {
      check_tiles(band, height, width, sees);
      check_tiles(band.transposed(), height, width, [&](int k, int q) { return sees(q, k); });
    }
  }
}

int main() {
  for (int queries = 1; queries <= 13; ++queries) {
    for (int keys = 1; keys <= 13; ++keys) {
      for (int left : {0, 1, 4, 9, Window::kOpen}) {
        for (int right : {0, 2, 7, Window::kOpen}) {
          check(queries, keys, {left, right, false});
          check(queries, keys, {left, right, true});
        }
      }
    }
  }

  // The longest lengths must not overflow.
  constexpr int kLongest = kMaxLength - 1;
  const Range last{kLongest - 1, kLongest};
  EXPECT(Band::of(kLongest, kLongest, {}).tiles_seen_by(last, 64).end == kMaxLength / 64);
  EXPECT(Band::of(1, kLongest, {.bottom_right = true}).transposed().seen_by(last).size() == 1);
  EXPECT(Band::of(kLongest, 1, {.bottom_right = true}).seen_by({0, 1}).size() == 1);
}
