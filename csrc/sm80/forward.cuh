// Forward on mma.sync. A block owns a tile of queries and walks the keys that they see.
//
// K and V have one buffer each and load in turns: V arrives during Q K^T and the softmax, the next
// K during P V.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "attention/walk.h"
#include "sm80/config.h"
#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"

namespace cute_attn::sm80 {

template <class Element, ForwardConfig kConfig>
struct ForwardShared {
  union {
    SwizzledTile<Element, kConfig.queries, kConfig.dim> q;
    SwizzledTile<Element, kConfig.queries, kConfig.dim_v> out;
  };
  SwizzledTile<Element, kConfig.keys, kConfig.dim> k;
  SwizzledTile<Element, kConfig.keys, kConfig.dim_v> v;
};

template <class Element, ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void forward(const ForwardParams& params, char* shared_memory) {
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  constexpr int kThreads = kConfig.geometry().threads;
  using Shared = ForwardShared<Element, kConfig>;
  static_assert(sizeof(Shared) == kConfig.geometry().shared_bytes, "config.h counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  const Problem& problem = params.problem;
  const auto [batch, head, query_tile] = params.schedule[blockIdx.x];
  const auto [first_query, first_key, band] = problem.sequence(batch);
  const int kv_head = problem.kv_head(head);
  const Range queries = tile_range(query_tile, kQueries);
  const auto walk = TileWalk::along<kGeneral>(band.tiles_seen_by(queries, kKeys), problem.mask,
                                              params.key_links, batch, head, query_tile);

  const auto gQ = head_rows<Element>(params.q, batch, head, first_query, band.rows, problem.dim);
  const auto gK =
      head_rows<Element>(params.k, batch, kv_head, first_key, band.columns, problem.dim);
  const auto gV =
      head_rows<Element>(params.v, batch, kv_head, first_key, band.columns, problem.dim_v);

  load_async<kThreads>(shared.q, gQ.from(queries.begin));
  Visit visit = walk.first();
  if (walk.has(visit)) load_async<kThreads>(shared.k, gK.from(visit.tile * kKeys));

  using Mma = BlockMma<Element, kConfig.warps, kConfig.warps>;
  const ScoreRule<Element, kGeneral, false> rule(problem, band, band.clipped(queries), kKeys);
  Tensor tOrO = Mma::template zeros<kQueries, kConfig.dim_v>();  // ((2, 2), queries, dim_v)
  const Matrix output = Mma::matrix(tOrO);
  OnlineSoftmax<decltype(output)::kRows> softmax(rule.softmax_scale(problem));
  if (kGeneral && problem.sinks) softmax.add_sink(problem.sinks[head]);

  await_loads();
  const auto q = [&] {
    if constexpr (kConfig.q_in_registers) {
      return Mma::load_operand(shared.q.view());
    } else {
      return shared.q.view();
    }
  }();

  if constexpr (kConfig.q_in_registers)
    __syncthreads();  // The output may be the next to write there.

  while (walk.has(visit)) {
    const Site site{batch, head, queries.begin, visit.tile * kKeys, visit.kind};
    load_async<kThreads>(shared.v, gV.from(site.first_key));
    visit = walk.before(visit.tile);
    Tensor tSrS = Mma::template zeros<kQueries, kKeys>();  // ((2, 2), queries, keys)
    const Matrix scores = Mma::matrix(tSrS);
    Mma::multiply_add(tSrS, q, shared.k.view());
    rule.apply(scores, site);
    await_loads();

    if (walk.has(visit)) load_async<kThreads>(shared.k, gK.from(visit.tile * kKeys));
    softmax.update(scores, [&](const auto& factors) { output.scale_rows(factors); });
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, site);
    Mma::multiply_add(tOrO, rounded<Element>(tSrS), shared.v.transposed());
    await_loads();
  }

  softmax.normalize(output, kGeneral ? problem.dropout.gain : 1);
  if (params.lse) {
    SplitLse* lse = params.lse + problem.flat_head(batch, head) * problem.queries + first_query;
    softmax.store_lse(lse + queries.begin, output, band.rows - queries.begin);
  }
  Mma::store(rounded<Element>(tOrO), shared.out);
  __syncthreads();
  const auto gO =
      head_rows<Element>(params.out, batch, head, first_query, band.rows, problem.dim_v);
  store_tile<kThreads>(shared.out, gO.from(queries.begin));
}

}  // namespace cute_attn::sm80
