// Backward on wgmma, for head dims up to 128. A block takes tiles of keys from the schedule and
// walks the queries that see them.
//
// Each consumer warpgroup owns 64 keys, and dQ needs both warpgroups' dS. Where registers allow, a
// third warpgroup computes it and nothing else. Otherwise the two consumers alternate at it, which
// also keeps them out of step, so that one's exponentials run behind the other's products. For the
// small blocks of a sparse mask, a block has one consumer, which does it all.
#pragma once

#include "sm90/backward_step.cuh"
#include "sm90/grad_q.cuh"

namespace cute_attn::sm90 {

template <class Element, BackwardConfig kConfig>
struct BackwardShared {
  static constexpr int kConsumerWarps = 4 * kConfig.consumers();

  // A warp's results wait here until TMA has read them.
  union StoreBuffer {
    Atom atoms[kConfig.dim / 8];
    struct {
      SwizzledTile<Element, kWarpRows, kConfig.dim> k;
      SwizzledTile<Element, kWarpRows, kConfig.dim_v> v;
    } grad;
  };

  BackwardTiles<Element, kConfig> tiles;
  SwizzledTile<Element, kConfig.keys, kConfig.queries> grad_scores[kConfig.consumers()];
  StoreBuffer store_buffer[kConsumerWarps + kConfig.dq_warps];
  BackwardRings<Element, kConfig> rings;
  Ring<kConfig.consumers()> grad_scores_ring;
  DqReleases releases;

  CUTE_DEVICE void init() {
    rings.init(kConsumerWarps, kConfig.dq_warps);
    grad_scores_ring.init(kConsumerWarps, 4);
    releases.init();
  }

  // Starts dQ = dS K, with the dS of step `count` and the K of work tile `item`.
  template <class Term>
  CUTE_DEVICE void start_grad_q(Term& term, unsigned count, unsigned item) {
    // The fence is here, because the warps that wrote dS have less time to spare.
    cutlass::arch::fence_view_async_shared();
    start_multiply(term, operand(grad_scores[grad_scores_ring.stage(count)].transposed()),
                   operand(tiles.k[rings.k.stage(item)].transposed()));
  }
};

template <BackwardConfig kConfig, bool kGeneral>
using GradQ =
    conditional_t<kConfig.whole_heads, CarriedGradQ<kConfig>, AddedGradQ<kConfig, kGeneral>>;

template <BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE bool is_ordered(const BackwardParams& params) {
  return KeyTile<kConfig, kGeneral>::kOrdered && params.workspace.semaphores;
}

// Releases the dQ semaphore of the step before `count`, if the work tile has one. A step later, its
// addition has landed.
template <BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void release_previous(const BackwardParams& params, DqReleases& releases,
                                  unsigned count, unsigned first_count) {
  if (is_ordered<kConfig, kGeneral>(params) && count != first_count) releases.post(count - 1);
}

// The loop of the third warpgroup, which computes dQ alone.
template <bool kGeneral, class Element, BackwardConfig kConfig>
CUTE_DEVICE void compute_grad_q(const BackwardParams& params,
                                BackwardShared<Element, kConfig>& shared, unsigned warp) {
  auto& [tiles, grad_scores, store_buffer, rings, ds_ring, releases] = shared;
  GradQ<kConfig, kGeneral> grad_q;
  unsigned count = 0;
  for (unsigned item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) break;
    const KeyTile<kConfig, kGeneral> tile(params, work);
    rings.k.wait(item);
    const unsigned first_count = count;
    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step);
         step = tile.walk.after(step), ++count) {
      Accumulator<kConfig.dim> tQrdQ;  // ((2, 2), 1, dim)
      const TileCoord coord = tile.coord(step);
      grad_q.prepare(params, tile, coord, warp * kWarpRows, releases, count);
      ds_ring.wait(count);
      shared.start_grad_q(tQrdQ, count, item);
      release_previous<kConfig, kGeneral>(params, releases, count, first_count);
      finish<0>(tQrdQ);
      ds_ring.release(count);
      grad_q.send(params, tile, coord, warp * kWarpRows, tQrdQ,
                  store_buffer[shared.kConsumerWarps + warp]);
    }
    release_previous<kConfig, kGeneral>(params, releases, count, first_count);
    rings.k.release(item);
    if (fuses_pre_post<kConfig>(params)) {
      await_landing();
      rings.finished.acquire(item).arrive_as_warp();
    }
  }
  if (is_ordered<kConfig, kGeneral>(params)) releases.end(count, warp);
  await_stores();
}

template <bool kGeneral, class Element, BackwardConfig kConfig>
CUTE_DEVICE void consume(const BackwardParams& params, BackwardShared<Element, kConfig>& shared,
                         unsigned warp) {
  constexpr int kQueries = kConfig.queries, kConsumers = kConfig.consumers();
  const Problem& problem = params.problem;
  const unsigned warpgroup = kConsumers > 1 ? warp / 4 : 0;
  auto& [tiles, grad_scores, store_buffer, rings, ds_ring, releases] = shared;
  GradQ<kConfig, kGeneral> grad_q;

  unsigned count = 0;  // It counts steps, over all work tiles.
  for (unsigned item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) break;
    const KeyTile<kConfig, kGeneral> tile(params, work);
    const ScoreRule<Element, kGeneral, true, kConfig.mask, kConfig.transform> rule(
        problem, tile.sequence.band,
        tile_range(kConsumers * tile.index + warpgroup, kWarpgroupRows), kQueries);
    rule.prefetch(work.batch, tile.kv_head * problem.group, tile.keys.end);
    Accumulator<kConfig.dim> tKrdK;    // ((2, 2), 1, dim)
    Accumulator<kConfig.dim_v> tVrdV;  // ((2, 2), 1, dim_v)
    set_zero(tKrdK);
    set_zero(tVrdV);

    rings.v.wait(item);
    const auto v = left_operand<kConfig.kv_in_registers>(tiles.v[rings.v.stage(item)], warp);
    rings.k.wait(item);
    const auto k = left_operand<kConfig.kv_in_registers>(tiles.k[rings.k.stage(item)], warp);

    const unsigned first_count = count;
    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step); ++count) {
      const auto [ds, coord] = start_step(problem, tile, step, rule, tiles, rings, k, v, tKrdK,
                                          tVrdV, count, warp, [&] { ds_ring.acquire(count); });

      Barrier& written = kConfig.awaits_grads_late ? ds_ring.full(count) : ds_ring.acquire(count);
      constexpr bool kIsShortOfRegisters =
          kConfig.packed || kConfig.whole_heads || kConfig.mask != PlainMask::none;
      store_rows(ds, grad_scores[ds_ring.stage(count)].view(),
                 (kIsShortOfRegisters ? not_hoisted(warp) : warp) * kWarpRows);
      written.arrive_as_warp();

      // With whole heads, each thread reads back the dQ that it stored at the tile of keys before,
      // with no fence. The same warpgroup must therefore get a tile of queries every time.
      const unsigned turn = kConfig.whole_heads ? coord.first_query / kQueries + coord.head : count;
      if (kConfig.dq_warps == 0 && turn % kConsumers == warpgroup) {
        Accumulator<kConfig.dim> tQrdQ;  // ((2, 2), 1, dim)
        ds_ring.wait(count);
        if constexpr (kConsumers == 1) {
          finish<0>(tVrdV, tKrdK);  // dQ needs the registers of P and dS.
          rings.q.release_as_lanes(count);
          shared.start_grad_q(tQrdQ, count, item);
        } else {
          finish<1>(tVrdV);  // dQ needs P's registers.
          shared.start_grad_q(tQrdQ, count, item);
          finish<1>(tKrdK);
          rings.q.release_as_lanes(count);
        }
        grad_q.prepare(params, tile, coord, warp % 4 * kWarpRows, releases, count);
        finish<0>(tQrdQ);
        ds_ring.release(count);
        grad_q.send(params, tile, coord, warp % 4 * kWarpRows, tQrdQ, store_buffer[warp]);
      } else {
        finish<0>(tVrdV, tKrdK);
        rings.q.release_as_lanes(count);
        if (kConfig.dq_warps == 0)
          release_previous<kConfig, kGeneral>(params, releases, count, first_count);
      }
    }
    if (kConfig.dq_warps == 0 && count % 2 != warpgroup)
      release_previous<kConfig, kGeneral>(params, releases, count, first_count);
    rings.v.release(item);
    rings.k.release(item);

    if constexpr (kGeneral || kConfig.dropout) matrix(tVrdV, warp).scale(problem.dropout.gain);
    matrix(tKrdK, warp).scale(problem.scale);
    await_stores();
    if (tile.is_split(params)) {
      float* rows = tile.grad_k_rows(params, warp * kWarpRows);
      reduce_add_async(tVrdV, store_buffer[warp].atoms, rows + tile.kGradVOffset);
      await_stores();
      reduce_add_async(tKrdK, store_buffer[warp].atoms, rows);
    } else {
      const Origin origin = key_origin(tile, warp * kWarpRows);
      store_rows_async(tVrdV, store_buffer[warp].grad.v, params.grad_v_map, origin);
      store_rows_async(tKrdK, store_buffer[warp].grad.k, params.grad_k_map, origin);
    }
    end_tile<2>(params, rings, work, item, warp);
  }
  if (kConfig.dq_warps == 0 && is_ordered<kConfig, kGeneral>(params) && count % 2 == warpgroup)
    releases.end(count, warp);
  await_stores();
}

template <class Types, BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward(const BackwardParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  using Shared = BackwardShared<Element, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  auto init = [&] { shared.init(); };
  auto produce = [&](unsigned warp) {
    produce_backward<kGeneral>(params, shared.tiles, shared.rings, warp);
    if (warp == 3 && is_ordered<kConfig, kGeneral>(params)) shared.releases.run();
  };
  auto by_keys = [&](unsigned warp) { consume<kGeneral>(params, shared, warp); };
  constexpr int kProducerRegisters =
      kConfig.dq_warps > 0 || (kConfig.consumers() == 1 && kConfig.dim <= 64) ? 32 : 24;
  if constexpr (kConfig.dq_warps > 0) {
    specialize<2, kProducerRegisters, 112 - kProducerRegisters>(
        init, produce, by_keys,
        [&](unsigned warp) { compute_grad_q<kGeneral>(params, shared, warp); });
  } else {
    specialize<kConfig.consumers(), kProducerRegisters>(init, produce, by_keys);
  }
}

}  // namespace cute_attn::sm90
