// The forward's buffers, and the producer warps that fill them.
#pragma once

#include "sm90/forward.h"
#include "sm90/mask_tiles.cuh"

namespace cute_attn::sm90 {

template <class Types, ForwardConfig kConfig>
struct ForwardShared {
  static constexpr int kConsumerWarps = 4 * kConfig.consumers();
  using Query = typename Types::Query;
  using KeyValue = typename Types::KeyValue;
  using OutputRows = SwizzledTile<typename Types::Output, kWarpRows, kConfig.dim_v>;

  SwizzledTile<Query, kConfig.queries, kConfig.dim> q[kConfig.q_stages];
  SwizzledTile<KeyValue, kConfig.keys, kConfig.dim> k[kConfig.stages];
  SwizzledTile<KeyValue, kConfig.keys, kConfig.dim_v> v[kConfig.stages];
  // Unlike an empty `array`, this takes no byte, which would shift the swizzle of the mask's tiles.
  OutputRows out[kConfig.overlaps_tiles ? kConsumerWarps : 0];
  MaskTiles<Query, kConfig> mask;
  array<float4, kConfig.segment_sums_in_shared ? kConfig.queries * kConfig.dim_v / 4 : 0>
      segment_sums;

  Ring<kConfig.q_stages> q_ring;
  Ring<kConfig.stages> k_ring, v_ring;
  Barrier v_returned;  // Without `overlaps_tiles`, it signals that the output has left V's buffers.
  WorkQueue queue;

  CUTE_DEVICE void init() {
    q_ring.init(1, kConsumerWarps);
    k_ring.init(1, kConsumerWarps);
    v_ring.init(1, kConsumerWarps);
    v_returned.init(kConsumerWarps);
    queue.init(kConsumerWarps + 1);
  }
};

template <class Tile>
CUTE_DEVICE Origin query_origin(const Tile& tile, int row = 0) {
  return origin_in(tile.sequence.queries, tile.head, tile.first_query + row);
}

template <class Tile>
CUTE_DEVICE Origin key_origin(const Tile& tile, Visit visit) {
  return origin_in(tile.sequence.keys, tile.kv_head, tile.coord(visit).first_key);
}

// One thread draws the work tiles, and loads Q and K.
template <ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void produce_q_and_k(const ForwardParams& params, Shared& shared) {
  unsigned step = 0;
  for (int item = 0, index = WorkQueue::first(params.schedule);; ++item) {
    const Work work = shared.queue.push(
        item, WorkQueue::work_at<QueryTile<kConfig, kGeneral>::kListed>(params.schedule, index));
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, kGeneral> tile(params, work);
    auto load_q = [&] {
      load_item(shared.q, shared.q_ring, item, params.q_map, query_origin(tile));
    };

    // Without `overlaps_tiles`, Q has one buffer, which comes free a step later than K's next.
    if constexpr (kConfig.overlaps_tiles) load_q();
    const unsigned first_step = step;
    CUTE_NO_UNROLL
    for (Visit visit = tile.first_step(); tile.walk.has(visit); ++step) {
      const Origin origin = key_origin(tile, visit);
      const TileCoord coord = tile.coord(visit);
      visit = tile.step_after(visit);
      // Drawing late balances the blocks best; the wait for K's buffer hides its latency.
      if (!tile.walk.has(visit)) index = WorkQueue::draw(params.schedule, index);
      const Mask& mask = params.problem.mask;
      const unsigned stage = shared.k_ring.stage(step);
      uint64_t* barrier = shared.k_ring.acquire(step).arrive_expecting(
          sizeof(shared.k[0]) + shared.mask.bytes(mask, coord));
      load_async(shared.k[stage], params.k_map, origin, barrier);
      shared.mask.load(stage, mask, params.mask_map, coord, barrier);
      if (!kConfig.overlaps_tiles && step == first_step) load_q();
    }
  }
}

// One warp loads V, because its buffers come free at other times than K's.
template <ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void produce_v(const ForwardParams& params, Shared& shared) {
  unsigned step = 0;
  for (int item = 0;; ++item) {
    const Work work = shared.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, kGeneral> tile(params, work);
    Visit visit = tile.first_step();
    if constexpr (!kConfig.overlaps_tiles) shared.v_returned.wait(item);
    CUTE_NO_UNROLL
    for (; tile.walk.has(visit); visit = tile.step_after(visit), ++step) {
      if (elect_one_sync()) {
        load_item(shared.v, shared.v_ring, step, params.v_map, key_origin(tile, visit));
      }
      __syncwarp();
    }
  }
}

}  // namespace cute_attn::sm90
