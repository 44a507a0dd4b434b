// Forward in fp32, on fp64 tensor cores: for decoding, and for other calls that are short or small.
//
// A block is one warp. It owns 16 queries and one split of the keys.
#pragma once

#include "attention/dropout.cuh"
#include "attention/tile_softmax.cuh"
#include "fp64/forward.h"
#include "fp64/gemm.cuh"
#include "schedule/decode.cuh"

namespace cute_attn::fp64 {

// This does the work of OnlineSoftmax to fp32's precision.
class PreciseSoftmax {
 public:
  CUTE_DEVICE explicit PreciseSoftmax(TileSum sink)
      : references_{sink, sink}, totals_{sink.sum, sink.sum} {}

  template <class Scores, class Output>
  CUTE_DEVICE void update(const Scores& scores, float scale, Output& output) {
    const auto weights = weigh_tile<float>(scores, scale);
    float factors[2];
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const TileSum tile = sum_of_row(weights, r);
      const TileSum earlier = references_[r];
      references_[r] = higher(earlier, tile);
      const float carried = factor_between(earlier, references_[r]);
      if (any_lane(carried != 1)) output.scale_row(r, carried);
      factors[r] = factor_between(tile, references_[r]);
      totals_[r] = totals_[r] * carried + tile.sum * factors[r];
    }
    scores.scale_rows(factors);
  }

  template <class Output>
  CUTE_DEVICE void normalize(Output& output, float gain) const {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) output.scale_row(r, totals_[r] == 0 ? 0 : gain / totals_[r]);
  }

  CUTE_DEVICE SplitLse lse(int r) const { return lse_of(references_[r], totals_[r]); }

 private:
  TileSum references_[2];
  double totals_[2];
};

template <ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void forward_tile(const DecodeParams& params, const DecodeWork& work,
                              unsigned blocks_of_a_tile) {
  constexpr int kQueries = kTileRows;
  const Problem& problem = params.problem;
  using Tile = DecodeTile<kConfig, kGeneral>;
  const Tile tile(params, work);
  const DecodeRule<float, kConfig, kGeneral> rule(problem, tile, 0);
  const Span& span = work.queries;
  const RowsByLane q =
      rows_by_lane(params.q, span.entry, tile.head, span.first_row + tile.first_query,
                   span.first_row + span.length, kQueries, problem.dim);
  q.prefetch<kConfig.slice>(0);
  rule.prefetch(work.batch, tile.head, work.tiles.end * kConfig.keys);

  // An output that is wider than the registers hold takes several walks, or several blocks.
  CUTE_NO_UNROLL
  for (int first = blockIdx.x % blocks_of_a_tile * kConfig.slice; first < problem.dim_v;
       first += blocks_of_a_tile * kConfig.slice) {
    OutputTile<kConfig.slice> output{first};
    // A batch-invariant call is never split here, so it needs no segments.
    const float sink =
        work.takes_sinks || problem.batch_invariant ? tile.sink(problem) : -kInfinity;
    PreciseSoftmax softmax(sink == -kInfinity ? TileSum{} : sink_as_tile(sink));
    for (Visit visit = tile.walk.first(); tile.walk.has(visit);
         visit = tile.walk.before(visit.tile)) {
      const TileCoord coord = tile.coord(visit);
      auto rows = [&](const Operand& operand, int dim) {
        return RowsByLane{
            tile.template key_row<float>(problem, operand, coord.first_key + lane_index()),
            tile.sequence.band.columns - coord.first_key, dim};
      };
      const RowsByLane k = rows(params.k, problem.dim), v = rows(params.v, problem.dim_v);
      k.prefetch<kConfig.slice>(0), v.prefetch<kConfig.slice>(first);
      ScoreTile tSrS;
      const Matrix scores = as_matrix<kQueries, 16>(tSrS, 0, 0);
      multiply_rows(scores, q, k);
      const float scale = rule.apply(scores, coord);
      softmax.update(scores, scale, output);
      drop_weights(scores, problem.dropout, coord);
      add_rows(output, scores, q.rows, v);
    }
    softmax.normalize(output, rule.gain(problem, work));
    decode_epilogue<float, Tile>(params, work, softmax, output);
  }
}

template <class, ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void forward(const DecodeParams& params, char*) {
  const unsigned blocks_of_a_tile = params.list.queues ? 1 : kConfig.slices(params.problem);
  auto run = [&](const DecodeWork& work) {
    // The epilogue reads the work from there, so that it holds no registers during the walk.
    __shared__ DecodeWork kept;
    if (lane_index() == 0) kept = work;
    __syncwarp();
    forward_tile<kConfig, kGeneral>(params, kept, blocks_of_a_tile);
    __syncwarp();
  };
  for_each_decode_work<kConfig>(params, nullptr, run, blocks_of_a_tile);
}

}  // namespace cute_attn::fp64
