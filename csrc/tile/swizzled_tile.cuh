// Row-major tiles in shared memory, swizzled against bank conflicts.
#pragma once

#include <cute/swizzle.hpp>

#include "tile/dtype.h"
#include "tile/numeric.cuh"

namespace cute_attn {

// A tile as an MMA operand, (M or N, K). K runs along the tile's rows, or down them if kTransposed.
template <class Tile_, bool kTransposed_>
struct TileView {
  using Tile = Tile_;
  static constexpr bool kTransposed = kTransposed_;
  static constexpr int kSize = kTransposed ? Tile::kColumns : Tile::kRows;
  static constexpr int kDepth = kTransposed ? Tile::kRows : Tile::kColumns;

  Tile& tile;
};

// The tile is stored as panels of its whole height, side by side. Each panel has the 128, 64 or
// 32-byte swizzle that TMA and wgmma know, which also suits cp.async, ldmatrix and stmatrix.
template <class Element_, int kRows_, int kColumns_,
          int kPanelBytes_ = panel_bytes(kColumns_ * sizeof(Element_))>
struct SwizzledTile {
  using Element = Element_;
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kPanelBytes = kPanelBytes_;
  static constexpr int kPanel = kPanelBytes / sizeof(Element);  // This counts columns.
  static constexpr int kPanelSize = kRows * kPanel;
  static_assert(kRows % 8 == 0 && kColumns % kPanel == 0, "a tile holds whole swizzle atoms");

  using Swizzled = Swizzle<log_2(kPanelBytes / 16u), log_2(unsigned{kVector<Element>}), 3>;

  alignas(128) Element data[kRows * kColumns];

  // A thread's position in the tile, from which it reaches others by constant steps.
  struct Cursor {
    char* base;
    unsigned offset;

    // `down` must be a multiple of 8. Within a panel, `across` must have no bit in common with the
    // cursor's column: adding it is then an exclusive or, which commutes with the swizzle.
    template <class Access = uint128_t>
    CUTE_DEVICE Access& at(int down, int across) const {
      const int step = down * kPanel + across / kPanel * kPanelSize;
      const unsigned within = offset ^ across % kPanel * unsigned{sizeof(Element)};
      return *reinterpret_cast<Access*>(base + within + step * int{sizeof(Element)});
    }
  };

  // Returns the index in `data` of an element.
  CUTE_HOST_DEVICE static constexpr unsigned index_of(unsigned row, unsigned column) {
    return column / kPanel * kPanelSize + Swizzled::apply(row * kPanel + column % kPanel);
  }

  CUTE_DEVICE Cursor cursor(unsigned row, unsigned column) {
    return {reinterpret_cast<char*>(data), index_of(row, column) * unsigned{sizeof(Element)}};
  }

  CUTE_DEVICE TileView<SwizzledTile, false> view() { return {*this}; }
  CUTE_DEVICE TileView<SwizzledTile, true> transposed() { return {*this}; }
};

}  // namespace cute_attn
