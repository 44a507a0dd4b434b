// The gradient of a bias on wgmma, after either family's backward.
//
// A block owns one tile of the gradient, and keeps that tile of the bias in shared memory. Each
// consumer warpgroup recomputes dS for 64 queries of every term, and sums the terms in registers.
#pragma once

#include "attention/gradient.cuh"
#include "schedule/mask_gradient.cuh"
#include "sm90/gemm.cuh"
#include "sm90/mask_gradient.h"
#include "sm90/mask_tiles.cuh"

namespace cute_attn::sm90 {

template <class Element, MaskGradientConfig kConfig>
struct MaskGradientShared {
  struct Operands {
    SwizzledTile<Element, kConfig.queries, kConfig.dim> q, grad_out;
    SwizzledTile<Element, kConfig.keys, kConfig.dim> k, v;
  };

  SwizzledTile<Element, kConfig.queries, kConfig.keys> bias;
  Operands operands[kConfig.stages];
  QueryStats<kWarpgroupRows> stats[kConfig.stages][kConfig.kConsumers];
  Ring<kConfig.stages> ring;  // The bias arrives with its first item.
};

// The backward's tiles may have another size. Rows past its last one have no gradient to store.
template <int kConsumers>
CUTE_DEVICE void load_stats(QueryStats<kWarpgroupRows> (&stats)[kConsumers],
                            const WorkspaceParams& params, const TileCoord& coord,
                            uint64_t* barrier) {
  const Workspace& workspace = params.workspace;
  const int64_t first_tile =
      workspace.first_tile(params.problem.sequence<false>(coord.batch), coord.head);
  const int run = min(workspace.tile_queries, kWarpgroupRows);
  CUTE_NO_UNROLL
  for (unsigned row = 0; row < kConsumers * kWarpgroupRows; row += run) {
    const int query =
        min(coord.first_query + int(row), workspace.tiles * workspace.tile_queries - run);
    float* first = reinterpret_cast<float*>(&stats[row / kWarpgroupRows]) + row % kWarpgroupRows;
    CUTE_UNROLL
    for (int array = 0; array < kStatsPerQuery; ++array) {
      SM90_BULK_COPY_G2S::copy(&workspace.stat(first_tile, query, array), barrier,
                               first + array * kWarpgroupRows, run * sizeof(float));
    }
  }
}

// Each stage has a producer warp of its own, which therefore has time to wait for a sparse mask's
// blocks, and to prefetch their bits. Those are new at every term.
template <class Element, MaskGradientConfig kConfig>
CUTE_DEVICE void produce_terms(const MaskGradientParams& params, const MaskGradient::Block& block,
                               MaskGradientShared<Element, kConfig>& shared, unsigned stage) {
  static_assert(kConfig.stages <= 4, "a warpgroup has four warps");
  constexpr int kWordsAcross = kConfig.keys / MaskBits::kWordKeys;
  const Problem& problem = params.problem;
  const Mask& mask = problem.mask;
  CUTE_NO_UNROLL
  for (int item = stage; item < block.terms.size(); item += kConfig.stages) {
    const TileCoord coord = params.gradient.coord(block, block.terms.begin + item);
    if (mask.is_sparse()) {
      CUTE_NO_UNROLL
      for (int row = lane_index() / kWordsAcross * kWarpRows; row < kConfig.queries;
           row += 32 / kWordsAcross * kWarpRows) {
        const int key = coord.first_key + lane_index() % kWordsAcross * MaskBits::kWordKeys;
        prefetch_to_l1(
            mask.bits.word(mask.bits.plane(coord.batch, coord.head), coord.first_query + row, key));
      }
    }
    if (elect_one_sync()) {
      auto& [q, grad_out, k, v] = shared.operands[stage];
      uint64_t* barrier = shared.ring.acquire(item).arrive_expecting(
          sizeof(shared.operands[0]) + sizeof(shared.stats[0]) +
          (item == 0 ? sizeof(shared.bias) : 0));
      if (item == 0) load_async(shared.bias, params.mask_map, mask_origin(mask, coord), barrier);
      const Origin queries{coord.batch, coord.head, coord.first_query};
      const Origin keys{coord.batch, problem.kv_head(coord.head), coord.first_key};
      load_async(q, params.q_map, queries, barrier);
      load_async(k, params.k_map, keys, barrier);
      load_async(grad_out, params.grad_out_map, queries, barrier);
      load_async(v, params.v_map, keys, barrier);
      load_stats(shared.stats[stage], params, coord, barrier);
    }
    __syncwarp();
  }
}

template <class Element, MaskGradientConfig kConfig>
CUTE_DEVICE void sum_terms(const MaskGradientParams& params, const MaskGradient::Block& block,
                           MaskGradientShared<Element, kConfig>& shared, unsigned warp) {
  const Problem& problem = params.problem;
  const unsigned warpgroup = warp / 4, first_row = warpgroup * kWarpgroupRows;
  const int first_query = block.query_tile * kConfig.queries + first_row;
  const ScoreRule<Element, false, false, PlainMask::bias> rule(
      problem, problem.longest_band(), {first_query, first_query + kWarpgroupRows}, kConfig.keys);
  auto add_bias = [&](const auto& scores, float scale) {
    add_mask_tile<false>(scores, scale, shared.bias, warp);
    return true;
  };

  Accumulator<kConfig.keys> tSrSum;  // ((2, 2), 1, keys)
  set_zero(tSrSum);
  CUTE_NO_UNROLL
  for (int item = 0; item < block.terms.size(); ++item) {
    const unsigned stage = shared.ring.stage(item);
    auto& [q, grad_out, k, v] = shared.operands[stage];
    Accumulator<kConfig.keys> tSrP, tSrdS;
    shared.ring.wait(item);
    start_multiply(tSrP, operand(q.view(), first_row), operand(k.view()));
    start_multiply(tSrdS, operand(grad_out.view(), first_row), operand(v.view()));

    // The statistics, and so the matrices, count from the warpgroup's first query.
    TileCoord coord = params.gradient.coord(block, block.terms.begin + item);
    coord.first_query = first_query;
    const Matrix weights = matrix(tSrP, warp % 4), grads = matrix(tSrdS, warp % 4);
    const auto mask_tile = rule.fetch(weights, coord, add_bias);
    finish<1>(tSrP);
    differentiate(
        problem, rule, coord, shared.stats[stage][warpgroup], weights, grads,
        [&] { finish<0>(tSrdS); }, mask_tile);
    matrix(tSrSum, warp).add(grads);
    publish_to_async();  // The release could otherwise overtake the loads of the statistics.
    shared.ring.release_as_lanes(item);
  }
  store_mask_gradient<Element>(params.gradient, block, matrix(tSrSum, warp));
}

template <class Types, MaskGradientConfig kConfig, bool kGeneral>
CUTE_DEVICE void mask_gradient(const MaskGradientParams& params, char* shared_memory) {
  using Shared = MaskGradientShared<Uniform<Types>, kConfig>;
  static_assert(!kGeneral && sizeof(Shared) <= kConfig.spec().shared_bytes,
                "it is plain, and the spec counts its bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  auto block = [&] { return params.gradient.block(blockIdx.x, params.problem.longest_band()); };

  specialize<kConfig.kConsumers, /*kProducerRegisters=*/40>(
      [&] { shared.ring.init(1, kConfig.kConsumers * kWarpgroupThreads); },
      [&](unsigned warp) {
        if (warp < kConfig.stages) produce_terms(params, block(), shared, warp);
      },
      [&](unsigned warp) { sum_terms(params, block(), shared, warp); });
}

}  // namespace cute_attn::sm90
