// Forward for few queries, where memory and latency are all that count.
//
// A block owns 16 GQA-packed rows and one split of the keys. Each warp walks every fourth tile of
// that split by itself, with a K and a V tile in flight, and no barrier. The block merges its
// warps' results at the end. A short call takes as long as one warp needs to issue its
// instructions, so this kernel has few outside its loop.
#pragma once

#include "attention/dropout.cuh"
#include "schedule/decode.cuh"
#include "sm80/copy.cuh"
#include "sm80/decode.h"
#include "sm80/fp8_gemm.cuh"

namespace cute_attn::sm80 {

template <class Types, DecodeConfig kConfig>
struct DecodeShared {
  union OfWarp {
    struct {
      SwizzledTile<typename Types::KeyValue, kConfig.keys, kConfig.dim / (kConfig.fp8 ? 2 : 1)> k,
          v;
    } tiles;
    float output[kConfig.queries][kConfig.dim];

    // The swizzle spreads the rows of a fragment over the banks.
    template <class Vector>
    CUTE_DEVICE Vector& output_at(unsigned row, unsigned column) {
      return reinterpret_cast<Vector&>(output[row][column ^ row % 4 * 8]);
    }
  };

  SwizzledTile<typename Types::Query, kConfig.queries, kConfig.dim> q;
  OfWarp warps[kConfig.warps];
  SplitLse lses[kConfig.warps][kConfig.queries];
};

// Starts loading a warp's tile, of which each lane has looked up one row, or null.
template <class Tile, class Stored>
CUTE_DEVICE void load_rows_async(Tile& tile, const Stored* own_row, int columns) {
  static_assert(Tile::kRows <= 32, "a lane knows one row");
  using Element = typename Tile::Element;
  auto find = [&](int row) {
    return reinterpret_cast<Element*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own_row), row));
  };
  load_once_async<32>(tile, GatheredRows{tile_of(columns, sizeof(Element) / sizeof(Stored)), find});
}

// Waits for all but the warp's last group of loads.
CUTE_DEVICE void await_older_loads() {
  cp_async_wait<1>();
  __syncwarp();
}

// So many threads load a row of Q, and merge a row of the output.
constexpr int kThreadsOfARow = 32 * DecodeConfig::warps / DecodeConfig::queries;

// `tile` is seen from this thread's row.
template <class Tile, class Types, DecodeConfig kConfig>
CUTE_DEVICE void merge_warps(const DecodeParams& params, const Tile& tile, int row,
                             DecodeShared<Types, kConfig>& shared) {
  using Output = typename Types::Output;
  constexpr int kStep = 4 * kThreadsOfARow, kRuns = kConfig.dim / kStep;
  const int column = threadIdx.x % kThreadsOfARow * 4;
  auto result_of = [&](int warp) {
    return PartialResult<Output, 4, kRuns>::of(shared.lses[warp][row], [&](int run) {
      return shared.warps[warp].template output_at<Run<float, 4>>(row, column + run * kStep);
    });
  };
  auto result = result_of(0);
  CUTE_UNROLL
  for (int warp = 1; warp < kConfig.warps; ++warp) result.absorb(result_of(warp));
  store_decoded_row<Output>(params, tile, row, column == 0, result.weight.lse(), [&](auto* start) {
    CUTE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (column + run * kStep < params.problem.dim_v)
        result.store(start + column + run * kStep, run);
    }
  });
}

template <bool kGeneral, class Types, DecodeConfig kConfig>
CUTE_DEVICE void decode_tile(const DecodeParams& params, const DecodeWork& work,
                             DecodeShared<Types, kConfig>& shared) {
  using KeyValue = typename Types::KeyValue;
  using Stored = conditional_t<kConfig.fp8, uint8_t, KeyValue>;
  using Mma = conditional_t<kConfig.fp8, Fp8Mma<typename Types::Query>, BlockMma<KeyValue, 1, 1>>;
  using Tile = DecodeTile<kConfig, kGeneral>;
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  constexpr bool kMasks = Tile::kMasks;
  const int warp = uniform(warp_index());
  auto& [sK, sV] = shared.warps[warp].tiles;

  const Problem& problem = params.problem;
  const Mask& mask = problem.mask;
  const Tile tile(params, work);
  const TileWalk& walk = tile.walk;
  const DecodeRule<typename Types::Query, kConfig, kGeneral> rule(problem, tile, 0);
  // Tiles are so narrow that reading the mask or its cells is quicker than building a skip list.
  // Even a load that hits L1 queues behind those of K and V. So is_hidden, which meets each of the
  // warp's tiles once and in turn, fetches a key mask one tile ahead and keeps its terms.
  const KeyMask key_mask = rule.key_mask(work.batch, tile.head);
  auto fetch = [&](int index) {
    return key_mask.fetch(max(index, 0) * kKeys + lane_index() % kKeys);
  };
  uint32_t fetched = 0;
  float term = 0;
  auto is_hidden = [&](Visit visit) {
    const Range keys = tile_range(visit.tile, kKeys);
    if (kGeneral && visit.kind != TileKind::keys)
      return mask.is_summarized() &&
             mask.hides(mask.bits.plane(work.batch, tile.head), tile.first_query, keys);
    term = key_mask.term_of_fetched(fetched);
    fetched = fetch(visit.tile - kConfig.warps);
    if (any_lane(term != -kInfinity)) return false;
    key_mask.prefetch(keys.begin);
    return true;
  };
  auto visible_from = [&](Visit visit) {
    while (kMasks && walk.has(visit) && is_hidden(visit)) visit.tile -= kConfig.warps;
    return Visit{kMasks ? uniform(visit.tile) : visit.tile, visit.kind};
  };
  auto load = [&](auto& buffer, const Operand& operand, int dim, Visit visit) {
    const int first = visit.tile * kKeys, own = first + lane_index() % kKeys;
    if (walk.has(visit) && kConfig.dense) {
      load_once_async<32>(buffer,
                          head_rows<KeyValue>(operand, work.keys, work.kv_head, dim).from(first));
    } else if (walk.has(visit)) {
      load_rows_async(buffer, tile.template key_row<Stored>(problem, operand, own), dim);
    }
    cp_async_fence();
  };

  const int own_row = threadIdx.x / kThreadsOfARow;
  const Tile of_row(params, work, own_row);
  const bool is_live = own_row < of_row.live_rows();
  auto* query = of_row.template query_row<typename Types::Query>(params.q, own_row);
  static_assert(decltype(shared.q)::kPanel == kThreadsOfARow * kVector<typename Types::Query>,
                "the copy gives each thread that one row");
  load_async<kConfig.spec().threads>(
      shared.q, GatheredRows{problem.dim, [&](int) { return is_live ? query : nullptr; }});
  // The first tile is seldom hidden, so its loads do not wait for the mask's.
  Visit visit = walk.first();
  visit.tile -= warp;
  if (kMasks && visit.kind == TileKind::keys) fetched = fetch(visit.tile);
  CUTE_NO_UNROLL
  for (bool is_visible = !kMasks;; is_visible = true) {
    load(sK, params.k, problem.dim, visit);
    load(sV, params.v, problem.dim_v, visit);
    if (is_visible) break;
    const Visit visible = visible_from(visit);
    if (visible.tile == visit.tile) break;
    visit = visible;
    cp_async_wait<0>();
  }

  Tensor tOrO = Mma::template zeros<kQueries, kConfig.dim>();  // ((2, 2), 1, dim)
  const Matrix output = Mma::matrix(tOrO);
  OnlineSoftmax<2> softmax;
  if (problem.sinks && work.takes_sinks && warp == 0)
    softmax.add_sink([&](int r) { return tile.sink(problem, output.row(r)); });
  cp_async_wait<1>();
  __syncthreads();

  CUTE_NO_UNROLL
  while (walk.has(visit)) {
    const TileCoord coord = tile.coord(visit);
    const LoadedKeyTerm loaded{{}, term};
    visit = visible_from({visit.tile - kConfig.warps, visit.kind});
    Tensor tSrS = Mma::template zeros<kQueries, kKeys>();  // ((2, 2), 1, keys)
    const Matrix scores = Mma::matrix(tSrS);
    await_older_loads();
    if constexpr (kConfig.fp8) {
      Mma::add_scores(tSrS, shared.q, sK);
    } else {
      Mma::multiply_add(tSrS, shared.q.view(), sK.view());
    }
    __syncwarp();
    load(sK, params.k, problem.dim, visit);

    const float scale = rule.apply(scores, coord, loaded);
    softmax.update(scores, scale, [&](const auto& factors) { output.scale_rows(factors); });
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, coord);
    await_older_loads();
    if constexpr (kConfig.fp8) {
      Mma::add_values(tOrO, rounded<fp16>(tSrS), sV);
    } else {
      Mma::multiply_add(tOrO, rounded<KeyValue>(tSrS), sV.transposed());
    }
    __syncwarp();
    load(sV, params.v, problem.dim_v, visit);
  }

  softmax.normalize(output, rule.gain(problem, work));
  store_lse(softmax, shared.lses[warp], output, kQueries);
  output.for_each([&](int r, int c) {
    auto& own = shared.warps[warp];
    if (kConfig.fp8 && c % 4 == 0) {
      own.template output_at<float4>(output.row(r), 4 * (c + lane_index() % kQuad)) = {
          output(r, c), output(r, c + 2), output(r, c + 1), output(r, c + 3)};
    } else if (!kConfig.fp8 && c % 2 == 0) {
      own.template output_at<float2>(output.row(r), output.column(c)) = {output(r, c),
                                                                         output(r, c + 1)};
    }
  });
  __syncthreads();
  if (is_live) merge_warps(params, of_row, own_row, shared);
}

template <class Types, DecodeConfig kConfig, bool kGeneral>
CUTE_DEVICE void decode(const DecodeParams& params, char* shared_memory) {
  using Shared = DecodeShared<Types, kConfig>;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if constexpr (kConfig.dense) {
    const DecodeParams dense = params.as_dense();
    decode_tile<kGeneral>(dense, dense.work_at(blockIdx.x, kConfig.keys), shared);
  } else {
    for_each_decode_work<kConfig>(params, shared_memory, [&](const DecodeWork& work) {
      decode_tile<kGeneral>(params, work, shared);
    });
  }
}

}  // namespace cute_attn::sm80
