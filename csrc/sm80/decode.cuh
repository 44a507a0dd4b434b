// Forward for few queries, where memory and latency are all that count.
//
// A block owns 16 GQA-packed rows and one split of the keys. Each warp walks a part of that split
// by itself, with a K and a V tile in flight, and no barrier. The block merges its warps' results
// at the end. A short call waits for its instructions as for its data, so this kernel keeps its
// code small.
#pragma once

#include "attention/dropout.cuh"
#include "attention/partial_result.cuh"
#include "attention/score.cuh"
#include "schedule/decode.cuh"
#include "sm80/copy.cuh"
#include "sm80/decode.h"
#include "sm80/gemm.cuh"

namespace cute_attn::sm80 {

template <class Types, DecodeConfig kConfig>
struct DecodeShared {
  union OfWarp {
    struct {
      SwizzledTile<typename Types::KeyValue, kConfig.keys, kConfig.dim> k, v;
    } tiles;
    float output[kConfig.queries][kConfig.dim];
  };

  SwizzledTile<typename Types::Query, kConfig.queries, kConfig.dim> q;
  OfWarp warps[kConfig.warps];
  SplitLse lses[kConfig.warps][kConfig.queries];
};

// Starts loading a warp's tile, of which each lane has looked up one row, or null.
template <class Tile>
CUTE_DEVICE void load_rows_async(Tile& tile, const typename Tile::Element* own_row, int columns) {
  static_assert(Tile::kRows <= 32, "a lane knows one row");
  load_async<32>(tile, GatheredRows{columns, [&](int row) {
                                      return reinterpret_cast<typename Tile::Element*>(__shfl_sync(
                                          kWholeWarp, reinterpret_cast<uintptr_t>(own_row), row));
                                    }});
}

// Waits for all but the warp's last group of loads.
CUTE_DEVICE void await_older_loads() {
  cp_async_wait<1>();
  __syncwarp();
}

// Under split-KV the merged result is a partial one, for the combine pass.
template <class Tile, class Types, DecodeConfig kConfig>
CUTE_DEVICE void merge_warps(const QueryTileParams& params, Work work,
                             const DecodeShared<Types, kConfig>& shared) {
  using Result = PartialResult<typename Types::Output>;
  constexpr int kRuns = kConfig.dim / 4;
  const Problem& problem = params.problem;
  const Partials& partials = params.partials;
  CUTE_NO_UNROLL
  for (unsigned i = threadIdx.x; i < kConfig.queries * kRuns; i += 32 * kConfig.warps) {
    const int row = i / kRuns, column = i % kRuns * 4;
    const Tile tile(params, work, row);
    if (row >= tile.live_rows() || column >= problem.dim_v) continue;
    Result result = Result::of_no_key();
#pragma unroll 2
    for (int warp = 0; warp < kConfig.warps; ++warp) {
      result.absorb(
          Result::of(shared.lses[warp][row],
                     reinterpret_cast<const float4&>(shared.warps[warp].output[row][column])));
    }
    const int64_t index = tile.split * problem.query_count() + tile.first_index(problem) + row;
    SplitLse* lse = partials.out ? partials.lse : params.lse;
    if (lse && column == 0) lse[index] = result.lse();
    if (partials.out) {
      result.store(partials.out + index * problem.dim_v + column);
    } else {
      result.store(
          params.out.row<typename Types::Output>(work.batch, tile.head, tile.first_query + row) +
          column);
    }
  }
}

template <class Types, DecodeConfig kConfig, bool kGeneral>
CUTE_DEVICE void decode(const QueryTileParams& params, char* shared_memory) {
  using KeyValue = typename Types::KeyValue;
  using Mma = BlockMma<KeyValue, 1, 1>;
  using Tile = QueryTile<kConfig, kGeneral>;
  using Shared = DecodeShared<Types, kConfig>;
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int warp = uniform(warp_index());
  auto& [sK, sV] = shared.warps[warp].tiles;

  const Problem& problem = params.problem;
  const Mask& mask = problem.mask;
  const Work work = params.schedule.at(blockIdx.x);
  const Tile tile(params, work);
  const TileWalk walk = tile.walk.part(warp, kConfig.warps);
  // Tiles are so narrow that reading a mask's cells is quicker than building a skip list.
  auto visible_before = [&](int end) {
    Visit visit = walk.before(end);
    while (kGeneral && mask.cells && walk.has(visit) &&
           mask.hides(mask.plane(work.batch, tile.head), tile.first_query,
                      tile_range(visit.tile, kKeys))) {
      visit = walk.before(visit.tile);
    }
    return Visit{kGeneral ? uniform(visit.tile) : visit.tile, visit.kind};
  };
  auto load = [&](auto& buffer, const Operand& operand, int dim, Visit visit) {
    if (walk.has(visit)) {
      load_rows_async(buffer,
                      tile.template key_row<KeyValue>(problem, operand,
                                                      visit.tile * kKeys + lane_index() % kKeys),
                      dim);
    }
    cp_async_fence();
  };

  if (warp == 0) {
    const int row = lane_index() % kQueries;
    const Tile own(params, work, row);
    const auto* query =
        params.q.row<typename Types::Query>(work.batch, own.head, own.first_query + row);
    load_rows_async(shared.q, row < own.live_rows() ? query : nullptr, problem.dim);
  }
  Visit visit = visible_before(walk.tiles().end);
  load(sK, params.k, problem.dim, visit);
  load(sV, params.v, problem.dim_v, visit);

  const ScoreRule<typename Types::Query, kGeneral, false> rule(problem, tile.sequence.band,
                                                               tile.queries({0, kQueries}), kKeys);
  Tensor tOrO = Mma::template zeros<kQueries, kConfig.dim>();  // ((2, 2), 1, dim)
  const Matrix output = Mma::matrix(tOrO);
  OnlineSoftmax<2> softmax;
  if (problem.sinks && warp == 0)
    softmax.add_sink([&](int r) { return tile.sink(params, output.row(r)); });
  cp_async_wait<1>();
  __syncthreads();

  CUTE_NO_UNROLL
  while (walk.has(visit)) {
    const TileCoord coord = tile.coord(visit);
    visit = visible_before(visit.tile);
    Tensor tSrS = Mma::template zeros<kQueries, kKeys>();  // ((2, 2), 1, keys)
    const Matrix scores = Mma::matrix(tSrS);
    await_older_loads();
    Mma::multiply_add(tSrS, shared.q.view(), sK.view());
    __syncwarp();
    load(sK, params.k, problem.dim, visit);

    const float scale = rule.apply(as_packed<true>(scores, params.gqa), coord);
    softmax.update(scores, scale, [&](const auto& factors) { output.scale_rows(factors); });
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, coord);
    await_older_loads();
    Mma::multiply_add(tOrO, rounded<KeyValue>(tSrS), sV.transposed());
    __syncwarp();
    load(sV, params.v, problem.dim_v, visit);
  }

  softmax.normalize(output, kGeneral ? problem.dropout.gain : 1);
  store_lse(softmax, shared.lses[warp], output, kQueries);
  output.for_each([&](int r, int c) {
    if (c % 2 != 0) return;
    reinterpret_cast<float2&>(shared.warps[warp].output[output.row(r)][output.column(c)]) = {
        output(r, c), output(r, c + 1)};
  });
  __syncthreads();
  merge_warps<Tile>(params, work, shared);
}

}  // namespace cute_attn::sm80
