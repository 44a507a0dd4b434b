// Forward where one tile holds all the keys. Such a tile is too little work to hide its own loads,
// so a block takes a run of them: while it works on one, the next arrives and the one before
// leaves. It keeps an additive mask in registers for as long as the tiles share it.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"
#include "sm80/short_forward.h"

namespace cute_attn::sm80 {

template <class Element, ShortForwardConfig kConfig>
struct ShortForwardStage {
  SwizzledTile<Element, kConfig.queries, kConfig.dim> q, out;
  SwizzledTile<Element, kConfig.keys, kConfig.dim> k, v;
};

template <class Types, ShortForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void short_forward(const ShortForwardParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  constexpr int kThreads = kConfig.spec().threads;
  using Stage = ShortForwardStage<Element, kConfig>;
  using Mma = BlockMma<Element, kConfig.warps, kConfig.warps>;
  static_assert(kConfig.stages * sizeof(Stage) == kConfig.spec().shared_bytes,
                "the spec counts other bytes");
  Stage* stages = reinterpret_cast<Stage*>(shared_memory);

  const Problem& problem = params.problem;
  const Schedule& schedule = params.schedule;
  const Band band = problem.longest_band();
  const Range run = even_split({0, schedule.size()}, blockIdx.x, gridDim.x);

  auto query_rows = [&](const Operand& operand, Work work, int dim) {
    return head_rows<Element>(operand, {work.batch, 0, band.rows}, work.head, dim)
        .from(work.tile * kQueries);
  };
  auto load = [&](int index) {
    const Work work = schedule.at(index);
    auto key_rows = [&](const Operand& operand, int dim) {
      return head_rows<Element>(operand, {work.batch, 0, band.columns}, problem.kv_head(work.head),
                                dim);
    };
    load_async<kThreads>(stages[index % 2].q, query_rows(params.q, work, problem.dim));
    load_async<kThreads>(stages[index % 2].k, key_rows(params.k, problem.dim));
    load_async<kThreads>(stages[index % 2].v, key_rows(params.v, problem.dim_v));
  };
  auto store = [&](int index) {
    store_tile<kThreads>(stages[index % 2].out,
                         query_rows(params.out, schedule.at(index), problem.dim_v));
  };

  Tensor tSrMask = Mma::template zeros<kQueries, kKeys>();  // ((2, 2), queries, keys)
  const Matrix mask = Mma::matrix(tSrMask);
  int64_t kept_offset = -1;
  int kept_tile = -1;

  load(run.begin);
  for (int index = run.begin; index < run.end; ++index) {
    Stage& stage = stages[index % 2];
    await_loads();
    if (index + 1 < run.end) load(index + 1);
    if (index > run.begin) store(index - 1);

    const auto [batch, head, tile] = schedule.at(index);
    const Range queries = tile_range(tile, kQueries);
    const TileCoord coord{batch, head, queries.begin, 0, problem.mask.any_tile()};
    if (kGeneral && coord.kind == TileKind::values) {
      const int64_t offset = problem.mask.offset(batch, head, 0, 0);
      if (offset != kept_offset || tile != kept_tile) {
        kept_offset = offset, kept_tile = tile;
        tSrMask = Mma::template zeros<kQueries, kKeys>();
        add_mask<Element>(mask, 1, problem.mask, coord, band);
      }
    }

    const ScoreRule<Element, kGeneral, false> rule(problem, band, band.clipped(queries), kKeys);
    Tensor tSrS = Mma::template zeros<kQueries, kKeys>();
    const Matrix scores = Mma::matrix(tSrS);
    Mma::multiply_add(tSrS, stage.q.view(), stage.k.view());
    const float scale = rule.apply(scores, coord, [&](const auto& tile, float factor) {
      return tile.scale_and_add(factor, mask), true;
    });
    OnlineSoftmax<decltype(scores)::kRows> softmax;
    if (kGeneral && problem.sinks) softmax.add_sink([&](int) { return problem.sinks[head]; });
    softmax.update(scores, scale, [](const auto&) {});
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, coord);

    Tensor tOrO = Mma::template zeros<kQueries, kConfig.dim>();  // ((2, 2), queries, dim)
    const Matrix output = Mma::matrix(tOrO);
    Mma::multiply_add(tOrO, rounded<Element>(tSrS), stage.v.transposed());
    softmax.normalize(output, kGeneral ? problem.dropout.gain : 1);
    if (params.lse) {
      SplitLse* lse = params.lse + problem.flat_head(batch, head) * problem.queries;
      store_lse(softmax, lse + queries.begin, output, band.rows - queries.begin);
    }
    Mma::store(rounded<Element>(tOrO), stage.out);
  }
  __syncthreads();
  store(run.end - 1);
}

}  // namespace cute_attn::sm80
