// Forward in fp32, from three bf16 parts of each value. It is the loop of forward.cuh, but K and V
// travel through registers, where they are split.
#pragma once

#include "attention/dropout.cuh"
#include "attention/fp32_softmax.cuh"
#include "attention/score.cuh"
#include "sm80/fp32_forward.h"
#include "sm80/fp32_gemm.cuh"

namespace cute_attn::sm80 {

template <Fp32ForwardConfig kConfig>
struct Fp32ForwardShared {
  using Queries = Fp32Tile<kConfig.queries, kConfig.dim>;
  using Keys = Fp32Tile<kConfig.keys, kConfig.dim>;
  using Values = Fp32Tile<kConfig.keys, kConfig.slice>;

  struct OfTeam {
    Keys k;
    Values v;
  } teams[kConfig.teams];

  CUTE_DEVICE Queries& q() { return *reinterpret_cast<Queries*>(this + !kConfig.q_in_registers); }
};

// The second of two teams passes its results through its own buffer. Returns whether this is the
// first, which then has them all.
template <int kThreads, class Softmax, class Output, class Buffer>
CUTE_DEVICE bool merge_teams(Softmax& softmax, Output& tOrO, Buffer& buffer) {
  constexpr int kVectors = sizeof(Output) / sizeof(float4);
  struct Passed {
    float4 output[kVectors][kThreads];
    Softmax softmax[kThreads];
  };
  static_assert(sizeof(Passed) <= sizeof(Buffer), "the results do not fit");
  Passed& passed = reinterpret_cast<Passed&>(buffer);
  const unsigned thread = threadIdx.x % kThreads;
  const bool is_first = threadIdx.x < kThreads;
  if (!is_first) {
    CUTE_UNROLL
    for (int i = 0; i < kVectors; ++i)
      passed.output[i][thread] = reinterpret_cast<float4*>(tOrO.data())[i];
    passed.softmax[thread] = softmax;
  }
  __syncthreads();
  if (!is_first) return false;
  Output others;
  CUTE_UNROLL
  for (int i = 0; i < kVectors; ++i)
    reinterpret_cast<float4*>(others.data())[i] = passed.output[i][thread];
  softmax.absorb(as_matrix<16, 16>(tOrO, 0, 0), passed.softmax[thread],
                 as_matrix<16, 16>(others, 0, 0));
  return true;
}

template <class, Fp32ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void fp32_forward(const QueryTileParams& params, char* shared_memory) {
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys, kThreads = 32 * kConfig.warps;
  static_assert(kConfig.teams == 1 || (kConfig.teams == 2 && !kConfig.q_in_registers),
                "merge_teams takes two, and Q needs a buffer of its own");
  using Shared = Fp32ForwardShared<kConfig>;
  using Mma = Fp32Mma<kConfig.warps, kConfig.warps>;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const Problem& problem = params.problem;
  const unsigned slices = kConfig.slices(problem),
                 first_column = blockIdx.x % slices * kConfig.slice;
  const QueryTile<kConfig, kGeneral> tile(params,
                                          params.schedule.at<kGeneral>(blockIdx.x / slices));
  if (problem.is_done(tile.sequence.batch, tile.head)) return;
  const TileWalk& walk = tile.walk;
  auto query_rows = [&](const Operand& operand, int dim) {
    return head_rows<float>(operand, tile.sequence.queries, tile.head, dim).from(tile.first_query);
  };
  auto key_rows = [&](const Operand& operand, int dim, Visit visit) {
    return head_rows<float>(operand, tile.sequence.keys, tile.kv_head, walk.has(visit) ? dim : 0)
        .from(visit.tile * kKeys);
  };

  const int team = kConfig.teams == 1 ? 0 : uniform(threadIdx.x / kThreads);
  auto& [sK, sV] = shared.teams[team];
  auto sync_team = [&] { named_sync(1 + team, kThreads); };
  auto skip = [&](Visit visit, int count) {
    for (int i = 0; i < count; ++i) visit = walk.before(visit.tile);
    return visit;
  };

  Visit visit = skip(walk.first(), team);
  TileInFlight<typename Shared::Keys, kThreads> next_k;
  next_k.load(key_rows(params.k, problem.dim, visit));
  TileInFlight<typename Shared::Queries, kConfig.spec().threads>::copy(
      shared.q(), query_rows(params.q, problem.dim));
  const auto q = [&] {
    if constexpr (kConfig.q_in_registers) {
      __syncthreads();
      const auto parts = Mma::load_operand(shared.q().view());
      __syncthreads();
      return parts;
    } else {
      if constexpr (kConfig.teams > 1) __syncthreads();
      return shared.q().view();
    }
  }();

  const ScoreRule<float, kGeneral, false> rule(problem, tile.sequence.band,
                                               tile.queries({0, kQueries}), kKeys);
  rule.prefetch(tile.sequence.batch, tile.head, walk.tiles().end * kKeys);
  Tensor tOrO = Mma::template zeros<kQueries, kConfig.slice>();  // ((2, 2), queries, slice)
  const Matrix output = Mma::matrix(tOrO);
  Fp32Softmax<decltype(output)::kRows> softmax(team == 0 ? tile.sink(params.problem) : -kInfinity);

  while (walk.has(visit)) {
    const TileCoord coord = tile.coord(visit);
    next_k.store(sK);
    TileInFlight<typename Shared::Values, kThreads> v;
    v.load(key_rows(params.v, problem.dim_v, visit).from_column(first_column));
    visit = skip(visit, kConfig.teams);
    sync_team();

    Tensor tSrS = Mma::template zeros<kQueries, kKeys>();  // ((2, 2), queries, keys)
    const Matrix scores = Mma::matrix(tSrS);
    Mma::multiply_add(tSrS, q, sK.view());
    v.store(sV);
    const float scale = rule.apply(scores, coord);
    next_k.load(key_rows(params.k, problem.dim, visit));
    softmax.update(scores, scale, [&](const auto& factors) { output.scale_rows(factors); });
    drop_weights(scores, problem.dropout, coord);
    sync_team();

    Mma::multiply_add(tOrO, split_in_three(tSrS), sV.transposed());
  }

  if constexpr (kConfig.teams > 1) {
    sync_team();
    if (!merge_teams<kThreads>(softmax, tOrO, shared.teams[1])) return;
  }
  softmax.normalize(output, problem.dropout.gain);
  if (params.lse && first_column == 0)
    softmax.store_lse(params.lse + tile.first_index(problem), output, tile.live_rows());
  store_pairs(output, query_rows(params.out, problem.dim_v).from_column(first_column));
}

}  // namespace cute_attn::sm80
