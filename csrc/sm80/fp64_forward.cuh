// Forward in fp32, on fp64 tensor cores, for calls that are too small to split: decoding above all.
//
// A block is one warp, with 16 queries and a share of the keys. Operands go from global memory
// straight to the fragments. The order of a sum is free, and so is that of the output's columns,
// which lets every load take 16 bytes.
#pragma once

#include "attention/decoded.cuh"
#include "attention/dropout.cuh"
#include "attention/query_tile.h"
#include "attention/score.cuh"
#include "blocked/tile_sum.cuh"
#include "sm80/config.h"

namespace cute_attn::sm80 {

// A tile's rows of Q, K or V, of which each lane has looked up one. A null row reads as zeros.
struct RowsByLane {
  const float* own;
  int columns;

  CUTE_DEVICE RowsByLane of_lane(int lane) const {
    const uintptr_t row = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own), lane);
    return {reinterpret_cast<const float*>(row), columns};
  }

  CUTE_DEVICE void load(float (&values)[4], int column) const {
    const float4 x =
        own && column < columns ? __ldg(reinterpret_cast<const float4*>(own + column)) : float4{};
    values[0] = x.x, values[1] = x.y, values[2] = x.z, values[3] = x.w;
  }
};

// Like a Matrix, but a lane has runs of 8 columns, out of each 32 from `first` on.
template <int kWidth>
struct Fp64Output {
  static constexpr int kRows = 2, kColumns = kWidth / kQuad;

  int first;
  double sums[kRows][kColumns] = {};

  CUTE_DEVICE double operator()(int r, int c) const { return sums[r][c]; }
  CUTE_DEVICE int row(int r) const { return lane_index() / kQuad + 8 * r; }
  CUTE_DEVICE int column(int c) const {
    return first + c / 8 * 32 + lane_index() % kQuad * 8 + c % 8;
  }

  CUTE_DEVICE void scale_row(int r, double factor) {
    CUTE_UNROLL
    for (int c = 0; c < kColumns; ++c) sums[r][c] *= factor;
  }
};

// OnlineSoftmax, to fp32's precision.
class PreciseSoftmax {
 public:
  CUTE_DEVICE PreciseSoftmax(float scale, blocked::TileSum sink)
      : scale_(scale), references_{sink, sink}, totals_{sink.sum, sink.sum} {}

  template <class Scores, class Output>
  CUTE_DEVICE void update(const Scores& scores, Output& output) {
    const auto weights = weigh_tile<float>(scores, scale_);
    float factors[2];
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const blocked::TileSum tile{weights.shift[r], weights.offset[r], weights.sum[r]};
      const blocked::TileSum earlier = references_[r];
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

  template <class Output>
  CUTE_DEVICE void store_lse(SplitLse* lse, const Output& output, int rows) const {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (lane_index() % kQuad == 0 && output.row(r) < rows) {
        lse[output.row(r)] = lse_of(references_[r], totals_[r]);
      }
    }
  }

 private:
  float scale_;
  blocked::TileSum references_[2];
  double totals_[2];
};

// An instruction takes 8 rows, so the second half of them is left out unless `both_halves`.
template <class Scores>
CUTE_DEVICE void multiply_keys(const Scores& scores, RowsByLane q, RowsByLane k, bool both_halves) {
  constexpr int kAtoms = Scores::kColumns / 2;
  const int row = lane_index() / kQuad;
  double sums[2][Scores::kColumns] = {};
  CUTE_NO_UNROLL
  for (int first = 0; first < q.columns; first += 32) {
    CUTE_UNROLL
    for (int part = 0; part < 2; ++part) {
      const int column = first + 16 * part + lane_index() % kQuad * 4;
      float queries[2][4], keys[kAtoms][4];
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) q.of_lane(row + 8 * r).load(queries[r], column);
      CUTE_UNROLL
      for (int atom = 0; atom < kAtoms; ++atom) k.of_lane(row + 8 * atom).load(keys[atom], column);
      CUTE_UNROLL
      for (int i = 0; i < 4 * kAtoms * 2; ++i) {
        const int r = i % 2, atom = i / 2 % kAtoms, step = i / 2 / kAtoms;
        if (r == 1 && !both_halves) continue;
        multiply_add_fp64(sums[r][2 * atom], sums[r][2 * atom + 1], queries[r][step],
                          keys[atom][step]);
      }
    }
  }
  scores.for_each([&](int r, int c) { scores(r, c) = sums[r][c]; });
}

template <class Output, class Weights>
CUTE_DEVICE void add_values(Output& output, const Weights& weights, RowsByLane v,
                            bool both_halves) {
  CUTE_UNROLL
  for (int key = 0; key < Weights::kColumns; ++key) {
    const RowsByLane row = v.of_lane(weights.column(key));
    CUTE_UNROLL
    for (int c = 0; c < Output::kColumns; c += 8) {
      float values[4];
      row.load(values, output.first + c / 8 * 32 + lane_index() / kQuad * 4);
      CUTE_UNROLL
      for (int i = 0; i < 4 * 2; ++i) {
        const int r = i % 2, atom = i / 2;
        if (r == 1 && !both_halves) continue;
        multiply_add_fp64(output.sums[r][c + atom], output.sums[r][c + 4 + atom], weights(r, key),
                          values[atom]);
      }
    }
  }
}

template <class, Fp64ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void fp64_forward(const ForwardParams& params, char*) {
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  const Problem& problem = params.problem;
  const QueryTile<kConfig.geometry(), kGeneral> tile(params, params.schedule.at(blockIdx.x));
  const ScoreRule<float, kGeneral, false> rule(problem, tile.sequence.band,
                                               tile.queries({0, kQueries}), kKeys);
  const bool both_halves = tile.live_rows() > kQueries / 2;
  const int lane = lane_index();
  const float* query = params.q.row<float>(tile.sequence.batch, tile.head, tile.first_query + lane);
  const RowsByLane q{lane < tile.live_rows() ? query : nullptr, problem.dim};

  // An output that is wider than the registers hold takes several walks.
  CUTE_NO_UNROLL
  for (int first = 0; first < problem.dim_v; first += kConfig.slice) {
    Fp64Output<kConfig.slice> output{first};
    PreciseSoftmax softmax(rule.softmax_scale(problem),
                           tile.has_sink(problem) ? blocked::sink_as_tile(problem.sinks[tile.head])
                                                  : blocked::TileSum{});
    for (Visit visit = tile.walk.first(); tile.walk.has(visit);
         visit = tile.walk.before(visit.tile)) {
      const Site site = tile.site(visit);
      auto rows = [&](const Operand& operand, int dim) {
        return RowsByLane{tile.template key_row<float>(problem, operand, site.first_key + lane),
                          dim};
      };
      Fragment<float, 1, kKeys / 8> tSrS;
      const Matrix scores = as_matrix<kQueries, 16>(tSrS, 0, 0);
      multiply_keys(scores, q, rows(params.k, problem.dim), both_halves);
      rule.apply(scores, site);
      softmax.update(scores, output);
      drop_weights(scores, problem.dropout, site);
      add_values(output, scores, rows(params.v, problem.dim_v), both_halves);
    }
    softmax.normalize(output, problem.dropout.gain);
    store_decoded<float>(params, tile, softmax, output);
  }
}

}  // namespace cute_attn::sm80
