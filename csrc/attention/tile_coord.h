// Where a tile of scores lies in the whole problem.
#pragma once

#include "attention/problem.h"

namespace cute_attn {

// The coordinates of the tile's Matrix count from (first_query, first_key) of the sequence.
struct TileCoord {
  int batch, head;
  int first_query, first_key;
  TileKind kind;
};

}  // namespace cute_attn
