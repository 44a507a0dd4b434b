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
    SwizzledTile<int8_t, kConfig.kCentres, kConfig.dim> centres;
    CentreProducts<kConfig.kCentres, kConfig.queries> centre_products;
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
  const Span queries = tile.sequence.queries, keys = tile.sequence.keys;
  Tensor tOrO = OutputMma::template zeros<kQueries, kConfig.dim>();  // ((2, 2), queries, dim_v)
  const Matrix output = OutputMma::matrix(tOrO);
  Int8Scores int8_scores(params, tile, output, shared.centre_products);

  auto load_keys = [&](Visit visit) {
    if (!tile.walk.has(visit)) return;
    load_async<kThreads>(
        shared.k,
        head_rows<int8_t>(params.k, keys, tile.kv_head, quantized.dim).from(visit.tile * kKeys));
    if (!int8_scores.needs_centres(visit.tile) || warp_index() != 0) return;
    load_async<32>(shared.centres, GlobalRows<int8_t>{quantized.centres, unsigned(quantized.dim),
                                                      quantized.key_tiles.count, quantized.dim,
                                                      int8_scores.first_centre(visit.tile)});
  };

  load_async<kThreads>(
      shared.q,
      head_rows<int8_t>(params.q, queries, tile.head, quantized.dim).from(tile.first_query));
  Visit visit = tile.walk.first();
  load_keys(visit);
  const ScoreRule<Element, false, false, kConfig.mask> rule(problem, tile.sequence.band,
                                                            tile.queries({0, kQueries}), kKeys);
  OnlineSoftmax<decltype(output)::kRows> softmax;
  await_loads();

  while (tile.walk.has(visit)) {
    const int current = visit.tile;
    const TileCoord coord = tile.coord(visit);
    load_async<kThreads>(
        shared.v,
        head_rows<Element>(params.v, keys, tile.kv_head, problem.dim_v).from(coord.first_key));
    visit = tile.walk.before(current);
    if (int8_scores.needs_centres(current)) {
      Tensor products = ScoreMma::template zeros<kQueries, kConfig.kCentres>();
      ScoreMma::multiply_add(products, shared.q.view(), shared.centres.view());
      int8_scores.keep_centres(current, ScoreMma::matrix(products));
    }
    Tensor products = ScoreMma::template zeros<kQueries, kKeys>();
    ScoreMma::multiply_add(products, shared.q.view(), shared.k.view());
    const KeyScale key_scale = int8_scores.fetch(current);
    Tensor tSrS = as_floats(products);  // ((2, 2), queries, keys)
    const Matrix scores = ScoreMma::matrix(tSrS);
    rule.hide(scores, coord);
    await_loads();

    load_keys(visit);
    softmax.update(scores, int8_scores.scales(current, key_scale),
                   [&](const auto& factors) { output.scale_rows(factors); });
    OutputMma::multiply_add(tOrO, rounded<Element>(tSrS), shared.v.transposed());
    await_loads();
  }

  softmax.normalize(output, 1);
  if (params.lse) {
    store_lse(lses_with_mean(params, tile, output, softmax), params.lse + tile.first_index(problem),
              output, tile.live_rows());
  }
  OutputMma::store(rounded<Element>(tOrO), shared.out);
  __syncthreads();
  store_tile<kThreads>(
      shared.out,
      head_rows<Element>(params.out, queries, tile.head, problem.dim_v).from(tile.first_query));
}

}  // namespace cute_attn::sm80
