// Forward on mma.sync. A block owns a tile of queries and walks the keys that they see.
//
// K and V have one buffer each, and their loads alternate: V arrives during Q K^T and the softmax,
// and the next K during P V.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "sm80/copy.cuh"
#include "sm80/forward.h"
#include "sm80/gemm.cuh"

namespace cute_attn::sm80 {

template <class Types, ForwardConfig kConfig>
struct ForwardShared {
  union {
    SwizzledTile<typename Types::Query, kConfig.queries, kConfig.dim> q;
    SwizzledTile<typename Types::Output, kConfig.queries, kConfig.dim_v> out;
  };
  SwizzledTile<typename Types::KeyValue, kConfig.keys, kConfig.dim> k;
  SwizzledTile<typename Types::KeyValue, kConfig.keys, kConfig.dim_v> v;
};

template <class Types, ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void forward(const QueryTileParams& params, char* shared_memory) {
  using Query = typename Types::Query;
  using KeyValue = typename Types::KeyValue;
  using Output = typename Types::Output;
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  constexpr int kThreads = kConfig.spec().threads;
  using Shared = ForwardShared<Types, kConfig>;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  const Problem& problem = params.problem;
  const Work work = params.schedule.at<kGeneral>(blockIdx.x);
  const QueryTile<kConfig, kGeneral> tile(params, work);
  const TileWalk& walk = tile.walk;

  auto key_rows = [&](const Operand& operand, int dim, Visit visit) {
    return head_rows<KeyValue>(operand, tile.sequence.keys, tile.kv_head, dim)
        .from(visit.tile * kKeys);
  };

  load_async<kThreads>(shared.q,
                       head_rows<Query>(params.q, tile.sequence.queries, tile.head, problem.dim)
                           .from(tile.first_query));
  Visit visit = walk.first();
  if (walk.has(visit)) load_async<kThreads>(shared.k, key_rows(params.k, problem.dim, visit));

  using Mma = BlockMma<KeyValue, kConfig.warps, kConfig.warps>;
  const ScoreRule<Query, kGeneral, false> rule(problem, tile.sequence.band,
                                               tile.queries({0, kQueries}), kKeys);
  rule.prefetch(work.batch, tile.head, walk.tiles().end * kKeys);
  Tensor tOrO = Mma::template zeros<kQueries, kConfig.dim_v>();  // ((2, 2), queries, dim_v)
  const Matrix output = Mma::matrix(tOrO);
  OnlineSoftmax<decltype(output)::kRows> softmax;
  softmax.add_sink([&](int) { return tile.sink(problem); });

  await_loads();
  const auto q = [&] {
    if constexpr (kConfig.q_in_registers) {
      return Mma::load_operand(shared.q.view());
    } else {
      return shared.q.view();
    }
  }();

  // The output reuses Q's buffer, and a block with no keys to visit would write it next.
  if constexpr (kConfig.q_in_registers) __syncthreads();

  while (walk.has(visit)) {
    const TileCoord coord = tile.coord(visit);
    load_async<kThreads>(shared.v, key_rows(params.v, problem.dim_v, visit));
    visit = walk.before(visit.tile);
    Tensor tSrS = Mma::template zeros<kQueries, kKeys>();  // ((2, 2), queries, keys)
    const Matrix scores = Mma::matrix(tSrS);
    Mma::multiply_add(tSrS, q, shared.k.view());
    const float scale = rule.apply(scores, coord);
    await_loads();

    if (walk.has(visit)) load_async<kThreads>(shared.k, key_rows(params.k, problem.dim, visit));
    softmax.update(scores, scale, [&](const auto& factors) { output.scale_rows(factors); });
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, coord);
    Mma::multiply_add(tOrO, rounded<KeyValue>(tSrS), shared.v.transposed());
    await_loads();
  }

  softmax.normalize(output, kGeneral ? problem.dropout.gain : 1);
  if (params.lse)
    store_lse(softmax, params.lse + tile.first_index(problem), output, tile.live_rows());
  Mma::store(rounded<Output>(tOrO), shared.out);
  __syncthreads();
  store_tile<kThreads>(
      shared.out, head_rows<Output>(params.out, tile.sequence.queries, tile.head, problem.dim_v)
                      .from(tile.first_query));
}

}  // namespace cute_attn::sm80
