// One step of a backward's consumer warpgroup that owns 64 keys, all but dQ. It computes S and dP
// transposed, so that P and dS feed dV and dK from registers.
#pragma once

#include "attention/gradient.cuh"
#include "sm90/backward_loads.cuh"

namespace cute_attn::sm90 {

template <bool kFetches, class Scores, class Stats>
CUTE_DEVICE decltype(auto) stats_for(const Scores& scores, const Stats& stats) {
  if constexpr (kFetches) {
    return FetchedStats(scores, stats);
  } else {
    return stats;
  }
}

// Returns the rounded dS and its TileCoord, and leaves dV and then dK running. It advances `step`
// where the first products hide that arithmetic. Under `awaits_grads_late` it also calls acquire(),
// which waits for the buffer that will take dS.
template <class Element, auto kConfig, bool kGeneral, class Rule, class K, class V, class Acquire>
CUTE_DEVICE auto start_step(const Problem& problem, const KeyTile<kConfig, kGeneral>& tile,
                            typename KeyTile<kConfig, kGeneral>::Step& step, const Rule& rule,
                            BackwardTiles<Element, kConfig>& tiles,
                            BackwardRings<Element, kConfig>& rings, const K& k, const V& v,
                            Accumulator<kConfig.dim>& tKrdK, Accumulator<kConfig.dim_v>& tVrdV,
                            unsigned count, unsigned warp, Acquire acquire) {
  constexpr int kCluster = kConfig.spec().cluster;
  const unsigned stage = rings.q.stage(count);
  auto &sQ = tiles.q[stage], &sdO = tiles.grad_out[stage];
  Accumulator<kConfig.queries> tSrP, tSrdS;  // ((2, 2), 1, queries)

  rings.q.wait(count);
  start_multiply(tSrP, k, operand<kCluster>(sQ.view()));
  const auto& stats =
      stats_for<kConfig.fetches_stats>(rule.by_query(matrix(tSrP, warp)), rings.stats[stage]);
  start_multiply(tSrdS, v, operand<kCluster>(sdO.view()));
  const TileCoord coord = tile.coord(step);
  step = tile.walk.after(step);
  const auto mask_tile =
      rule.fetch(matrix(tSrP, warp), coord,
                 rings.mask.template adder<true, kGeneral>(stage, problem.mask, warp));

  if constexpr (!kGeneral) finish<1>(tSrP);
  auto await_grads = [&] {
    if constexpr (kConfig.awaits_grads_late) pin(tSrP), acquire();
    if constexpr (kGeneral) {
      finish<0>(tSrP, tSrdS);
    } else {
      finish<0>(tSrdS);
    }
  };
  differentiate<kConfig.spec().dropout>(problem, rule, coord, stats, matrix(tSrP, warp),
                                        matrix(tSrdS, warp), await_grads, mask_tile);
  const Tensor ds = rounded<Element>(tSrdS);
  start_multiply_add(tVrdV, rounded<Element>(tSrP), operand<kCluster>(sdO.transposed()));
  start_multiply_add(tKrdK, ds, operand<kCluster>(sQ.transposed()));
  return std::pair(ds, coord);
}

}  // namespace cute_attn::sm90
