// What the backward kernels share: their operands' buffers, and the producer warps.
#pragma once

#include "schedule/dq_semaphore.cuh"
#include "sm90/gemm.cuh"
#include "sm90/mask_tiles.cuh"
#include "sm90/pre_post.cuh"

namespace cute_attn::sm90 {

// A tile of keys, and the tiles of queries that it meets.
template <auto kConfig, bool kGeneral>
struct KeyTile {
  using Walk = QueryWalk<kGeneral, /*kAscending=*/!kGeneral>;
  using Step = typename Walk::Step;
  static constexpr bool kRagged = kGeneral || kConfig.packed;

  Work work;
  Sequence sequence;
  Range keys;
  Walk walk;

  CUTE_DEVICE KeyTile(const BackwardParams& params, Work work)
      : work(work),
        sequence(params.problem.sequence<kRagged>(work.batch)),
        keys(tile_range(work.tile, kConfig.keys)),
        walk(params.problem, params.query_links, work,
             sequence.band.transposed().tiles_seen_by(keys, kConfig.queries)) {}

  CUTE_DEVICE Origin key_origin(int row = 0) const {
    return origin_in(sequence.keys, work.head, keys.begin + row);
  }
  CUTE_DEVICE Origin query_origin(Step step) const {
    return origin_in(sequence.queries, step.head, step.visit.tile * kConfig.queries);
  }
  CUTE_DEVICE int64_t workspace_tile(const BackwardParams& params, int head) const {
    return params.workspace.first_tile(params.problem, sequence, head);
  }
  CUTE_DEVICE Site site(Step step) const {
    return {work.batch, step.head, step.visit.tile * kConfig.queries, keys.begin, step.visit.kind};
  }
};

// A warpgroup's rows of K or V, as A of its products.
template <bool kInRegisters, class Tile>
CUTE_DEVICE auto left_operand(Tile& keys, unsigned warp) {
  if constexpr (kInRegisters) {
    return load_rows(keys.view(), warp * kWarpRows);
  } else {
    return operand(keys.view(), warp / 4 * kWarpgroupRows);
  }
}

// Ends a warp's turn at dQ, once the additions that it sent have landed.
template <bool kGeneral>
CUTE_DEVICE void leave_after_additions(const Turnstile<kGeneral>& turnstile) {
  if (!turnstile.is_active()) return;
  await_landing();
  turnstile.leave();
}

template <class Element, auto kConfig>
struct BackwardTiles {
  SwizzledTile<Element, kConfig.keys, kConfig.dim> k[kConfig.kv_stages];
  SwizzledTile<Element, kConfig.keys, kConfig.dim_v> v[kConfig.kv_stages];
  SwizzledTile<Element, kConfig.queries, kConfig.dim> q[kConfig.stages];
  SwizzledTile<Element, kConfig.queries, kConfig.dim_v> grad_out[kConfig.grad_out_stages()];
};

// Tiles of keys count the items of the first two rings, and steps those of the others.
template <class Element, auto kConfig>
struct BackwardRings {
  StagedMask<Element, kConfig> mask;
  QueryStats<kConfig.queries> stats[kConfig.stages];  // These two travel with Q.
  Ring<kConfig.kv_stages> k, v;
  Ring<kConfig.stages> q;
  Ring<kConfig.grad_out_stages()> grad_out;
  Ring<1> finished;  // Has no buffer: the warps that compute are done with a tile.
  WorkQueue queue;

  CUTE_DEVICE void init(int dq_warps = 0) {
    k.init(1, kBackwardConsumerWarps + dq_warps);
    v.init(1, kBackwardConsumerWarps);
    q.init(1, 32 * kBackwardConsumerWarps);
    grad_out.init(1, kBackwardConsumerWarps);
    finished.init(kBackwardConsumerWarps + dq_warps, 1);
    queue.init(kBackwardConsumerWarps + dq_warps + 1 + kConfig.geometry().does_chores);
  }
};

template <auto kConfig>
CUTE_DEVICE bool has_chores(const BackwardParams& params) {
  return kConfig.geometry().does_chores && params.chores.distance > 0;
}

// A consumer warp, with kPending stores under way that are no additions to dQ.
template <int kPending, class Element, auto kConfig>
CUTE_DEVICE void end_tile(const BackwardParams& params, BackwardRings<Element, kConfig>& rings,
                          Work work, unsigned item, unsigned warp) {
  if (!has_chores<kConfig>(params)) return;
  TileChores<Element, kConfig>(params, work).prepare_and_finalize(warp);
  await_landing<kPending>();
  rings.finished.acquire(item).arrive_as_warp();
}

// One thread: draws the work, and loads Q, dO and the statistics of each step.
template <bool kGeneral, class Element, auto kConfig>
CUTE_DEVICE void produce_queries(const BackwardParams& params,
                                 BackwardTiles<Element, kConfig>& tiles,
                                 BackwardRings<Element, kConfig>& rings) {
  unsigned count = 0;
  const Schedule& schedule = params.schedule;
  const int run = kConfig.whole_heads ? tiles_in(params.problem.keys, kConfig.keys) : 1;
  for (int item = 0, rank = 0, index = WorkQueue::first(schedule);; ++item) {
    Work work = WorkQueue::work_at<KeyTile<kConfig, kGeneral>::kRagged>(schedule, index);
    work.tile += rank;
    if (has_chores<kConfig>(params) && !WorkQueue::is_end(work)) {
      TileChores<Element, kConfig>(params, work).await_earlier_head();
    }
    rings.queue.push(item, work);
    if (WorkQueue::is_end(work)) return;
    const KeyTile<kConfig, kGeneral> tile(params, work);
    const unsigned first_count = count;
    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step);
         step = tile.walk.after(step), ++count) {
      auto& sQ = tiles.q[rings.q.stage(count)];
      auto& sdO = tiles.grad_out[rings.grad_out.stage(count)];
      auto& stats = rings.stats[rings.q.stage(count)];
      const Mask& mask = params.problem.mask;
      const Site site = tile.site(step);
      uint64_t* barrier = rings.q.acquire(count).arrive_expecting(
          sizeof(sQ) + sizeof(stats) + rings.mask.bytes(mask, site) +
          (kConfig.grad_out_with_q ? sizeof(sdO) : 0));
      rings.mask.load(rings.q.stage(count), mask, params.mask_map, site, barrier);
      load_async(sQ, params.q_map, tile.query_origin(step), barrier);
      // Found anew each time: to keep it would spill, where sequences are packed.
      const KeyTile<kConfig, kGeneral> again(
          params, {kConfig.packed ? not_hoisted(work.batch) : work.batch});
      const int64_t stats_tile = again.workspace_tile(params, step.head) + step.visit.tile;
      SM90_BULK_COPY_G2S::copy(params.workspace.tile_stats(stats_tile), barrier, &stats,
                               sizeof(stats));
      if constexpr (!kConfig.grad_out_with_q) {
        barrier = rings.grad_out.acquire(count).arrive_expecting(sizeof(sdO));
      }
      load_async(sdO, params.grad_out_map, tile.query_origin(step), barrier);
    }
    // A tile this short may not have had its first turn at dQ yet. Were the next drawn now, all
    // that follow it would wait for that turn too.
    const int steps = count - first_count;
    if (kGeneral && params.workspace.tokens && 0 < steps && steps < kConfig.stages + 3) {
      rings.k.wait(item), rings.k.acquire(item + kConfig.kv_stages);  // Its start, and its end.
    }
    if (!kConfig.whole_heads || ++rank == run) rank = 0, index = WorkQueue::draw(schedule, index);
  }
}

// One warp: loads K and V. It learns of a tile steps before their buffers are free.
template <bool kGeneral, class Element, auto kConfig>
CUTE_DEVICE void produce_keys(const BackwardParams& params, BackwardTiles<Element, kConfig>& tiles,
                              BackwardRings<Element, kConfig>& rings) {
  // Only wide tiles have a wait worth hiding, and where memory is the bound a prefetch does harm.
  const bool prefetches = kConfig.dim > 128 && params.problem.queries > 256;
  Work running = WorkQueue::kEnd;
  for (int item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    auto origin = [&] { return KeyTile<kConfig, kGeneral>(params, work).key_origin(); };
    if (prefetches && item > 0 && !WorkQueue::is_end(work) && elect_one_sync()) {
      prefetch_to_l2(tiles.k[0], params.k_map, origin());
      prefetch_to_l2(tiles.v[0], params.v_map, origin());
    }
    if (has_chores<kConfig>(params) && item > 0)
      TileChores<Element, kConfig>(params, running).prefetch(tiles.grad_out[0]);
    if (WorkQueue::is_end(work)) return;
    if (elect_one_sync()) {
      load_item(tiles.v, rings.v, item, params.v_map, origin());
      load_item(tiles.k, rings.k, item, params.k_map, origin());
    }
    running = work;
  }
}

// One warp: the stores of a tile's chores, and the fence that must follow them all.
template <class Element, auto kConfig>
CUTE_DEVICE void clear_and_report(const BackwardParams& params,
                                  BackwardRings<Element, kConfig>& rings) {
  for (int item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    if (!has_chores<kConfig>(params)) continue;
    const TileChores<Element, kConfig> chores(params, work);
    chores.clear();
    rings.finished.wait(item);
    rings.finished.release(item);
    chores.report();
  }
}

template <bool kGeneral, class Element, auto kConfig>
CUTE_DEVICE void produce_backward(const BackwardParams& params,
                                  BackwardTiles<Element, kConfig>& tiles,
                                  BackwardRings<Element, kConfig>& rings, unsigned warp) {
  if (warp == 0 && elect_one_sync()) produce_queries<kGeneral>(params, tiles, rings);
  if (warp == 1) produce_keys<kGeneral>(params, tiles, rings);
  if (warp == 2 && kConfig.geometry().does_chores) clear_and_report(params, rings);
}

}  // namespace cute_attn::sm90
