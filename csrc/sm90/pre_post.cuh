// How the roles of a backward share a tile's chores. See schedule/pre_post.h.
//
// The consumers do what takes loads, at the end of the tile, when they have registers to spare. A
// producer warp has brought the inputs to L2 by then. Another does what nobody should wait for.
#pragma once

#include <cuda/atomic>

#include "schedule/pre_post.cuh"
#include "sm90/copy.cuh"

namespace cute_attn::sm90 {

template <class Element, auto kConfig>
class TileChores {
  static constexpr bool kPacked = kConfig.packed;
  using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

 public:
  CUTE_DEVICE TileChores(const BackwardParams& params, Work work)
      : params_(params),
        chores_(params.chores),
        share_(chores_.share_for<kPacked>(params.problem, work)) {}

  // The thread that hands out the tile, before it does.
  CUTE_DEVICE void await_earlier_head() const {
    if (share_.kv_head < chores_.distance) return;
    const Counter finished(chores_.finished[share_.kv_head - chores_.distance]);
    while (finished.load(cuda::memory_order_acquire) < params_.schedule.tiles) {
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");  // TMA will meet what warps wrote.
  }

  // A Tile of the output, or of its gradient, holds several strips.
  template <class Tile>
  CUTE_DEVICE void prefetch(const Tile& tile) const {
    const Range prepared = chores_.prepared_by(share_);
    for_each(prepared, 0, 1, [&](int index) {
      const QueryStrip at = strip(index);
      if (kPacked && (at.first < 0 || at.live_rows() <= 0)) return;
      if ((index == prepared.begin || at.first % Tile::kRows == 0) && elect_one_sync()) {
        const Origin origin = origin_in(at.span, at.head, at.first & -Tile::kRows);
        prefetch_to_l2(tile, params_.out_map, origin);
        prefetch_to_l2(tile, params_.grad_out_map, origin);
      }
      const int query = lesser(at.first + lane_index() % QueryStrip::kQueries, at.span.length - 1);
      prefetch_to_l1(params_.lse + params_.problem.first_query_index(at.sequence, at.head) + query);
    });
    const int floats = QueryStrip::kQueries * params_.workspace.dim;
    for_each(chores_.finalized_by(share_), 0, 1, [&](int index) {
      const float* grad_q = params_.workspace.grad_q + int64_t{index} * floats;
      if (elect_one_sync()) prefetch_to_l2(grad_q, floats * sizeof(float));
    });
  }

  CUTE_DEVICE void clear() const {
    for_each(chores_.prepared_by(share_), 0, 1,
             [&](int index) { clear_grad_q(params_.workspace, index); });
  }

  // One of the consumer warps.
  CUTE_DEVICE void prepare_and_finalize(int warp) const {
    constexpr int kWarps = kBackwardConsumerWarps, kColumns = lesser(kConfig.dim_v, 128);
    for_each(chores_.prepared_by(share_), warp, kWarps, [&](int index) {
      const QueryStrip at = strip(index);
      if (!kPacked || at.first >= 0) prepare_stats<Element, kColumns>(params_, at);
    });
    for_each(chores_.finalized_by(share_), kWarps - 1 - warp, kWarps, [&](int index) {
      const QueryStrip at = strip(index);
      if (!kPacked || at.first >= 0) finalize_grad_q<Element, kConfig.dim, 4>(params_, at);
    });
  }

  // Once the block has done all of the tile, and its additions to dQ have landed.
  CUTE_DEVICE void report() const {
    __syncwarp();
    if (lane_index() == 0) {
      Counter(chores_.finished[share_.kv_head]).fetch_add(1, cuda::memory_order_release);
    }
    __syncwarp();
  }

 private:
  template <class Chore>
  CUTE_DEVICE static void for_each(Range strips, int first, int step, Chore chore) {
    CUTE_NO_UNROLL
    for (int index = strips.begin + first; index < strips.end; index += step) {
      chore(index);
      __syncwarp();
    }
  }

  CUTE_DEVICE QueryStrip strip(int index) const {
    return chores_.strip<kPacked>(params_.problem, params_.workspace, index);
  }

  const BackwardParams& params_;
  const Chores& chores_;
  Chores::Share share_;
};

}  // namespace cute_attn::sm90
