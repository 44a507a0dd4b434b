// Batch invariance: a query's result has the same bits, whatever else is in the call.
//
// Tiles of keys lie at fixed positions in a sequence, and so do chunks of tiles. Each chunk has a
// softmax of its own, and the chunks' results are merged one by one from the last to the first. It
// therefore makes no difference whether one block walks them all, or each has its own block.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// Smaller chunks would spread a short sequence over more SMs, but a prefill pays for each merge.
constexpr int kChunkKeys = 1024;

CUTE_ATTN_HOST_DEVICE constexpr int chunk_of(int tile, int tile_keys) {
  return tile_of(tile, kChunkKeys / tile_keys);
}

}  // namespace cute_attn
