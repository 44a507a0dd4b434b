// Forward in fp32, from three bf16 parts of each value. It is the loop of forward.cuh, but K and V
// travel through registers, where they are split.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "sm80/fp32_forward.h"
#include "sm80/fp32_gemm.cuh"

namespace cute_attn::sm80 {

template <Fp32ForwardConfig kConfig>
struct Fp32ForwardShared {
  using Queries = Fp32Tile<kConfig.queries, kConfig.dim>;
  using Keys = Fp32Tile<kConfig.keys, kConfig.dim>;

  Keys k, v;

  CUTE_DEVICE Queries& q() { return *reinterpret_cast<Queries*>(this + !kConfig.q_in_registers); }
};

template <class, Fp32ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void fp32_forward(const QueryTileParams& params, char* shared_memory) {
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys, kThreads = kConfig.spec().threads;
  using Shared = Fp32ForwardShared<kConfig>;
  using Mma = Fp32Mma<kConfig.warps, kConfig.warps>;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const Problem& problem = params.problem;
  const QueryTile<kConfig, kGeneral> tile(params, params.schedule.at<kGeneral>(blockIdx.x));
  if (problem.is_done(tile.sequence.batch, tile.head)) return;
  const TileWalk& walk = tile.walk;
  auto query_rows = [&](const Operand& operand, int dim) {
    return head_rows<float>(operand, tile.sequence.queries, tile.head, dim).from(tile.first_query);
  };
  auto key_rows = [&](const Operand& operand, int dim, Visit visit) {
    return head_rows<float>(operand, tile.sequence.keys, tile.kv_head, walk.has(visit) ? dim : 0)
        .from(visit.tile * kKeys);
  };

  Visit visit = walk.first();
  TileInFlight<typename Shared::Keys, kThreads> in_flight;
  in_flight.load(key_rows(params.k, problem.dim, visit));
  TileInFlight<typename Shared::Queries, kThreads>::copy(shared.q(),
                                                         query_rows(params.q, problem.dim));
  const auto q = [&] {
    if constexpr (kConfig.q_in_registers) {
      __syncthreads();
      const auto parts = Mma::load_operand(shared.q().view());
      __syncthreads();
      return parts;
    } else {
      return shared.q().view();
    }
  }();

  const ScoreRule<float, kGeneral, false> rule(problem, tile.sequence.band,
                                               tile.queries({0, kQueries}), kKeys);
  Tensor tOrO = Mma::template zeros<kQueries, kConfig.dim>();  // ((2, 2), queries, dim)
  const Matrix output = Mma::matrix(tOrO);
  Fp32Softmax<decltype(output)::kRows> softmax(rule.softmax_scale(problem), tile.sink(params));

  while (walk.has(visit)) {
    const TileCoord coord = tile.coord(visit);
    in_flight.store(shared.k);
    in_flight.load(key_rows(params.v, problem.dim_v, visit));
    visit = walk.before(visit.tile);
    __syncthreads();

    Tensor tSrS = Mma::template zeros<kQueries, kKeys>();  // ((2, 2), queries, keys)
    const Matrix scores = Mma::matrix(tSrS);
    Mma::multiply_add(tSrS, q, shared.k.view());
    in_flight.store(shared.v);
    rule.apply(scores, coord);
    in_flight.load(key_rows(params.k, problem.dim, visit));
    softmax.update(scores, [&](const auto& factors) { output.scale_rows(factors); });
    drop_weights(scores, problem.dropout, coord);
    __syncthreads();

    Mma::multiply_add(tOrO, split_in_three(tSrS), shared.v.transposed());
  }

  softmax.normalize(output, problem.dropout.gain);
  if (params.lse)
    store_lse(softmax, params.lse + tile.first_index(problem), output, tile.live_rows());
  store_pairs(output, query_rows(params.out, problem.dim_v));
}

}  // namespace cute_attn::sm80
