// Backward on wgmma for long sequences, by clusters of two blocks that share a tile of 256 keys.
//
// The steps are those of backward.cuh. But the blocks exchange dS, so that one product gives the dQ
// of all 256 keys. That halves the additions to dQ, and multicast halves the loads of Q and dO.
// Both save energy, which sets the pace of a card at its power limit.
#pragma once

#include "sm90/backward_pair.h"
#include "sm90/backward_step.cuh"
#include "sm90/dq_inboxes.cuh"

namespace cute_attn::sm90 {

template <class Element, PairBackwardConfig kConfig>
struct PairBackwardShared {
  BackwardTiles<Element, kConfig> tiles;
  DqInboxes<Element, kConfig> inboxes;
  BackwardRings<Element, kConfig> rings;

  CUTE_DEVICE void init() {
    rings.init(kBackwardConsumerWarps, /*dq_warps=*/0, /*adding_warps=*/1);
    inboxes.init();
  }
};

// A producer warp adds the block's tiles of dQ to the accumulators, so that no consumer waits for
// TMA or for a semaphore.
template <class Element, PairBackwardConfig kConfig>
CUTE_DEVICE void add_grad_q(const BackwardLoadParams& params,
                            PairBackwardShared<Element, kConfig>& shared) {
  auto& [tiles, inboxes, rings] = shared;
  unsigned count = 0;
  for (unsigned item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const KeyTile<kConfig, false> tile(params, work);
    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step);
         step = tile.walk.after(step), ++count) {
      if (inboxes.rank_of(count) != block_rank_in_cluster()) continue;
      const TileCoord coord = tile.coord(step);
      DqSemaphore<kConfig.ordered> semaphore(params, tile, coord, 0);
      semaphore.acquire();
      inboxes.add_grad_q(tile.grad_q_rows(params.workspace, coord), count);
      if (semaphore.is_active()) await_landing(), semaphore.release();
    }
    if (fuses_pre_post<kConfig>(params)) {
      await_landing();
      rings.finished.acquire(item).arrive_as_warp();
    }
  }
}

// Returns a warpgroup's rows of K. Reading them again at every step costs energy.
template <PairBackwardConfig kConfig, class Tile>
CUTE_DEVICE auto own_keys(Tile& k, unsigned warp) {
  const auto whole = left_operand<false, kConfig.cluster>(k, warp);
  if constexpr (kConfig.held_columns == 0) {
    return whole;
  } else {
    auto held = load_rows(k.view(), not_hoisted(warp) * kWarpRows, Int<kConfig.held_columns>{});
    return PartlyHeld<decltype(held), decltype(whole)>{held, whole};
  }
}

// `warp` counts through the pair.
template <class Element, PairBackwardConfig kConfig>
CUTE_DEVICE void consume(const BackwardLoadParams& params,
                         PairBackwardShared<Element, kConfig>& shared, unsigned warp) {
  constexpr int kWarps = kBackwardConsumerWarps;
  const Problem& problem = params.problem;
  auto& [tiles, inboxes, rings] = shared;
  const auto v = left_operand<false, kConfig.cluster>(tiles.v[0], warp % kWarps);

  unsigned count = 0;  // It counts steps, over all work tiles.
  for (unsigned item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const KeyTile<kConfig, false> tile(params, work);
    const ScoreRule<Element, false, true, PlainMask::none, kConfig.transform> rule(
        problem, tile.sequence.band,
        tile_range(kConfig.consumers * tile.index + warp / 4, kWarpgroupRows), kConfig.queries);
    Accumulator<kConfig.dim> tKrdK;    // ((2, 2), 1, dim)
    Accumulator<kConfig.dim_v> tVrdV;  // ((2, 2), 1, dim_v)
    set_zero(tKrdK);
    set_zero(tVrdV);
    rings.v.wait(item), rings.k.wait(item);
    const auto k = own_keys<kConfig>(tiles.k[0], warp);

    // dQ comes a step late, by when the other three consumers have posted their dS.
    const unsigned first_count = count;
    auto take_turn = [&] {
      if (count != first_count && inboxes.is_turn_of(warp, count - 1))
        inboxes.compute_grad_q(tiles.k[0], count - 1, warp);
    };
    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step); ++count) {
      const auto [ds, coord] = start_step(problem, tile, step, rule, tiles, rings, k, v, tKrdK,
                                          tVrdV, count, warp, [&] { inboxes.acquire(count); });
      inboxes.post(ds, count, warp);
      finish<0>(tVrdV, tKrdK);
      rings.q.release_as_lanes(count);
      if (elect_one_sync()) rings.q.release_in(1 - warp / kWarps, count);
      take_turn();
    }
    rings.v.release(item);
    take_turn();
    rings.k.release(item);

    // No buffer is free for TMA stores, because the inboxes go on with the next work tile.
    if (tile.is_split(params)) {
      float* rows = tile.grad_k_rows(params, warp * kWarpRows);
      matrix(tKrdK, warp).scale(problem.scale);
      add_directly(tKrdK, rows);
      add_directly(tVrdV, rows + tile.kGradVOffset);
    } else {
      const WarpTile keys{tile.sequence.keys, tile.kv_head,
                          tile.keys.begin + int(warp) * kWarpRows};
      store_warp_tile<Element>(tKrdK, problem.scale, params.grad_k, keys, {0, problem.dim});
      store_warp_tile<Element>(tVrdV, 1, params.grad_v, keys, {0, problem.dim_v});
    }
    end_tile<0>(params, rings, work, item, warp % kWarps);
  }
}

template <class Types, PairBackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward_pair(const BackwardLoadParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  using Shared = PairBackwardShared<Element, kConfig>;
  static_assert(!kGeneral && sizeof(Shared) <= kConfig.spec().shared_bytes,
                "it is plain, and the spec counts its bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  auto produce = [&](unsigned warp) {
    sync_cluster();
    produce_backward<false>(params, shared.tiles, shared.rings, warp);
    if (warp == 3) add_grad_q(params, shared);
    sync_cluster();
  };
  auto by_keys = [&](unsigned warp) {
    sync_cluster();
    consume(params, shared, block_rank_in_cluster() * kBackwardConsumerWarps + warp);
    sync_cluster();
  };
  specialize<2, kConfig.producer_registers>([&] { shared.init(); }, produce, by_keys);
}

}  // namespace cute_attn::sm90
