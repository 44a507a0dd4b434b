// The gradient of an additive mask, after fp32_backward.cuh. A block owns a tile of it, and
// computes dS again for all that the tile was broadcast to.
#pragma once

#include "attention/gradient.cuh"
#include "schedule/mask_gradient.cuh"
#include "sm80/fp32_gemm.cuh"
#include "sm80/fp32_mask_gradient.h"

namespace cute_attn::sm80 {

template <class, Fp32MaskGradientConfig kConfig, bool kGeneral>
CUTE_DEVICE void fp32_mask_gradient(const MaskGradientParams& params, char* shared_memory) {
  constexpr int kSide = kConfig.queries, kThreads = kConfig.spec().threads;
  using Tile = Fp32Tile<kSide, kConfig.dim>;
  using Mma = Fp32Mma<kConfig.warps, 2>;
  struct Shared {
    Tile q, grad_out, k, v;
    QueryStats<kSide> stats;
  }& shared = *reinterpret_cast<Shared*>(shared_memory);
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  const Problem& problem = params.problem;
  const MaskGradient& gradient = params.gradient;
  const MaskGradient::Block block = gradient.block(blockIdx.x, problem.longest_band());

  // A sum over thousands of terms would show fp32's rounding.
  Fragment<double, 1, 2> tSrSum;
  const Matrix sum = Mma::matrix(tSrSum);
  sum.for_each([&](int r, int c) { sum(r, c) = 0; });
  for (int term = block.terms.begin; term < block.terms.end; ++term) {
    const TileCoord coord = gradient.coord(block, term);
    const Sequence sequence = problem.sequence<false>(coord.batch);
    auto of_queries = [&](const Operand& operand, int dim) {
      return head_rows<float>(operand, sequence.queries, coord.head, dim).from(coord.first_query);
    };
    auto of_keys = [&](const Operand& operand, int dim) {
      return head_rows<float>(operand, sequence.keys, problem.kv_head(coord.head), dim)
          .from(coord.first_key);
    };
    TileInFlight<Tile, kThreads> q, grad_out, k, v;
    q.load(of_queries(params.q, problem.dim)),
        grad_out.load(of_queries(params.grad_out, problem.dim_v));
    auto load_keys = [&] {
      k.load(of_keys(params.k, problem.dim)), v.load(of_keys(params.v, problem.dim_v));
    };
    constexpr bool kAllFitRegisters = kConfig.dim <= 128;
    if constexpr (kAllFitRegisters) load_keys();
    __syncthreads();
    const Workspace& workspace = params.workspace;
    load_struct_async<kThreads>(shared.stats,
                                workspace.tile_stats(workspace.first_tile(sequence, coord.head) +
                                                     tile_of(coord.first_query, kSide)));
    q.store(shared.q), grad_out.store(shared.grad_out);
    if constexpr (!kAllFitRegisters) load_keys();
    k.store(shared.k), v.store(shared.v);
    await_loads();

    Tensor tSrP = Mma::template zeros<kSide, kSide>(), tSrdS = tSrP;  // ((2, 2), queries, keys)
    Mma::multiply_add(tSrP, shared.q.view(), shared.k.view());
    Mma::template multiply_add</*kSwapped=*/true>(tSrdS, shared.grad_out.view(), shared.v.view());
    const ScoreRule<float, kGeneral, false> rule(
        problem, sequence.band, {coord.first_query, coord.first_query + kSide}, kSide);
    differentiate(
        problem, rule, coord, shared.stats, Mma::matrix(tSrP), Mma::matrix(tSrdS), [] {},
        NoMaskTile{}, /*through_transforms=*/false);
    sum.add(Mma::matrix(tSrdS));
  }
  store_mask_gradient<float>(gradient, block, sum);
}

}  // namespace cute_attn::sm80
