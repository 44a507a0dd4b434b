// The gradient of an additive mask, in an unfused fp32 backward.
#pragma once

#include "unfused/mask_sum.h"
#include "unfused/parts.cuh"

namespace cute_attn::unfused {

// Adds a chunk's dS to the gradient, in an order that makes the sums reproducible.
CUTE_DEVICE void sum_mask_gradient(const MaskSumParams& params) {
  constexpr int kWidth = MaskSumParams::kWidth;
  const Chunk& chunk = params.chunk;
  const MaskShape& shape = params.shape;
  int index = blockIdx.x * kPassThreads + threadIdx.x;
  const int lane = params.lanes.divmod(index);
  const int key = chunk.keys.begin + params.across.divmod(index) * kWidth;
  const int query = chunk.queries.begin + params.down.divmod(index);
  const int mask_head = (chunk.heads.begin + params.mask_heads.divmod(index)) % shape.heads;
  const int entry = params.first_entry(chunk) + index;

  // The heads that add to this sum are `shape.heads` apart.
  const Range of_entry = tile_range(entry, params.heads_of_entry);
  const int first_head =
      round_up(max(max(of_entry.begin, chunk.heads.begin) - mask_head, 0), shape.heads) + mask_head;
  const Range heads{first_head, min(of_entry.end, chunk.heads.end)};
  const int terms = ceil_div(heads.size(), shape.heads) * params.summed_down * params.summed_across;

  double sums[kWidth] = {};
  for (int term = lane; term < terms; term += params.lanes) {
    int rest = term;
    const int j = key + params.summed_across.divmod(rest) * kWidth;
    const int i = query + params.summed_down.divmod(rest);
    const int head = first_head + rest * shape.heads;
    const TileWalk walk =
        params.walk<false>(head_in_batch(params.problem, head), tile_of(i, Tiling::queries),
                           Tiling::queries, params.tile_keys);
    if (walk.at(tile_of(j, params.tile_keys)).tile < 0) continue;
    const Tensor values = read_scores<fp16, kFp32Parts>(params, 1, {head, i, j});
    CUTE_UNROLL
    for (int c = 0; c < kWidth; ++c) sums[c] += values.data()[c];
  }
  for (int step = 1; step < params.lanes; step *= 2) {
    CUTE_UNROLL
    for (int c = 0; c < kWidth; ++c) sums[c] += __shfl_xor_sync(kWholeWarp, sums[c], step);
  }
  if (lane > 0 || terms == 0) return;

  const float unit = has_given_up(params) ? 1 : unit_of(Role::grad_scores, params);
  const int64_t plane = int64_t{entry} * shape.heads + mask_head;
  float* row = params.gradient + (plane * shape.queries + query % shape.queries) * shape.keys;
  CUTE_UNROLL
  for (int c = 0; c < kWidth; ++c) {
    if (key + c < params.problem.keys) row[(key + c) % shape.keys] += sums[c] * unit;
  }
}

}  // namespace cute_attn::unfused
