// What the backward kernels share: their operands' buffers, and the producer warps.
#pragma once

#include "schedule/dq_semaphore.cuh"
#include "schedule/key_tile.h"
#include "sm90/cluster.cuh"
#include "sm90/gemm.cuh"
#include "sm90/mask_tiles.cuh"
#include "sm90/pre_post.cuh"

namespace cute_attn::sm90 {

template <auto kConfig, bool kGeneral>
CUTE_DEVICE Origin key_origin(const KeyTile<kConfig, kGeneral>& tile, int row = 0) {
  return origin_in(tile.sequence.keys, tile.kv_head, tile.keys.begin + row);
}

// Returns a warpgroup's rows of K or V, as operand A of its products.
template <bool kInRegisters, int kCluster = 1, class Tile>
CUTE_DEVICE auto left_operand(Tile& keys, unsigned warp) {
  if constexpr (kInRegisters) {
    return load_rows(keys.view(), warp * kWarpRows);
  } else {
    return operand<kCluster>(keys.view(), warp / 4 * kWarpgroupRows);
  }
}

// The blocks of a cluster divide the keys, but dQ takes all of K.
template <class Element, auto kConfig>
struct BackwardTiles {
  SwizzledTile<Element, kConfig.keys, kConfig.dim> k[kConfig.kv_stages];
  SwizzledTile<Element, kConfig.keys / kConfig.spec().cluster, kConfig.dim_v> v[kConfig.kv_stages];
  SwizzledTile<Element, kConfig.queries, kConfig.dim> q[kConfig.stages];
  SwizzledTile<Element, kConfig.queries, kConfig.dim_v> grad_out[kConfig.grad_out_stages()];
};

// An item of the rings `k` and `v` is a work tile. An item of `q` and `grad_out` is a step.
template <class Element, auto kConfig>
struct BackwardRings {
  static constexpr int kCluster = kConfig.spec().cluster;

  MaskTiles<Element, kConfig> mask;
  Draws<kCluster> draws;
  // Mask and statistics use Q's stage and barrier.
  QueryStats<kConfig.queries> stats[kConfig.stages];
  Ring<kConfig.kv_stages> k, v;
  Ring<kConfig.stages> q;
  Ring<kConfig.grad_out_stages()> grad_out;
  // This ring has no buffer. It signals that the consumers are done with a work tile.
  Ring<1> finished;
  WorkQueue queue;

  // `dq_warps` compute dQ and nothing else. `adding_warps` only add it to the accumulators.
  CUTE_DEVICE void init(int consumer_warps = kBackwardConsumerWarps, int dq_warps = 0,
                        int adding_warps = 0) {
    const int warps = consumer_warps + dq_warps + adding_warps;
    draws.init();
    k.init(1, consumer_warps + dq_warps);
    v.init(1, consumer_warps);
    // The block's own lanes arrive, and the warps of another that multicasts with it.
    q.init(1, (32 + kCluster - 1) * consumer_warps);
    grad_out.init(1, consumer_warps);
    finished.init(warps, 1);
    queue.init(warps + 1 + kConfig.can_fuse_pre_post());
  }
};

template <auto kConfig>
CUTE_DEVICE bool fuses_pre_post(const BackwardLoadParams& params) {
  return kConfig.can_fuse_pre_post() && params.pre_post.distance > 0;
}

// Ends a work tile for a consumer warp. Its last kPending stores are not additions to dQ, so they
// need not land first.
template <int kPending, class Element, auto kConfig>
CUTE_DEVICE void end_tile(const BackwardLoadParams& params, BackwardRings<Element, kConfig>& rings,
                          Work work, unsigned item, unsigned warp) {
  if (!fuses_pre_post<kConfig>(params)) return;
  FusedPrePost<Element, kConfig>(params, work).process(warp);
  await_landing<kPending>();
  rings.finished.acquire(item).arrive_as_warp();
}

// One thread draws the work tiles, and loads Q, dO and the statistics of each step.
template <bool kGeneral, class Element, auto kConfig>
CUTE_DEVICE void produce_queries(const BackwardLoadParams& params,
                                 BackwardTiles<Element, kConfig>& tiles,
                                 BackwardRings<Element, kConfig>& rings) {
  using Tile = KeyTile<kConfig, kGeneral>;
  unsigned count = 0;
  const Schedule& schedule = params.schedule;
  const int run = kConfig.whole_heads ? ceil_div(params.problem.keys, kConfig.keys) : 1;
  for (int item = 0, rank = 0, index = rings.draws.first(schedule);; ++item) {
    Work work = WorkQueue::work_at<Tile::kListed, Tile::kOrdered>(schedule, index);
    work.tile += rank;
    if (fuses_pre_post<kConfig>(params) && !WorkQueue::is_end(work)) {
      FusedPrePost<Element, kConfig>(params, work).await_earlier_head();
    }
    rings.queue.push(item, work);
    if (WorkQueue::is_end(work)) return;
    const Tile tile(params, work);
    const unsigned first_count = count;
    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step);
         step = tile.walk.after(step), ++count) {
      auto& sQ = tiles.q[rings.q.stage(count)];
      auto& sdO = tiles.grad_out[rings.grad_out.stage(count)];
      auto& stats = rings.stats[rings.q.stage(count)];
      const Mask& mask = params.problem.mask;
      const TileCoord coord = tile.coord(step);
      const Origin origin = origin_in(tile.sequence.queries, coord.head, coord.first_query);
      // The sequence is looked up again, because keeping it would spill in some variants.
      const Sequence again = params.problem.sequence<Tile::kRagged>(
          kConfig.packed || (Tile::kSkips && !kGeneral) ? not_hoisted(work.batch) : work.batch);
      // With two stages the consumers wait for these loads, so no arithmetic follows the wait.
      const float* tile_stats = params.workspace.tile_stats(
          params.workspace.first_tile(again, step.head) + step.visit.tile);
      asm volatile("" : "+l"(tile_stats));
      uint64_t* barrier = rings.q.acquire(count).arrive_expecting(
          sizeof(sQ) + sizeof(stats) + rings.mask.bytes(mask, coord) +
          (kConfig.grad_out_with_q ? sizeof(sdO) : 0));
      if constexpr (kConfig.spec().cluster > 1) {
        const bool takes_q = block_rank_in_cluster() == 0;
        multicast_async(takes_q ? sQ : sdO, takes_q ? params.q_map : params.grad_out_map, origin,
                        barrier);
      } else {
        load_async(sQ, params.q_map, origin, barrier);
        if (kConfig.grad_out_with_q) load_async(sdO, params.grad_out_map, origin, barrier);
      }
      SM90_BULK_COPY_G2S::copy(tile_stats, barrier, &stats, sizeof(stats));
      rings.mask.load(rings.q.stage(count), mask, params.mask_map, coord, barrier);
      if constexpr (!kConfig.grad_out_with_q) {
        load_async(sdO, params.grad_out_map, origin,
                   rings.grad_out.acquire(count).arrive_expecting(sizeof(sdO)));
      }
    }
    // The consumers may not have passed the first dQ semaphore of a tile this short. If the block
    // drew its next tile now, that tile's successors would wait behind the same semaphore.
    const int steps = count - first_count;
    if (tile.kOrdered && params.workspace.semaphores && 0 < steps && steps < kConfig.stages + 3) {
      // Waits until the tile has started, and until it has ended.
      rings.k.wait(item), rings.k.acquire(item + kConfig.kv_stages);
    }
    if (!kConfig.whole_heads || ++rank == run)
      rank = 0, index = rings.draws.after(schedule, index, item);
  }
}

// One warp loads K and V. It learns of a work tile several steps before their buffers are free.
template <bool kGeneral, class Element, auto kConfig>
CUTE_DEVICE void produce_keys(const BackwardLoadParams& params,
                              BackwardTiles<Element, kConfig>& tiles,
                              BackwardRings<Element, kConfig>& rings) {
  // Only wide tiles have a wait worth hiding, and where memory is the bound a prefetch does harm.
  const bool prefetches = kConfig.dim > 128 && params.problem.queries > 256;
  Work running = WorkQueue::kEnd;
  for (int item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    auto origin = [&](int row = 0) {
      return key_origin(KeyTile<kConfig, kGeneral>(params, work), row);
    };
    if (prefetches && item > 0 && !WorkQueue::is_end(work) && elect_one_sync()) {
      prefetch_to_l2(tiles.k[0], params.k_map, origin());
      prefetch_to_l2(tiles.v[0], params.v_map, origin());
    }
    if (fuses_pre_post<kConfig>(params) && item > 0)
      FusedPrePost<Element, kConfig>(params, running).prefetch(tiles.grad_out[0]);
    if (WorkQueue::is_end(work)) return;
    if (elect_one_sync()) {
      load_item(tiles.v, rings.v, item, params.v_map,
                origin(rank_in<kConfig.spec().cluster>() * tiles.v[0].kRows));
      load_item(tiles.k, rings.k, item, params.k_map, origin());
    }
    running = work;
  }
}

// One warp clears dQ for the fused preprocess, and reports each work tile as finished.
template <class Element, auto kConfig>
CUTE_DEVICE void clear_and_report(const BackwardLoadParams& params,
                                  BackwardRings<Element, kConfig>& rings) {
  for (int item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    if (!fuses_pre_post<kConfig>(params)) continue;
    const FusedPrePost<Element, kConfig> pre_post(params, work);
    pre_post.clear();
    rings.finished.wait(item);
    rings.finished.release(item);
    pre_post.report();
  }
}

template <bool kGeneral, class Element, auto kConfig>
CUTE_DEVICE void produce_backward(const BackwardLoadParams& params,
                                  BackwardTiles<Element, kConfig>& tiles,
                                  BackwardRings<Element, kConfig>& rings, unsigned warp) {
  if (warp == 0 && elect_one_sync()) produce_queries<kGeneral>(params, tiles, rings);
  if (warp == 1) produce_keys<kGeneral>(params, tiles, rings);
  if (warp == 2 && kConfig.can_fuse_pre_post()) clear_and_report(params, rings);
}

}  // namespace cute_attn::sm90
