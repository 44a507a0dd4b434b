// The gradient of an additive mask, after fp64_backward. As in mask_gradient.cuh, but a block is
// one warp.
#pragma once

#include "schedule/mask_gradient.cuh"
#include "sm80/fp64_gradient.cuh"

namespace cute_attn::sm80 {

template <class, Fp64MaskGradientConfig kConfig, bool kGeneral>
CUTE_DEVICE void fp64_mask_gradient(const MaskGradientParams& params, char*) {
  const MaskGradient& gradient = params.gradient;
  const MaskGradient::Block block = gradient.block(blockIdx.x, params.problem.longest_band());
  Fragment<double, 1, kFp64Columns / 8> tSrSum;
  const Matrix sum = as_matrix<16, 16>(tSrSum, 0, 0);
  sum.for_each([&](int r, int c) { sum(r, c) = 0; });
  for (int term = block.terms.begin; term < block.terms.end; ++term) {
    Fp64Scores tSrP, tSrdS;
    Fp64Step<false>{params, gradient.coord(block, term)}.differentiate(
        tSrP, tSrdS, /*with_grads=*/true, /*through_transforms=*/false);
    sum.add(as_matrix<16, 16>(tSrdS, 0, 0));
  }
  store_mask_gradient<float>(gradient, block, sum);
}

}  // namespace cute_attn::sm80
