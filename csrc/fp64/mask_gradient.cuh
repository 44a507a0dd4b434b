// The gradient of an additive mask, after backward.cuh. It works as sm80/mask_gradient.cuh does,
// but a block is one warp.
#pragma once

#include "fp64/gradient.cuh"
#include "fp64/mask_gradient.h"
#include "schedule/mask_gradient.cuh"

namespace cute_attn::fp64 {

template <class, MaskGradientConfig kConfig, bool kGeneral>
CUTE_DEVICE void mask_gradient(const MaskGradientParams& params, char*) {
  const MaskGradient& gradient = params.gradient;
  const MaskGradient::Block block = gradient.block(blockIdx.x, params.problem.longest_band());
  Fragment<double, 1, kTileColumns / 8> tSrSum;
  const Matrix sum = as_matrix<16, 16>(tSrSum, 0, 0);
  sum.for_each([&](int r, int c) { sum(r, c) = 0; });
  for (int term = block.terms.begin; term < block.terms.end; ++term) {
    ScoreTile tSrP, tSrdS;
    GradientStep<false>{params, gradient.coord(block, term)}.differentiate(
        tSrP, tSrdS, /*with_grads=*/true, /*through_transforms=*/false);
    sum.add(as_matrix<16, 16>(tSrdS, 0, 0));
  }
  store_mask_gradient<float>(gradient, block, sum);
}

}  // namespace cute_attn::fp64
