// The 8-bit forward on mma.sync: Q K^T is in int8, and P V stays in 16 bits. The schedule is that
// of forward.cuh.
#pragma once

#include "attention/score.cuh"
#include "schedule/int8_scores.cuh"
#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"
#include "sm80/quantized_forward.h"

namespace cute_attn::sm80 {

template <class Element, QuantizedForwardConfig kConfig>
union QuantizedShared {
  struct {
    SwizzledTile<int8_t, kConfig.queries, kConfig.dim> q;
    SwizzledTile<int8_t, kConfig.keys, kConfig.dim> k;
    SwizzledTile<Element, kConfig.keys, kConfig.dim> v;
    SwizzledTile<int8_t, kConfig.kGroup, kConfig.dim> centres;
    GroupScales<kConfig.kGroup, kConfig.queries / kConfig.warps / 16> scales[kConfig.warps];
  };
  SwizzledTile<Element, kConfig.queries, kConfig.dim> out;
};

template <class Types, QuantizedForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void quantized_forward(const QuantizedParams& params, char* shared_memory) {
  static_assert(!kGeneral, "it has no option but a bool mask");
  using Element = Uniform<Types>;
  using ScoreMma = BlockMma<int8_t, kConfig.warps, kConfig.warps>;
  using OutputMma = BlockMma<Element, kConfig.warps, kConfig.warps>;
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  constexpr int kThreads = kConfig.spec().threads;
  using Shared = QuantizedShared<Element, kConfig>;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  const Problem& problem = params.problem;
  const Quantized& quantized = params.quantized;
  using Tile = QueryTile<kConfig, false>;
  const Tile tile(params, params.schedule.at<Tile::kListed>(blockIdx.x));
  const Span keys = tile.sequence.keys;
  Tensor tOrO = OutputMma::template zeros<kQueries, kConfig.dim>();  // ((2, 2), queries, dim_v)
  const Matrix output = OutputMma::matrix(tOrO);
  constexpr int kRows = decltype(output)::kRows;

  Int8Scores<kRows, kConfig.kGroup> int8_scores(
      params, tile, load_quantized_queries<Element>(params, tile, output, shared.q),
      shared.scales[warp_index()]);

  // The centres of a group travel with the K of its first step.
  int group = -1;
  auto starts_group = [&](Visit visit) {
    return first_of_group<kConfig.kGroup>(visit.tile) != group;
  };
  auto load_keys = [&](Visit visit) {
    if (!tile.walk.has(visit)) return;
    load_async<kThreads>(
        shared.k,
        head_rows<int8_t>(params.k, keys, tile.kv_head, quantized.dim).from(visit.tile * kKeys));
    if (!starts_group(visit) || warp_index() != 0) return;
    const int first = int8_scores.group_of(visit.tile);
    load_async<32>(shared.centres,
                   GlobalRows<int8_t>{quantized.centres, unsigned(quantized.dim),
                                      quantized.key_tiles.count, quantized.dim, first});
  };

  Visit visit = tile.walk.first();
  load_keys(visit);
  const ScoreRule<Element, false, false, kConfig.mask> rule(problem, tile.sequence.band,
                                                            tile.queries({0, kQueries}), kKeys);
  QuantizedSoftmax<kRows, kHalfWeights> softmax;
  await_loads();

  while (tile.walk.has(visit)) {
    const int current = visit.tile;
    const TileCoord coord = tile.coord(visit);
    load_async<kThreads>(
        shared.v,
        head_rows<Element>(params.v, keys, tile.kv_head, problem.dim_v).from(coord.first_key));
    if (starts_group(visit)) {
      group = first_of_group<kConfig.kGroup>(current);
      Tensor products = ScoreMma::template zeros<kQueries, kConfig.kGroup>();
      const auto fetched = int8_scores.fetch(current, ScoreMma::matrix(products));
      ScoreMma::multiply_add(products, shared.q.view(), shared.centres.view());
      int8_scores.enter(fetched, ScoreMma::matrix(products));
    }
    visit = tile.walk.before(current);
    Tensor products = ScoreMma::template zeros<kQueries, kKeys>();
    ScoreMma::multiply_add(products, shared.q.view(), shared.k.view());
    Tensor tSrS = as_floats(products);  // ((2, 2), queries, keys)
    const Matrix scores = ScoreMma::matrix(tSrS);
    rule.hide(scores, coord);
    await_loads();

    load_keys(visit);
    softmax.update(scores, int8_scores.scales(current),
                   [&](const auto& factors) { output.scale_rows(factors); });
    OutputMma::multiply_add(tOrO, rounded<Element>(tSrS), shared.v.transposed());
    await_loads();
  }

  // Otherwise what only the epilogue needs would hold registers all through the walk.
  const Tile own(params, params.schedule.at<Tile::kListed>(not_hoisted(blockIdx.x)));
  softmax.normalize(output, 1);
  if (params.lse) {
    store_lse(lses_with_mean<Element, kConfig.dim>(params, own, output, softmax),
              params.lse + own.first_index(problem), output, own.live_rows());
  }
  OutputMma::store(rounded<Element>(tOrO), shared.out);
  __syncthreads();
  store_tile<kThreads>(shared.out,
                       head_rows<Element>(params.out, own.sequence.queries, own.head, problem.dim_v)
                           .from(own.first_query));
}

}  // namespace cute_attn::sm80
