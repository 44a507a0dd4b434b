// How a chunk's dS is summed into the gradient of an additive mask.
#pragma once

#include "schedule/mask_gradient.h"
#include "unfused/params.h"

namespace cute_attn::unfused {

// A sum covers eight keys of one query of the gradient. A few lanes of a warp divide its terms.
struct MaskSum {
  static constexpr int kWidth = 8;

  MaskShape shape;
  FastDivmod heads_of_entry;  // So many heads use one of the mask's batch entries.
  // These count the sums that the chunk reaches in each of those entries.
  FastDivmod across, down, mask_heads;
  FastDivmod summed_across, summed_down;  // These count the terms that one head adds to a sum.
  FastDivmod lanes;
  int sums;

  constexpr MaskSum(const Problem& problem, const Chunk& chunk, MaskShape shape, int blocks)
      : shape(shape),
        heads_of_entry(problem.batch / shape.batch * problem.heads),
        across(shape.keys > 1 ? ceil_div(chunk.keys.size(), kWidth) : 1),
        down(shape.queries > 1 ? chunk.queries.size() : 1),
        mask_heads(min(shape.heads, chunk.heads.size())),
        summed_across(ceil_div(chunk.keys.size(), kWidth) / across),
        summed_down(chunk.queries.size() / down) {
    const int entries = ceil_div(chunk.heads.end, heads_of_entry) - first_entry(chunk);
    sums = entries * mask_heads * down * across;
    constexpr int kThreadsOfAnSm = 2048;
    while (lanes < 32 && sums < blocks * kThreadsOfAnSm / lanes) lanes = 2 * lanes;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int first_entry(const Chunk& chunk) const {
    return heads_of_entry.quotient(chunk.heads.begin);
  }
  constexpr int threads() const { return sums * lanes; }
};

struct MaskSumParams : Params, MaskSum {
  float* gradient;
};

}  // namespace cute_attn::unfused
