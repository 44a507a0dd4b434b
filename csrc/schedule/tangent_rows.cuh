// The statistics of the two queries that a thread has in a tangent kernel's QueryTile.
#pragma once

#include "attention/tangent.cuh"
#include "schedule/tangent_params.h"

namespace cute_attn {

// The thread's upper row is `first_row` of the tile. Until `finish`, the statistics have only the
// forward's LSE.
template <class Element>
class TangentRows {
 public:
  static constexpr int kRows = 2;

  template <class Tile>
  CUTE_DEVICE TangentRows(const TangentParams& params, const Tile& tile, int first_row) {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int row = first_row + 8 * r;
      const SplitLse lse = row < tile.live_rows()
                               ? params.lse[tile.first_index(params.problem) + row]
                               : SplitLse{0, -kInfinity};
      stats_[r] = {.log2_sum = lse.rest == -kInfinity ? kInfinity : lse.rest * kLog2e,
                   .shift = lse.shift};
    }
  }

  CUTE_DEVICE auto stats() const {
    return [this](int r) -> const TangentStats& { return stats_[r]; };
  }

  // Takes in a step's P and T, and in the second order its dP and tdP.
  template <bool kSecondOrder, class Tiles>
  CUTE_DEVICE void add(const Tiles& tiles) {
    const auto& [p, t, dp, tdp] = tiles;
    CUTE_UNROLL
    for (int i = 0; i < kRows * p.kColumns; ++i) {
      const int r = i % kRows, c = i / kRows;
      if constexpr (kSecondOrder) {
        sums_[r].add(p(r, c), t(r, c), dp(r, c), tdp(r, c));
      } else {
        sums_[r].add(p(r, c), t(r, c));
      }
    }
  }

  // across_warps(row of the tile, its sums) must add those of the row's other warps, if it has any.
  // One of them `stores` the results.
  template <class Tile, class AcrossWarps>
  CUTE_DEVICE void finish(const TangentParams& params, const Tile& tile, int first_row, bool stores,
                          AcrossWarps across_warps) {
    const Problem& problem = params.problem;
    const Tangents& tangents = params.tangents;
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int row = first_row + 8 * r, query = tile.first_query + row;
      const int64_t index = tile.first_index(problem) + row;
      const bool is_live = row < tile.live_rows();
      CUTE_UNROLL
      for (int i = 0; i < sums_[r].kCount; ++i) sums_[r][i] = lanes_sum<kQuad>(sums_[r][i]);
      across_warps(row, sums_[r]);

      // A sink is a key with no value.
      TangentStats& stats = stats_[r];
      auto sink_weight = [&] {
        return exp2f((tile.sink(problem) - stats.shift) * kLog2e - stats.log2_sum);
      };
      const float sink_tangent = tangents.sinks && is_live ? tangents.sinks[index] : 0;
      sink_terms_[r] = problem.sinks ? sink_weight() * sink_tangent : 0;
      if (problem.sinks) sums_[r].add(sink_weight(), sink_tangent);
      stats = sums_[r].finish(stats, params.grad_lse && is_live ? params.grad_lse[index] : 0);

      if (!stores || lane_index() % kQuad != 0) continue;
      if (tangents.stats && query < round_up(tile.sequence.band.rows, params.kStatsTile))
        params.stats(tile.sequence, tile.head)[query] = stats;
      if (!is_live) continue;
      tangents.lse[index] = {0, stats.tangent_lse};
      if (params.sink_terms) {
        params.sink_terms[index] = -sink_weight() * fmaf(sink_tangent - stats.tangent_lse,
                                                         stats.delta, stats.tangent_delta);
      }
    }
  }

  // Returns the sink's part of a row's tL, after `finish`.
  CUTE_DEVICE float sink_term(int r) const { return sink_terms_[r]; }

 private:
  float sink_terms_[kRows];
  TangentStats stats_[kRows];
  TangentSums<Element> sums_[kRows];
};

}  // namespace cute_attn
