// What the two backward kernels share: their operands' buffers, and the producer that fills them.
#pragma once

#include "attention/turnstile.cuh"
#include "sm90/staged_mask.cuh"

namespace cute_attn::sm90 {

constexpr int kBackwardConsumerWarps = 8;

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

// Ends a warp's turn at dQ, once the additions that it sent have landed.
template <bool kGeneral>
CUTE_DEVICE void leave_after_additions(const Turnstile<kGeneral>& turnstile) {
  if (!turnstile.is_active()) return;
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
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
  WorkQueue queue;

  CUTE_DEVICE void init(int dq_warps = 0) {
    k.init(1, kBackwardConsumerWarps + dq_warps);
    v.init(1, kBackwardConsumerWarps);
    q.init(1, 32 * kBackwardConsumerWarps);
    grad_out.init(1, kBackwardConsumerWarps);
    queue.init(kBackwardConsumerWarps + dq_warps + 1);
  }
};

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
    rings.queue.push(item, work);
    if (WorkQueue::is_end(work)) return;
    const KeyTile<kConfig, kGeneral> tile(params, work);
    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step);
         step = tile.walk.after(step), ++count) {
      auto& sQ = tiles.q[rings.q.stage(count)];
      auto& stats = rings.stats[rings.q.stage(count)];
      const Mask& mask = params.problem.mask;
      const Site site = tile.site(step);
      uint64_t* barrier = rings.q.acquire(count).arrive_expecting(sizeof(sQ) + sizeof(stats) +
                                                                  rings.mask.bytes(mask, site));
      rings.mask.load(rings.q.stage(count), mask, params.mask_map, site, barrier);
      load_async(sQ, params.q_map, tile.query_origin(step), barrier);
      // Found anew each time: to keep it would spill, where sequences are packed.
      const KeyTile<kConfig, kGeneral> again(
          params, {kConfig.packed ? not_hoisted(work.batch) : work.batch});
      const int64_t stats_tile = again.workspace_tile(params, step.head) + step.visit.tile;
      SM90_BULK_COPY_G2S::copy(params.workspace.tile_stats(stats_tile), barrier, &stats,
                               sizeof(stats));
      load_item(tiles.grad_out, rings.grad_out, count, params.grad_out_map,
                tile.query_origin(step));
    }
    if (!kConfig.whole_heads || ++rank == run) rank = 0, index = WorkQueue::draw(schedule, index);
  }
}

// One warp: loads K and V. It learns of a tile steps before their buffers are free.
template <bool kGeneral, class Element, auto kConfig>
CUTE_DEVICE void produce_keys(const BackwardParams& params, BackwardTiles<Element, kConfig>& tiles,
                              BackwardRings<Element, kConfig>& rings) {
  for (int item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const Origin origin = KeyTile<kConfig, kGeneral>(params, work).key_origin();
    if (elect_one_sync()) {
      if (kConfig.kv_stages == 1 && item > 0) prefetch_to_l2(tiles.k[0], params.k_map, origin);
      if (kConfig.kv_stages == 1 && item > 0) prefetch_to_l2(tiles.v[0], params.v_map, origin);
      load_item(tiles.v, rings.v, item, params.v_map, origin);
      load_item(tiles.k, rings.k, item, params.k_map, origin);
    }
  }
}

template <bool kGeneral, class Shared>
CUTE_DEVICE void produce_backward(const BackwardParams& params, Shared& shared, unsigned warp) {
  if (warp == 0 && elect_one_sync()) produce_queries<kGeneral>(params, shared.tiles, shared.rings);
  if (warp == 1) produce_keys<kGeneral>(params, shared.tiles, shared.rings);
}

}  // namespace cute_attn::sm90
