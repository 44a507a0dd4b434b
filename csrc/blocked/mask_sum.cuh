// The gradient of an additive mask in fp32.
#pragma once

#include "blocked/parts.cuh"

namespace cute_attn::blocked {

// Adds a chunk's dS to the gradient of an additive mask. A thread takes eight keys of one query, or
// all the keys or queries if the mask has one; it goes through the heads in order, so sums are
// reproducible.
CUTE_DEVICE void sum_mask_gradient(const MaskSumParams& params) {
  constexpr int kWidth = 8;
  const Problem& problem = params.problem;
  const Chunk& chunk = params.chunk;
  const MaskShape& shape = params.shape;
  const int index = blockIdx.x * kPassThreads + threadIdx.x, across = params.threads_across();
  if (index >= params.threads()) return;
  const int query = chunk.queries.begin + index / across,
            key = chunk.keys.begin + index % across * kWidth;
  const Range queries = shape.queries > 1 ? Range{query, query + 1} : chunk.queries;
  const Range keys = shape.keys > 1 ? Range{key, key + kWidth} : chunk.keys;
  const float unit = needs_fp64(params) ? 1 : unit_of(Role::grad_scores, params);

  for (int head = chunk.heads.begin; head < chunk.heads.end; ++head) {
    double sums[kWidth] = {};
    for (int i = queries.begin; i < queries.end; ++i) {
      const TileWalk walk =
          params.walk<false>(head_in_batch(problem, head), tile_of(i, Config::queries),
                             Config::queries, params.tile_keys);
      for (int j = keys.begin; j < keys.end; j += kWidth) {
        if (walk.at(tile_of(j, params.tile_keys)).tile < 0) continue;
        const Tensor values = read_scores<fp16, kFp32Parts>(params, 1, {head, i, j});
        CUTE_UNROLL
        for (int c = 0; c < kWidth; ++c) sums[c] += values.data()[c];
      }
    }
    const int64_t plane =
        int64_t{problem.heads.quotient(head) / (problem.batch / shape.batch)} * shape.heads +
        problem.heads.remainder(head) % shape.heads;
    float* row =
        params.gradient + (plane * shape.queries + queries.begin % shape.queries) * shape.keys;
    CUTE_UNROLL
    for (int c = 0; c < kWidth; ++c) {
      if (key + c < problem.keys) row[(key + c) % shape.keys] += sums[c] * unit;
    }
  }
}

}  // namespace cute_attn::blocked
