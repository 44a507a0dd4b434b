// Batch invariance: a query's result has the same bits, whatever else is in the call.
//
// Tiles of keys lie at fixed positions in a sequence, and so do segments of tiles. Each segment has
// a softmax of its own, and the segments' results are merged one by one from the last to the first.
// It therefore makes no difference whether one block walks them all, or each has its own block.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// Smaller segments would spread a short sequence over more SMs, but a prefill pays for each merge.
constexpr int kSegmentKeys = 1024;

CUTE_ATTN_HOST_DEVICE constexpr int first_tile_of_segment(int tile, int tile_keys) {
  return tile & -(kSegmentKeys / tile_keys);
}

}  // namespace cute_attn
