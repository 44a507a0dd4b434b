// delta = dO . O in the very arithmetic in which a bf16x3 backward computes dP = V dO^T. Where a
// query's output is one key's value, the two then cancel exactly, and elsewhere their truncations
// do.
#pragma once

#include "schedule/pre_post.cuh"
#include "tile/bf16x3.cuh"

namespace cute_attn::passes {

// Returns the delta of the warp tile's query `row`. All lanes take part.
CUTE_DEVICE float bf16x3_delta(const WorkspaceParams& params, const QueryWarpTile& warp_tile,
                               int row) {
  using Rows = WarpTileRows<float, 2, 8>;
  const Rows out(params.out, warp_tile, lane_index() / kQuad);
  const Rows grad_out(params.grad_out, warp_tile, lane_index() / kQuad);
  // This is the 16 x 16 product O dO^T, of which only the diagonal matters.
  Fragment<float, 1, 2> large, small, terms;
  CUTE_UNROLL
  for (int i = 0; i < 8; ++i) large.data()[i] = small.data()[i] = terms.data()[i] = 0;
#pragma unroll 2
  for (int first = 0; first < params.problem.dim_v; first += 16) {
    auto load = [&](const Rows& rows) {
      Fragment<float, 1, 2> block;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto* pair = reinterpret_cast<const float2*>(
            rows.vector(i % 2, first + lane_index() % kQuad * 2, i / 2 * 8));
        reinterpret_cast<float2*>(block.data())[i] =
            first + i / 2 * 8 < params.problem.dim_v ? __ldg(pair) : float2{};
      }
      return split_in_three(block);
    };
    const Bf16x3 left = load(out), right = load(grad_out);
    multiply_parts(large, small, [&](auto& sum, int i, int j) {
      const uint32_t *a = registers(left.parts[i]), *b = registers(right.parts[j]);
      CUTE_UNROLL
      for (int atom = 0; atom < 2; ++atom) {
        float* d = sum.data() + 4 * atom;
        SM80_16x8x16_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[atom],
                                            b[2 + atom], d[0], d[1], d[2], d[3]);
      }
    });
    if ((first + 16) % kBf16TermDepth != 0) continue;
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) terms.data()[i] += large.data()[i], large.data()[i] = 0;
  }

  float delta = 0;
  CUTE_UNROLL
  for (int i : {0, 1, 6, 7}) {
    const float value = __shfl_sync(kWholeWarp, terms.data()[i] + large.data()[i] + small.data()[i],
                                    row % 8 * kQuad + row % 8 / 2);
    if (i == row / 8 * 6 + row % 2) delta = value;
  }
  return delta;
}

}  // namespace cute_attn::passes
