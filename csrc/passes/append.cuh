// Writes new keys and values behind what a cache holds. A warp takes a row of either.
#pragma once

#include "passes/append.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

// Rows past the capacity, or on a page that does not exist, are dropped.
template <class Bits>
CUTE_DEVICE void append(const AppendParams& params) {
  int index = blockIdx.x * kAppendRows + warp_index();
  const AppendParams::Pair& pair = params.pairs[index % 2];
  index /= 2;
  const int token = params.tokens.divmod(index), head = params.heads.divmod(index), batch = index;
  if (batch >= params.batch) return;
  const int position = params.lengths.cached(batch, params.capacity) + token;
  if (position >= params.capacity) return;
  Bits* target = params.lengths.row<Bits>(pair.cache, batch, head, position);
  const Bits* source = pair.fresh.row<Bits>(batch, head, token);
  if (!target) return;
  for (int column = lane_index(); column < pair.dim; column += 32) {
    target[column * pair.cache_column_stride] = source[column * pair.fresh_column_stride];
  }
}

}  // namespace cute_attn::passes
