// The whole backward, with an additive mask's gradient, where a head is one tile of scores:
// windowed vision models have thousands of such heads, and few masks.
//
// A block keeps one plane of the mask, and its gradient, in registers, and runs through the heads
// that share it. While it works on one, the next arrives and the one before leaves.
#pragma once

#include "sm80/mask_gradient.cuh"
#include "sm80/short_backward.h"

namespace cute_attn::sm80 {

template <class Element, ShortBackwardConfig kConfig>
struct ShortBackwardShared {
  using Rows = SwizzledTile<Element, kConfig.length, kConfig.dim>;
  struct Stage {
    Rows q, k, v, grad_out;
    QueryStats<kConfig.length> stats;
  };

  Stage stages[2];
  SwizzledTile<Element, kConfig.length, kConfig.length> probabilities, grad_scores;
  Rows grad_q, grad_k, grad_v;
};

template <class Types, ShortBackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void short_backward(const MaskGradientParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  constexpr int kLength = kConfig.length, kThreads = kConfig.spec().threads;
  using Shared = ShortBackwardShared<Element, kConfig>;
  using Mma = BlockMma<Element, kConfig.warps, kConfig.warps>;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  const Problem& problem = params.problem;
  const MaskGradient& gradient = params.gradient;
  const Band band = problem.longest_band();
  const MaskGradient::Block block = gradient.block(blockIdx.x, band);
  const Range terms = block.terms;

  auto rows_of = [&](const Operand& operand, int term, int rows, int dim) {
    const TileCoord coord = gradient.coord(block, term);
    return head_rows<Element>(operand, {coord.batch, 0, rows}, coord.head, dim);
  };
  auto load = [&](int term) {
    auto& stage = shared.stages[term % 2];
    const TileCoord coord = gradient.coord(block, term);
    load_async<kThreads>(stage.q, rows_of(params.q, term, band.rows, problem.dim));
    load_async<kThreads>(stage.k, rows_of(params.k, term, band.columns, problem.dim));
    load_async<kThreads>(stage.v, rows_of(params.v, term, band.columns, problem.dim_v));
    load_async<kThreads>(stage.grad_out, rows_of(params.grad_out, term, band.rows, problem.dim_v));
    load_stats(stage.stats, params, coord);
  };
  auto store = [&](int term) {
    store_tile<kThreads>(shared.grad_q, rows_of(params.grad_q, term, band.rows, problem.dim));
    store_tile<kThreads>(shared.grad_k, rows_of(params.grad_k, term, band.columns, problem.dim));
    store_tile<kThreads>(shared.grad_v, rows_of(params.grad_v, term, band.columns, problem.dim_v));
  };
  auto multiply_into = [](auto& tile, const auto& a, const auto& b, float scale) {
    Tensor product = Mma::template zeros<kLength, kConfig.dim>();
    Mma::multiply_add(product, a, b);
    Mma::matrix(product).scale(scale);
    Mma::store(rounded<Element>(product), tile);
  };

  Tensor tSrSum = Mma::template zeros<kLength, kLength>();  // ((2, 2), queries, keys)
  Tensor tSrMask = Mma::template zeros<kLength, kLength>();
  const Matrix sum = Mma::matrix(tSrSum), mask = Mma::matrix(tSrMask);
  if (!terms.empty()) {
    load(terms.begin);
    add_mask<Element>(mask, 1, problem.mask, gradient.coord(block, terms.begin), band);
  }
  const ScoreRule<Element, kGeneral, false> rule(problem, band, {0, kLength}, kLength);

  for (int term = terms.begin; term < terms.end; ++term) {
    auto& stage = shared.stages[term % 2];
    await_loads();
    if (term + 1 < terms.end) load(term + 1);
    if (term > terms.begin) store(term - 1);

    Tensor tSrP = Mma::template zeros<kLength, kLength>();
    Tensor tSrdS = Mma::template zeros<kLength, kLength>();
    const Matrix grads = Mma::matrix(tSrdS);
    Mma::multiply_add(tSrP, stage.q.view(), stage.k.view());
    Mma::multiply_add(tSrdS, stage.grad_out.view(), stage.v.view());
    differentiate(
        problem, rule, gradient.coord(block, term), stage.stats, Mma::matrix(tSrP), grads, [] {},
        [&](const auto& scores, float scale) { return scores.scale_and_add(scale, mask), true; });
    sum.add(grads);
    const Tensor ds = rounded<Element>(tSrdS);
    Mma::store(rounded<Element>(tSrP), shared.probabilities);
    Mma::store(ds, shared.grad_scores);
    __syncthreads();

    multiply_into(shared.grad_q, ds, stage.k.transposed(), problem.scale);
    multiply_into(shared.grad_k, shared.grad_scores.transposed(), stage.q.transposed(),
                  problem.scale);
    multiply_into(shared.grad_v, shared.probabilities.transposed(), stage.grad_out.transposed(),
                  problem.dropout.gain);
  }
  __syncthreads();
  if (!terms.empty()) store(terms.end - 1);
  store_mask_gradient<Element>(gradient, block, sum);
}

}  // namespace cute_attn::sm80
