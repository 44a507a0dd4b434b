// What the 8-bit forwards of both families take.
#pragma once

#include "attention/quantized.h"
#include "schedule/query_tile.h"

namespace cute_attn {

// Its K is the 8-bit one.
struct QuantizedParams : QueryTileParams {
  Quantized quantized;

  // Returns the number in `quantized` of a QueryTile's first tile of keys.
  template <class Tile>
  CUTE_ATTN_HOST_DEVICE int first_key_tile(const Tile& tile) const {
    return quantized.key_tiles.first(problem.key_lengths, tile.sequence.batch, tile.kv_head);
  }
};

}  // namespace cute_attn
