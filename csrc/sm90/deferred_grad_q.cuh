// The second launch of a backward that defers dQ: multiplies the dS that the first one stored by K.
//
// A tile of keys that adds to dQ sends 4 bytes for each query and dim through L2's atomics. This
// way moves 4 for each query and key, which is less where heads are wide or keys are few.
#pragma once

#include "schedule/warp_tile.cuh"
#include "sm90/backward_deferred.h"
#include "sm90/copy.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

// Returns a tile of dS in the scratch, or null if the band hides it.
template <class Element, auto kConfig>
CUTE_DEVICE Element* deferred_tile(const DeferredBackwardParams& params, const TileCoord& coord) {
  const Problem& problem = params.problem;
  const Range visited = problem.longest_band().transposed().tiles_seen_by(
      {coord.first_key, coord.first_key + kConfig.keys}, kConfig.queries);
  const int query_tile = tile_of(coord.first_query, kConfig.queries);
  if (!visited.contains(query_tile)) return nullptr;
  const unsigned index =
      params.deferred.index(problem.flat_head(coord.batch, coord.head),
                            tile_of(coord.first_key, kConfig.keys), query_tile - visited.begin);
  return reinterpret_cast<Element*>(params.deferred.data) +
         uint64_t{index} * (kConfig.keys * kConfig.queries);
}

template <class Element, auto kConfig>
struct DeferredShared {
  struct Stage {
    SwizzledTile<Element, kConfig.keys, kConfig.dim> k;
    SwizzledTile<Element, kConfig.keys, kConfig.queries> grad_scores[2];  // Each consumer has one.
  };

  static constexpr int kStages = (kConfig.spec().shared_bytes - kBarrierBytes) / sizeof(Stage);
  static_assert(kStages >= 3, "with fewer, memory's latency shows");
  static_assert(2 * kConfig.queries == DeferredScores::kGradQRows);

  Stage stages[kStages];
  Ring<kStages> ring;
  WorkQueue queue;

  CUTE_DEVICE void init() { ring.init(1, 8), queue.init(8); }

  CUTE_DEVICE static Range key_tiles(const Problem& problem, int tile, int height) {
    return problem.longest_band().tiles_seen_by(tile_range(tile, height), kConfig.keys);
  }
};

template <class Element, auto kConfig>
CUTE_DEVICE void produce_deferred(const DeferredBackwardParams& params,
                                  DeferredShared<Element, kConfig>& shared) {
  const Problem& problem = params.problem;
  unsigned count = 0;
  for (int item = 0, index = WorkQueue::first(params.schedule);;
       ++item, index = WorkQueue::draw(params.schedule, index)) {
    const Work work = shared.queue.push(item, WorkQueue::work_at<false>(params.schedule, index));
    if (WorkQueue::is_end(work)) return;
    const Range tiles = shared.key_tiles(problem, work.tile, DeferredScores::kGradQRows);
    CUTE_NO_UNROLL
    for (int key = tiles.begin * kConfig.keys; key < tiles.end * kConfig.keys;
         key += kConfig.keys, ++count) {
      auto& stage = shared.stages[shared.ring.stage(count)];
      constexpr int kBytes = sizeof(stage.grad_scores[0]);
      const Element* sources[2];
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const TileCoord coord{work.batch, work.head, (2 * work.tile + i) * kConfig.queries, key};
        sources[i] = deferred_tile<Element, kConfig>(params, coord);
      }
      uint64_t* barrier = shared.ring.acquire(count).arrive_expecting(
          sizeof(stage.k) + (bool(sources[0]) + bool(sources[1])) * kBytes);
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (sources[i]) load_once(&stage.grad_scores[i], sources[i], kBytes, barrier);
      }
      load_async(stage.k, params.k_map, {work.batch, problem.kv_head(work.head), key}, barrier);
    }
  }
}

template <class Element, auto kConfig>
CUTE_DEVICE void consume_deferred(const DeferredBackwardParams& params,
                                  DeferredShared<Element, kConfig>& shared, unsigned warp) {
  const Problem& problem = params.problem;
  const unsigned warpgroup = warp / 4;
  unsigned count = 0;
  auto pass_by = [&](int tiles) {
    CUTE_NO_UNROLL
    for (; tiles > 0; --tiles, ++count) shared.ring.wait(count), shared.ring.release(count);
  };

  for (unsigned item = 0;; ++item) {
    const Work work = shared.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const Range all = shared.key_tiles(problem, work.tile, DeferredScores::kGradQRows);
    Range own = shared.key_tiles(problem, 2 * work.tile + warpgroup, kConfig.queries);
    if (own.empty()) own = {all.end, all.end};
    Accumulator<kConfig.dim> tQrdQ;  // ((2, 2), 1, dim)
    set_zero(tQrdQ);

    pass_by(own.begin - all.begin);
    CUTE_NO_UNROLL
    for (int tile = own.begin; tile < own.end; ++tile, ++count) {
      auto& stage = shared.stages[shared.ring.stage(count)];
      shared.ring.wait(count);
      start_multiply_add(tQrdQ, operand(stage.grad_scores[warpgroup].transposed()),
                         operand(stage.k.transposed()));
      finish<0>(tQrdQ);  // The other warpgroup fills the gap, and the stage is free sooner.
      shared.ring.release(count);
    }
    pass_by(all.end - own.end);

    const int first = work.tile * DeferredScores::kGradQRows + warp * kWarpRows;
    store_warp_tile<Element>(tQrdQ, problem.scale, params.grad_q,
                             {problem.sequence<false>(work.batch).queries, work.head, first},
                             {0, problem.dim});
    __syncwarp();
  }
}

template <class Element, auto kConfig>
CUTE_DEVICE void deferred_grad_q(const DeferredBackwardParams& params, char* shared_memory) {
  auto& shared = *reinterpret_cast<DeferredShared<Element, kConfig>*>(shared_memory);
  specialize<2, 40>([&] { shared.init(); },
                    [&](unsigned warp) {
                      if (warp == 0 && elect_one_sync()) produce_deferred(params, shared);
                    },
                    [&](unsigned warp) { consume_deferred(params, shared, warp); });
}

}  // namespace cute_attn::sm90
