// The 8-bit forward's buffers, and the producer warps that fill them.
#pragma once

#include "schedule/int8_scores.cuh"
#include "sm90/forward_loads.cuh"
#include "sm90/quantized_forward.h"

namespace cute_attn::sm90 {

template <QuantizedForwardConfig kConfig>
struct QuantizedShared {
  static constexpr int kConsumerWarps = 4 * kConfig.consumers();
  using Factor = conditional_t<kConfig.is_int8(), int8_t, e4m3>;

  SwizzledTile<Factor, kConfig.queries, kConfig.dim> q[kConfig.kQStages];
  SwizzledTile<Factor, kConfig.keys, kConfig.dim> k[kConfig.stages];
  SwizzledTile<e4m3, kConfig.dim_v, kConfig.keys> v[kConfig.stages];
  // The centres of a tile's whole group travel with its K.
  array<SwizzledTile<int8_t, kConfig.kCentres, kConfig.dim>, kConfig.is_int8() ? kConfig.stages : 0>
      centres;
  array<CentreProducts<kConfig.kCentres, kConfig.queries>, kConfig.is_int8()> centre_products;
  array<float4, kConfig.sums_in_shared ? kConfig.queries * kConfig.dim_v / 4 : 0> sums;

  Ring<kConfig.kQStages> q_ring;
  Ring<kConfig.stages> k_ring, v_ring;
  WorkQueue queue;

  CUTE_DEVICE void init() {
    q_ring.init(1, kConsumerWarps);
    k_ring.init(1, kConsumerWarps);
    v_ring.init(1, kConsumerWarps);
    queue.init(kConsumerWarps + 1);
  }
};

// One thread draws the work tiles, and loads Q, K and the centres.
template <QuantizedForwardConfig kConfig>
CUTE_DEVICE void produce_factors(const QuantizedForwardParams& params,
                                 QuantizedShared<kConfig>& shared) {
  using Tile = QueryTile<kConfig, false>;
  constexpr int kBytes = (kConfig.keys + kConfig.is_int8() * kConfig.kCentres) * kConfig.dim;
  unsigned step = 0;
  for (int item = 0, index = WorkQueue::first(params.schedule);; ++item) {
    const Work work =
        shared.queue.push(item, WorkQueue::work_at<Tile::kListed>(params.schedule, index));
    if (WorkQueue::is_end(work)) return;
    const Tile tile(params, work);
    const int first_tile = params.first_key_tile(tile);
    load_item(shared.q, shared.q_ring, item, params.q_map, query_origin(tile));
    CUTE_NO_UNROLL
    for (Visit visit = tile.first_step(); tile.walk.has(visit); visit = tile.step_after(visit)) {
      const unsigned stage = shared.k_ring.stage(step);
      uint64_t* barrier = shared.k_ring.acquire(step++).arrive_expecting(kBytes);
      load_async(shared.k[stage], params.k_map, key_origin(tile, visit), barrier);
      if constexpr (kConfig.is_int8()) {
        const Origin group{0, 0, first_tile + (visit.tile & -kConfig.kCentres)};
        load_async(shared.centres[stage], params.centre_map, group, barrier);
      }
    }
    index = WorkQueue::draw(params.schedule, index);
  }
}

// One warp loads V, whose tiles lie in scratch just as they must in shared memory.
template <QuantizedForwardConfig kConfig>
CUTE_DEVICE void produce_values(const QuantizedForwardParams& params,
                                QuantizedShared<kConfig>& shared) {
  constexpr int kBytes = sizeof(shared.v[0]);
  unsigned item = 0, step = 0;
  for (Work work; work = shared.queue.pop(item++), !WorkQueue::is_end(work);) {
    const QueryTile<kConfig, false> tile(params, work);
    const uint8_t* first = params.quantized.value_tile(params.first_key_tile(tile));
    CUTE_NO_UNROLL
    for (Visit visit = tile.first_step(); tile.walk.has(visit); visit = tile.step_after(visit)) {
      if (elect_one_sync()) {
        SM90_BULK_COPY_G2S::copy(first + int64_t{visit.tile} * kBytes,
                                 shared.v_ring.acquire(step).arrive_expecting(kBytes),
                                 &shared.v[shared.v_ring.stage(step)], kBytes);
      }
      __syncwarp();
      ++step;
    }
  }
}

}  // namespace cute_attn::sm90
