// Makes the backward reproducible: the tiles of keys add to a tile of dQ in ascending order.
//
// No block waits for ever, because blocks also start on a head's tiles of keys in that order.
#pragma once

#include <cuda/atomic>

#include "schedule/params.h"
#include "schedule/walk.h"
#include "tile/numeric.cuh"

namespace cute_attn {

// Guards one warp's part of a tile of dQ. A token holds the last tile of keys that passed, plus 1.
template <bool kGeneral>
class Turnstile {
  using Token = cuda::atomic_ref<int, cuda::thread_scope_device>;

 public:
  Turnstile() = default;

  // Waits for the warp's turn. `part` tells the warps apart, in the same way in each block.
  CUTE_DEVICE Turnstile(const BackwardParams& params, const Sequence& sequence, const Site& site,
                        int tile_queries, int tile_keys, int part) {
    const Problem& problem = params.problem;
    const Workspace& workspace = params.workspace;
    if (!kGeneral || !workspace.tokens) return;
    const int query_tile = tile_of(site.first_query, tile_queries);
    const int key_tile = tile_of(site.first_key, tile_keys);
    const Range seen = sequence.band.tiles_seen_by(tile_range(query_tile, tile_queries), tile_keys);
    const auto walk = TileWalk::along<true>(seen, problem.mask, params.key_links, site.batch,
                                            site.head, query_tile);
    const Visit previous = walk.before(key_tile);
    token_ =
        workspace.tile_tokens(workspace.first_tile(problem, sequence, site.head) + query_tile) +
        part;
    passed_ = key_tile + 1;
    if (walk.has(previous)) {
      while (any_lane(Token(*token_).load(cuda::memory_order_acquire) != previous.tile + 1)) {
      }
    }
  }

  CUTE_DEVICE bool is_active() const { return kGeneral && passed_ != 0; }

  // After the warp's additions.
  CUTE_DEVICE void leave() const {
    if (!is_active()) return;
    __syncwarp();
    if (lane_index() == 0) Token(*token_).store(passed_, cuda::memory_order_release);
    __syncwarp();
  }

 private:
  int* token_ = nullptr;
  int passed_ = 0;
};

}  // namespace cute_attn
