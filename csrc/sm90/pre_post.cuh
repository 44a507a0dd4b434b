// How the warps of a backward divide a work tile's fused pre- and postprocess. schedule/pre_post.h
// explains the protocol.
//
// The consumers do whatever needs loads, at the end of the work tile, when they have registers to
// spare. One producer warp has prefetched their inputs to L2 by then. Another clears dQ and reports
// the tile as finished, so that no consumer waits for a fence.
#pragma once

#include <cuda/atomic>

#include "schedule/pre_post.cuh"
#include "sm90/backward_loads.h"
#include "sm90/cluster.cuh"

namespace cute_attn::sm90 {

template <class Element, auto kConfig>
class FusedPrePost {
  static constexpr bool kPacked = kConfig.packed;
  static constexpr int kCluster = kConfig.spec().cluster;
  using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

 public:
  CUTE_DEVICE FusedPrePost(const BackwardLoadParams& params, Work work)
      : params_(params),
        pre_post_(params.pre_post),
        owner_(pre_post_.owner_of<kPacked>(params.problem, work)
                   .of_block(rank_in<kCluster>(), kCluster)) {}

  // The thread that draws a work tile calls this before it hands the tile out.
  CUTE_DEVICE void await_earlier_head() const {
    if (owner_.kv_head < pre_post_.distance) return;
    const Counter finished(pre_post_.finished[owner_.kv_head - pre_post_.distance]);
    while (finished.load(cuda::memory_order_acquire) < params_.schedule.tiles * kCluster) {
    }
    // TMA will read statistics, and add to accumulators, that other blocks wrote by ordinary
    // stores.
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  // A box of the output, or of its gradient, has the size of Tile and covers several warp tiles.
  template <class Tile>
  CUTE_DEVICE void prefetch(const Tile& tile) const {
    const Range preprocessed = pre_post_.preprocessed_by(owner_);
    for_each(preprocessed, 0, 1, [&](int index) {
      const QueryWarpTile at = warp_tile(index);
      if (kPacked && (at.first < 0 || at.live_rows() <= 0)) return;
      if ((index == preprocessed.begin || at.first % Tile::kRows == 0) && elect_one_sync()) {
        const Origin origin = origin_in(at.span, at.head, at.first & -Tile::kRows);
        prefetch_to_l2(tile, params_.out_map, origin);
        prefetch_to_l2(tile, params_.grad_out_map, origin);
      }
      const int query = min(at.first + lane_index() % QueryWarpTile::kQueries, at.span.length - 1);
      prefetch_to_l1(params_.lse + params_.problem.first_query_index(at.sequence, at.head) + query);
    });
    const int floats = QueryWarpTile::kQueries * params_.workspace.dim;
    for_each(pre_post_.postprocessed_by(owner_), 0, 1, [&](int index) {
      const float* grad_q = params_.workspace.grad_q + int64_t{index} * floats;
      if (elect_one_sync()) prefetch_to_l2(grad_q, floats * sizeof(float));
    });
  }

  CUTE_DEVICE void clear() const {
    for_each(pre_post_.preprocessed_by(owner_), 0, 1, [&](int index) {
      clear_accumulators(params_.workspace, index), clear_semaphores(params_.workspace, index);
    });
  }

  // Each consumer warp calls this for its part of the work.
  CUTE_DEVICE void process(int warp) const {
    constexpr int kWarps = kBackwardConsumerWarps, kColumns = min(kConfig.dim_v, 128);
    for_each(pre_post_.preprocessed_by(owner_), warp, kWarps, [&](int index) {
      const QueryWarpTile at = warp_tile(index);
      if (!kPacked || at.first >= 0) preprocess_stats<Element, kColumns>(params_, at);
    });
    for_each(pre_post_.postprocessed_by(owner_), kWarps - 1 - warp, kWarps, [&](int index) {
      const QueryWarpTile at = warp_tile(index);
      if (!kPacked || at.first >= 0)
        round_accumulators<Element, kConfig.dim, kVectorRun>(params_.workspace, at,
                                                             rounding_of_grad_q(params_));
    });
  }

  // Call this once the block has done all of the work tile, and its additions to dQ have landed.
  CUTE_DEVICE void report() const {
    __syncwarp();
    if (lane_index() == 0) {
      Counter(pre_post_.finished[owner_.kv_head]).fetch_add(1, cuda::memory_order_release);
    }
    __syncwarp();
  }

 private:
  template <class Process>
  CUTE_DEVICE static void for_each(Range warp_tiles, int first, int step, Process process_one) {
    CUTE_NO_UNROLL
    for (int index = warp_tiles.begin + first; index < warp_tiles.end; index += step) {
      process_one(index);
      __syncwarp();
    }
  }

  CUTE_DEVICE QueryWarpTile warp_tile(int index) const {
    return pre_post_.warp_tile<kPacked>(params_.problem, params_.workspace, index);
  }

  const BackwardLoadParams& params_;
  const PrePost& pre_post_;
  PrePost::Owner owner_;
};

}  // namespace cute_attn::sm90
