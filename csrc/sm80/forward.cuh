// Forward on mma.sync. A block owns a tile of queries and walks the keys that they see.
//
// K and V have one buffer each, and their loads alternate: V arrives during Q K^T and the softmax,
// and the next K during P V.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "schedule/decode.cuh"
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
  static_assert(!kConfig.decodes || kQueries == kConfig.query_warps * GqaPacking::kWarpRows,
                "GQA packing counts on warps of 16 rows");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  const Problem& problem = params.problem;
  using Tile = QueryTile<kConfig, kGeneral>;
  const Work work = params.schedule.at<kGeneral>(blockIdx.x);
  const int first_row =
      kConfig.decodes ? warp_index() % kConfig.query_warps * GqaPacking::kWarpRows : 0;
  const Tile tile(params, work, first_row);
  const TileWalk& walk = tile.walk;

  auto query_rows = [&] {
    if constexpr (kConfig.decodes) {
      return GatheredRows{problem.dim, [&](int row) -> Query* {
                            const Tile of_row(params, work, row);
                            if (row >= of_row.live_rows()) return nullptr;
                            return params.q.row<Query>(work.batch, of_row.head,
                                                       of_row.first_query + row);
                          }};
    } else {
      return head_rows<Query>(params.q, tile.sequence.queries, tile.head, problem.dim)
          .from(tile.first_query);
    }
  };
  auto key_rows = [&](const Operand& operand, int dim, Visit visit) {
    const int first = visit.tile * kKeys;
    if constexpr (kConfig.decodes) {
      return GatheredRows{dim, [&, first](int row) {
                            return tile.template key_row<KeyValue>(problem, operand, first + row);
                          }};
    } else {
      return head_rows<KeyValue>(operand, tile.sequence.keys, tile.kv_head, dim).from(first);
    }
  };

  load_async<kThreads>(shared.q, query_rows());
  Visit visit = walk.first();
  if (walk.has(visit)) load_async<kThreads>(shared.k, key_rows(params.k, problem.dim, visit));

  using ScoreMma = BlockMma<Query, kConfig.query_warps, kConfig.query_warps>;
  using Mma = BlockMma<KeyValue, kConfig.warps, kConfig.query_warps>;
  const Range own_rows{first_row, first_row + (kConfig.decodes ? GqaPacking::kWarpRows : kQueries)};
  const ScoreRule<Query, kGeneral, false> rule(problem, tile.sequence.band, tile.queries(own_rows),
                                               kKeys);
  rule.prefetch(work.batch, tile.head, walk.tiles().end * kKeys);
  Tensor tOrO = Mma::template zeros<kQueries, kConfig.dim_v>();  // ((2, 2), queries, dim_v)
  const Matrix output = Mma::matrix(tOrO);
  OnlineSoftmax<decltype(output)::kRows> softmax;
  softmax.add_sink([&](int r) { return tile.sink(params, output.row(r)); });

  await_loads();
  const auto q = [&] {
    if constexpr (kConfig.q_in_registers) {
      return ScoreMma::load_operand(shared.q.view());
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
    Tensor tSrS = ScoreMma::template zeros<kQueries, kKeys>();  // ((2, 2), queries, keys)
    const Matrix scores = ScoreMma::matrix(tSrS);
    ScoreMma::multiply_add(tSrS, q, shared.k.view());
    const float scale = rule.apply(as_packed<kConfig.decodes>(scores, params.gqa), coord);
    await_loads();

    if (walk.has(visit)) load_async<kThreads>(shared.k, key_rows(params.k, problem.dim, visit));
    softmax.update(scores, scale, [&](const auto& factors) { output.scale_rows(factors); });
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, coord);
    Mma::multiply_add(tOrO, rounded<KeyValue>(tSrS), shared.v.transposed());
    await_loads();
  }

  softmax.normalize(output, kGeneral ? problem.dropout.gain : 1);
  if constexpr (kConfig.decodes) {
    decode_epilogue<Output, Tile>(params, work, softmax, output);
  } else {
    if (params.lse)
      store_lse(softmax, params.lse + tile.first_index(problem), output, tile.live_rows());
    Mma::store(rounded<Output>(tOrO), shared.out);
    __syncthreads();
    store_tile<kThreads>(
        shared.out, head_rows<Output>(params.out, tile.sequence.queries, tile.head, problem.dim_v)
                        .from(tile.first_query));
  }
}

}  // namespace cute_attn::sm80
