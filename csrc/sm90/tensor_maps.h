// Describes the tensors of a call to TMA.
#pragma once

#include "launch/bindings.h"

namespace cute_attn::sm90 {

// The sizes of a tensor, and the width of the SwizzledTiles that hold it.
struct Extent {
  int batch, heads, rows, dim;
  int tile_dim;
  int element_bytes;
  Lengths lengths = {};
  int promotion_bytes = 128;

  // The map is over (dim, row, head, batch, a constant), and its box is `box_rows` of one panel.
  TensorMap map(const Bindings& bind, const Operand& operand, int box_rows) const;
};

// A gradient has the extent of its tensor.
struct Extents {
  Extent q, k, v, out;

  Extents(const Problem& problem, int tile_dim, int tile_dim_v);
};

// Returns an empty map if TMA cannot load tiles of the problem's mask.
TensorMap mask_map(const Bindings& bind, int tile_queries, int tile_keys);

}  // namespace cute_attn::sm90
