// Backward on wgmma, for head dims up to 128. A block takes tiles of 128 keys from the schedule and
// walks the queries that see them.
//
// Each consumer warpgroup owns 64 keys. It computes S and dP transposed, so that P and dS feed dV
// and dK from registers. dQ needs both warpgroups' dS: they take it in turns,
// which also keeps them out of step, so that one's exponentials run behind the other's products.
#pragma once

#include "attention/gradient.cuh"
#include "sm90/backward_loads.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

template <class Element, BackwardConfig kConfig>
struct BackwardShared {
  // A warp's results on their way out.
  union Staging {
    Atom grad_q[kConfig.dim / 8];
    struct {
      SwizzledTile<Element, kWarpRows, kConfig.dim> k;
      SwizzledTile<Element, kWarpRows, kConfig.dim_v> v;
    } grad;
  };

  BackwardTiles<Element, kConfig> tiles;
  SwizzledTile<Element, kConfig.keys, kConfig.queries> grad_scores[2];
  Staging staging[kBackwardConsumerWarps];
  BackwardRings<Element, kConfig> rings;
  // Every warp has written this step's dS, and so has finished reading the last step's.
  Barrier grad_scores_ready[2];

  CUTE_DEVICE void init() {
    rings.init();
    for (Barrier& barrier : grad_scores_ready) barrier.init(kBackwardConsumerWarps);
  }
  CUTE_DEVICE void await_grad_scores(unsigned count) {
    grad_scores_ready[count % 2].wait(count / 2);
  }
};

template <bool kGeneral, class Element, BackwardConfig kConfig>
CUTE_DEVICE void consume(const BackwardParams& params, BackwardShared<Element, kConfig>& shared,
                         unsigned warp) {
  constexpr int kQueries = kConfig.queries;
  const Problem& problem = params.problem;
  const unsigned warpgroup = warp / 4;
  auto& [tiles, grad_scores, staging, rings, grad_scores_ready] = shared;

  unsigned count = 0;  // Of steps, over all tiles.
  for (unsigned item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) break;
    const KeyTile<kConfig, kGeneral> tile(params, work);
    const ScoreRule<Element, kGeneral, true> rule(
        problem, tile.sequence.band, tile_range(2 * work.tile + warpgroup, kWarpgroupRows),
        kQueries);
    Accumulator<kConfig.dim> tKrdK;    // ((2, 2), 1, dim)
    Accumulator<kConfig.dim_v> tVrdV;  // ((2, 2), 1, dim_v)
    set_zero(tKrdK);
    set_zero(tVrdV);

    auto& sK = tiles.k[rings.k.stage(item)];
    auto own_rows = [&](auto& keys) {
      if constexpr (kConfig.kv_in_registers) {
        return load_rows(keys.view(), warp * kWarpRows);
      } else {
        return operand(keys.view(), warpgroup * kWarpgroupRows);
      }
    };
    rings.v.wait(item);
    const auto v = own_rows(tiles.v[rings.v.stage(item)]);
    rings.k.wait(item);
    const auto k = own_rows(sK);

    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step); ++count) {
      const unsigned stage = rings.q.stage(count);
      auto &sQ = tiles.q[stage], &sdO = tiles.grad_out[stage];
      auto& sdS = grad_scores[count % 2];
      Accumulator<kQueries> tSrP, tSrdS;  // ((2, 2), 1, queries)

      rings.q.wait(count);
      start_multiply(tSrP, k, operand(sQ.view()));
      rings.grad_out.wait(count);
      start_multiply(tSrdS, v, operand(sdO.view()));
      const Site site = tile.site(step);
      step = tile.walk.after(step);

      finish<1>(tSrP);
      differentiate(
          problem, rule, site, rings.stats[stage], matrix(tSrP, warp), matrix(tSrdS, warp),
          [&] { finish<0>(tSrdS); }, rings.mask.template adder<true>(stage, problem.mask, warp));
      const Tensor ds = rounded<Element>(tSrdS);
      start_multiply_add(tVrdV, rounded<Element>(tSrP), operand(sdO.transposed()));
      start_multiply_add(tKrdK, ds, operand(sQ.transposed()));

      if (count > 0) shared.await_grad_scores(count - 1);
      store_rows(ds, sdS.view(), warp * kWarpRows);
      publish_to_async();
      grad_scores_ready[count % 2].arrive_as_warp();

      auto release_stage = [&] { rings.grad_out.release(count), rings.q.release_as_lanes(count); };
      if (count % 2 == warpgroup) {
        Accumulator<kConfig.dim> tQrdQ;  // ((2, 2), 1, dim)
        shared.await_grad_scores(count);
        finish<1>(tVrdV);  // dQ needs P's registers.
        start_multiply(tQrdQ, operand(sdS.transposed()), operand(sK.transposed()));
        finish<1>(tKrdK);
        release_stage();
        finish<0>(tQrdQ);
        const Turnstile<kGeneral> turnstile(params, tile.sequence, site, kQueries, kConfig.keys,
                                            warp % 4);
        await_stores();
        send_addition(tQrdQ, staging[warp].grad_q,
                      params.workspace.grad_q_strip(tile.workspace_tile(params, site.head),
                                                    site.first_query + warp % 4 * kWarpRows));
        leave_after_additions(turnstile);
      } else {
        finish<0>(tVrdV, tKrdK);
        release_stage();
      }
    }
    rings.v.release(item);
    rings.k.release(item);

    if constexpr (kGeneral) matrix(tVrdV, warp).scale(problem.dropout.gain);
    matrix(tKrdK, warp).scale(problem.scale);
    await_stores();
    send_rows(tVrdV, staging[warp].grad.v, params.grad_v_map, tile.key_origin(warp * kWarpRows));
    send_rows(tKrdK, staging[warp].grad.k, params.grad_k_map, tile.key_origin(warp * kWarpRows));
  }
  await_stores();
}

template <class Element, BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward(const BackwardParams& params, char* shared_memory) {
  using Shared = BackwardShared<Element, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.geometry().shared_bytes, "config.h counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  specialize<2>([&] { shared.init(); },
                [&](unsigned warp) { produce_backward<kGeneral>(params, shared, warp); },
                [&](unsigned warp) { consume<kGeneral>(params, shared, warp); });
}

}  // namespace cute_attn::sm90
