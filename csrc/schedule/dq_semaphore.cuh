// Makes dQ deterministic: the tiles of keys add to a tile of dQ in ascending order.
//
// Each warp's rows of a dQ tile have a semaphore, which the preprocess clears. It holds 1 + the
// index of the last tile of keys that has added to those rows. A warp finds its predecessor, the
// nearest earlier tile of keys that band and mask leave visible, and spins until the semaphore
// names it. It then adds its term, waits for the addition to reach global memory, and stores its
// own index with release order.
//
// Blocks that start together wait in a chain. The plan shortens that by staggering the schedule,
// and where heads are few by copies of the accumulators: tile i then follows tile i - copies.
//
// The wait cannot deadlock, because a head's tiles of keys also start in ascending order: by block
// index where each has a block, and from the tile counter where blocks are persistent. A warp's
// predecessor is therefore running or done.
#pragma once

#include <cuda/atomic>

#include "schedule/key_tile.h"
#include "tile/numeric.cuh"

namespace cute_attn {

template <bool kOrdered>
class DqSemaphore {
  using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

 public:
  DqSemaphore() = default;

  // Finds the predecessor. `warp` must name the same rows of the tile in every block.
  template <auto kConfig, bool kGeneral>
  CUTE_DEVICE DqSemaphore(const KeyTileParams& params, const KeyTile<kConfig, kGeneral>& tile,
                          const TileCoord& coord, int warp) {
    const Sequence& sequence = tile.sequence;
    const Problem& problem = params.problem;
    const Workspace& workspace = params.workspace;
    if (!kOrdered || !workspace.semaphores) return;
    const int query_tile = tile_of(coord.first_query, kConfig.queries), key_tile = tile.index;
    const Range seen =
        sequence.band.tiles_seen_by(tile_range(query_tile, kConfig.queries), kConfig.keys);
    const auto walk = TileWalk::along<kGeneral>(seen, problem.mask, params.key_skip_list,
                                                coord.batch, coord.head, query_tile);
    Visit previous = walk.before(key_tile - workspace.copies + 1);
    while (kGeneral && walk.has(previous) &&
           workspace.copies.remainder(key_tile - previous.tile) != 0) {
      previous = walk.before(previous.tile);
    }
    flag_ = workspace.tile_semaphores(workspace.first_tile(sequence, coord.head) +
                                      workspace.copy_offset(key_tile) + query_tile) +
            warp;
    released_value_ = key_tile + 1;
    awaited_value_ = walk.has(previous) ? previous.tile + 1 : 0;
  }

  // Returns whether the predecessor has added its term. Once it has, this takes no time.
  CUTE_DEVICE bool try_acquire() {
    if (!kOrdered || awaited_value_ == 0) return true;
    if (any_lane(Flag(*flag_).load(cuda::memory_order_acquire) != awaited_value_)) return false;
    awaited_value_ = 0;
    return true;
  }

  CUTE_DEVICE void acquire() {
    while (!try_acquire()) {
    }
  }

  CUTE_DEVICE bool is_active() const { return kOrdered && released_value_ != 0; }

  // Call this once the warp's additions have reached global memory. Even then a relaxed store would
  // not do, because the next block's additions could overtake them.
  CUTE_DEVICE void release() const {
    if (!is_active()) return;
    __syncwarp();
    if (lane_index() == 0) release_as_thread();
    __syncwarp();
  }

  // Any thread of the block may do it for the warp, after a barrier.
  CUTE_DEVICE void release_as_thread() const {
    Flag(*flag_).store(released_value_, cuda::memory_order_release);
  }

 private:
  int* flag_ = nullptr;
  int awaited_value_ = 0, released_value_ = 0;
};

}  // namespace cute_attn
