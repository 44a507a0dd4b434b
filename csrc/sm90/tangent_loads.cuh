// The tangent kernel's buffers, and the producer that fills them.
#pragma once

#include "sm90/copy.cuh"
#include "sm90/tangent.h"

namespace cute_attn::sm90 {

template <class Element, int kRows, int kDim>
struct WithTangent {
  SwizzledTile<Element, kRows, kDim> primal, tangent;

  CUTE_DEVICE void load(const TmaTangentParams::Maps& maps, Origin at, uint64_t* barrier) {
    load_async(primal, maps.primal, at, barrier), load_async(tangent, maps.tangent, at, barrier);
  }
};

// The side that a work tile owns has one buffer, and the side that it walks has stages.
template <class Element, TangentConfig kConfig>
struct TangentShared {
  static constexpr bool kOwnsKeys = kConfig.spec().owns_keys();
  static constexpr int kQueryStages = kOwnsKeys ? kConfig.stages : 1;
  static constexpr int kKeyStages = kOwnsKeys ? 1 : kConfig.stages;
  using GradOut = SwizzledTile<Element, kConfig.queries, kConfig.dim>;

  WithTangent<Element, kConfig.queries, kConfig.dim> q[kQueryStages];
  WithTangent<Element, kConfig.keys, kConfig.dim> k[kKeyStages], v[kKeyStages];
  array<GradOut, kConfig.second_order ? kQueryStages : 0> grad_out;
  array<array<TangentStats, kConfig.queries>, kOwnsKeys ? kQueryStages : 0> stats;

  WorkQueue queue;
  Ring<1> own_ring;
  Ring<kConfig.stages> score_ring;  // It guards the walked side's Q or K.
  Ring<kConfig.stages> value_ring;  // It guards its V, or its dO and statistics.

  CUTE_DEVICE void init() {
    queue.init(4 * kConfig.kConsumers);
    own_ring.init(1, 4 * kConfig.kConsumers);
    score_ring.init(1, 4 * kConfig.kConsumers);
    value_ring.init(1, 4 * kConfig.kConsumers * (kOwnsKeys ? 32 : 1));
  }
};

template <TangentConfig kConfig>
using TangentTile =
    conditional_t<kConfig.spec().owns_keys(), KeyTile<kConfig, true>, QueryTile<kConfig, true>>;

// One thread draws the work tiles, and loads their operands.
template <TangentConfig kConfig, class Shared>
CUTE_DEVICE void produce(const TmaTangentParams& params, Shared& shared) {
  constexpr int kGradBytes = kConfig.second_order * sizeof(typename Shared::GradOut);
  unsigned step = 0;
  for (int item = 0, index = WorkQueue::first(params.schedule);; ++item) {
    const Work work = shared.queue.push(item, WorkQueue::work_at<true>(params.schedule, index));
    if (WorkQueue::is_end(work)) return;
    const TangentTile<kConfig> tile(params, work);
    const OwnRows rows = rows_of(tile);
    const Origin own = origin_in(rows.span, rows.head, rows.first);
    if constexpr (Shared::kOwnsKeys) {
      uint64_t* barrier =
          shared.own_ring.acquire(item).arrive_expecting(sizeof(shared.k) + sizeof(shared.v));
      shared.k[0].load(params.k_maps, own, barrier), shared.v[0].load(params.v_maps, own, barrier);
    } else {
      uint64_t* barrier =
          shared.own_ring.acquire(item).arrive_expecting(sizeof(shared.q) + kGradBytes);
      shared.q[0].load(params.q_maps, own, barrier);
      if constexpr (kConfig.second_order)
        load_async(shared.grad_out[0], params.grad_out_map, own, barrier);
    }

    CUTE_NO_UNROLL
    for (auto visit = tile.walk.first(); tile.walk.has(visit);
         visit = tile.walk.after(visit), ++step) {
      const TileCoord coord = tile.coord(visit);
      const unsigned stage = shared.score_ring.stage(step);
      auto acquire = [&](auto& ring, int bytes) {
        return ring.acquire(step).arrive_expecting(bytes);
      };
      if constexpr (Shared::kOwnsKeys) {
        const Origin at = origin_in(tile.sequence.queries, coord.head, coord.first_query);
        shared.q[stage].load(params.q_maps, at, acquire(shared.score_ring, sizeof(shared.q[0])));
        uint64_t* barrier = acquire(shared.value_ring, kGradBytes + sizeof(shared.stats[0]));
        load_async(shared.grad_out[stage], params.grad_out_map, at, barrier);
        SM90_BULK_COPY_G2S::copy(params.stats(tile.sequence, coord.head) + coord.first_query,
                                 barrier, &shared.stats[stage], sizeof(shared.stats[0]));
      } else {
        const Origin at = origin_in(tile.sequence.keys, tile.kv_head, coord.first_key);
        shared.k[stage].load(params.k_maps, at, acquire(shared.score_ring, sizeof(shared.k[0])));
        shared.v[stage].load(params.v_maps, at, acquire(shared.value_ring, sizeof(shared.v[0])));
      }
    }
    index = WorkQueue::draw(params.schedule, index);
  }
}

}  // namespace cute_attn::sm90
