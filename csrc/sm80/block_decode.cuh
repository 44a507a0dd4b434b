// Forward over DecodeWork on mma.sync, for prefill and for wide heads. All of a block's warps walk
// the same keys, whose loads alternate as in forward.cuh.
#pragma once

#include "attention/dropout.cuh"
#include "schedule/decode.cuh"
#include "sm80/block_decode.h"
#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"
#include "tile/fp8.cuh"

namespace cute_attn::sm80 {

template <class Types, BlockDecodeConfig kConfig>
struct BlockDecodeShared {
  using Keys = SwizzledTile<typename Types::KeyValue, kConfig.keys, kConfig.dim>;

  SwizzledTile<typename Types::Query, kConfig.queries, kConfig.dim> q;
  Keys k, v;
};

template <bool kGeneral, class Types, BlockDecodeConfig kConfig>
CUTE_DEVICE void block_decode_tile(const DecodeParams& params, const DecodeWork& work,
                                   BlockDecodeShared<Types, kConfig>& shared) {
  using Query = typename Types::Query;
  using KeyValue = typename Types::KeyValue;
  using Keys = typename BlockDecodeShared<Types, kConfig>::Keys;
  using Tile = DecodeTile<kConfig, kGeneral>;
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  constexpr int kThreads = kConfig.spec().threads, kQueryWarps = kQueries / GqaPacking::kWarpRows;
  using Fp8Keys = Fp8Rows<kThreads, kKeys, Keys>;
  using ScoreMma = BlockMma<Query, kQueryWarps, kQueryWarps>;
  using Mma = BlockMma<KeyValue, kConfig.warps, kQueryWarps>;

  const Problem& problem = params.problem;
  const int first_row = warp_index() % kQueryWarps * GqaPacking::kWarpRows;
  const Tile tile(params, work, first_row);
  const TileWalk& walk = tile.walk;

  auto load_keys = [&](Keys& buffer, const Operand& operand, int dim, Visit visit) {
    if (!walk.has(visit)) return;
    const int first = visit.tile * kKeys;
    if (problem.dtypes.has_fp8_cache()) {
      Fp8Keys(buffer, not_hoisted(threadIdx.x)).load_async(dim, [&](int, int row) {
        return tile.template key_row<uint8_t>(problem, operand, first + row);
      });
    } else {
      load_async<kThreads>(buffer, GatheredRows{dim, [&](int row) {
                                                  return tile.template key_row<KeyValue>(
                                                      problem, operand, first + row);
                                                }});
    }
  };
  auto await_keys = [&](Keys& buffer) {
    cp_async_wait<0>();
    if (problem.dtypes.has_fp8_cache()) Fp8Keys(buffer, not_hoisted(threadIdx.x)).widen();
    __syncthreads();
  };

  load_async<kThreads>(shared.q, GatheredRows{problem.dim, [&](int row) -> Query* {
                                                const Tile of_row(params, work, row);
                                                if (row >= of_row.live_rows()) return nullptr;
                                                return of_row.template query_row<Query>(params.q,
                                                                                        row);
                                              }});
  Visit visit = walk.first();
  load_keys(shared.k, params.k, problem.dim, visit);

  const DecodeRule<Query, kConfig, kGeneral> rule(problem, tile, first_row);
  rule.prefetch(work.batch, tile.head, walk.tiles().end * kKeys);
  Tensor tOrO = Mma::template zeros<kQueries, kConfig.dim>();  // ((2, 2), queries, dim)
  const Matrix output = Mma::matrix(tOrO);
  DecodeSoftmax<kConfig, kGeneral, kThreads> softmax(params, tile, output);

  CUTE_NO_UNROLL
  for (Visit last = visit; walk.has(visit);) {
    if (visit.tile < softmax.segment_begin(last))
      softmax.add_segment(softmax.restart(), tile, output);
    const TileCoord coord = tile.coord(visit);
    await_keys(shared.k);
    load_keys(shared.v, params.v, problem.dim_v, visit);
    last = visit, visit = walk.before(visit.tile);
    Tensor tSrS = ScoreMma::template zeros<kQueries, kKeys>();  // ((2, 2), queries, keys)
    const Matrix scores = ScoreMma::matrix(tSrS);
    ScoreMma::multiply_add(tSrS, shared.q.view(), shared.k.view());
    const float scale = rule.apply(scores, coord);

    await_keys(shared.v);
    load_keys(shared.k, params.k, problem.dim, visit);
    softmax.running.update(scores, scale, [&](const auto& factors) { output.scale_rows(factors); });
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, coord);
    Mma::multiply_add(tOrO, rounded<KeyValue>(tSrS), shared.v.transposed());
  }

  cp_async_wait<0>();  // Without keys, nobody has waited for Q.
  decode_epilogue<typename Types::Output, Tile>(params, work, softmax.finish(tile, output), output);
}

template <class Types, BlockDecodeConfig kConfig, bool kGeneral>
CUTE_DEVICE void block_decode(const DecodeParams& params, char* shared_memory) {
  using Shared = BlockDecodeShared<Types, kConfig>;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  for_each_decode_work<kConfig>(params, shared_memory, [&](const DecodeWork& work) {
    block_decode_tile<kGeneral>(params, work, *reinterpret_cast<Shared*>(shared_memory));
  });
}

}  // namespace cute_attn::sm80
