// Which tiles a block visits, and in what order: those that band and mask leave.
#pragma once

#include "attention/problem.h"
#include "schedule/schedule.h"
#include "schedule/skip_list.h"

namespace cute_attn {

// Walks one row of tiles, from the last to the first.
class TileWalk {
 public:
  TileWalk() = default;
  CUTE_ATTN_HOST_DEVICE constexpr TileWalk(Range tiles, const int* skip_list, TileKind unlisted)
      : tiles_(tiles), skip_list_(skip_list), unlisted_(unlisted) {}

  template <bool kSkips>
  CUTE_ATTN_HOST_DEVICE static constexpr TileWalk along(Range tiles, const Mask& mask,
                                                        const SkipList& skip_list, int batch,
                                                        int head, int row) {
    if (!kSkips) return {tiles, nullptr, TileKind::open};
    return {tiles, skip_list.row(mask.bits.plane(batch, head), row), mask.any_tile()};
  }

  CUTE_ATTN_HOST_DEVICE constexpr Range tiles() const { return tiles_; }
  CUTE_ATTN_HOST_DEVICE constexpr bool has(Visit visit) const { return visit.tile >= tiles_.begin; }
  CUTE_ATTN_HOST_DEVICE constexpr Visit first() const { return before(tiles_.end); }

  CUTE_ATTN_HOST_DEVICE constexpr Visit before(int tile) const {
    if (skip_list_ && tile > tiles_.begin) return Visit::decoded(skip_list_[tile - 1]);
    return {tile - 1, unlisted_};
  }

  // Returns the visit of exactly this tile. Its index is negative if the walk skips the tile.
  CUTE_ATTN_HOST_DEVICE constexpr Visit at(int tile) const {
    const Visit visit = tiles_.contains(tile) ? before(tile + 1) : Visit{-1, unlisted_};
    return visit.tile == tile ? visit : Visit{-1, unlisted_};
  }

  // Returns the first of the consecutive visited tiles that end with `tile`.
  CUTE_ATTN_HOST_DEVICE constexpr int start_of_run(int tile) const {
    if (!skip_list_) return tiles_.begin;
    while (at(tile - 1).tile >= 0) --tile;
    return tile;
  }

  // A mask may hide NaN in any tile, so a kernel that always takes one step and has none to visit
  // takes it on the tile `past` the last column. after(visit) continues such a walk.
  CUTE_ATTN_HOST_DEVICE constexpr Visit first_or(int past) const {
    const Visit visit = first();
    return has(visit) ? visit : Visit{past, TileKind::open};
  }
  CUTE_ATTN_HOST_DEVICE constexpr Visit after(Visit visit) const {
    return before(min(visit.tile, tiles_.end));
  }

  // Without a mask, that step can be on a tile that the band hides.
  CUTE_ATTN_HOST_DEVICE constexpr Visit first_or_masked() const {
    const Visit visit = first();
    return has(visit) ? visit : Visit{tiles_.begin, unlisted_};
  }

 private:
  Range tiles_;
  const int* skip_list_;
  TileKind unlisted_;
};

enum class QueryOrder {
  descending,
  // Under a causal band, a block that starts later then also starts further on, where the other
  // blocks have got to, and finds their Q and dO in L2. A skip list cannot be walked this way.
  ascending,
  // It descends, with the heads as the inner loop if they have one mask. dQ semaphores keep blocks
  // behind each other, so otherwise every block would take as long as the one that sees most.
  heads_inside,
};

// The backward's walk for one tile of keys: the tiles of queries in each of `group` heads.
template <bool kSkips, QueryOrder kOrder>
class QueryWalk {
  static constexpr bool kAscending = kOrder == QueryOrder::ascending;
  static_assert(!(kSkips && kAscending), "a skip list points backwards");

 public:
  struct Step {
    int head;
    Visit visit;
  };

  CUTE_ATTN_HOST_DEVICE constexpr QueryWalk(const Mask& mask, const SkipList& skip_list, Work keys,
                                            int group, Range tiles)
      : mask_(mask),
        skip_list_(skip_list),
        keys_(keys),
        heads_(tile_range(keys.head, tiles.empty() ? 0 : group)),
        tiles_(tiles) {}

  CUTE_ATTN_HOST_DEVICE constexpr bool has(Step step) const { return step.head < heads_.end; }
  CUTE_ATTN_HOST_DEVICE constexpr Step first() const { return first_from(heads_.begin); }

  CUTE_ATTN_HOST_DEVICE constexpr Step after(Step step) const {
    const TileWalk walk = in_head(step.head);
    if (kOrder == QueryOrder::heads_inside && (!kSkips || mask_.bits.heads <= 1)) {
      if (step.head + 1 < heads_.end) return {step.head + 1, step.visit};
      const Visit next = walk.before(step.visit.tile);
      return {walk.has(next) ? heads_.begin : heads_.end, next};
    }
    const Visit next =
        kAscending ? Visit{step.visit.tile + 1, TileKind::open} : walk.before(step.visit.tile);
    return (kAscending ? next.tile < tiles_.end : walk.has(next)) ? Step{step.head, next}
                                                                  : first_from(step.head + 1);
  }

 private:
  CUTE_ATTN_HOST_DEVICE constexpr TileWalk in_head(int head) const {
    return TileWalk::along<kSkips>(tiles_, mask_, skip_list_, keys_.batch, head, keys_.tile);
  }

  CUTE_ATTN_HOST_DEVICE constexpr Step first_from(int head) const {
    for (; kSkips && head < heads_.end; ++head) {
      const TileWalk walk = in_head(head);
      if (const Visit visit = walk.first(); walk.has(visit)) return {head, visit};
    }
    return {head, {kAscending ? tiles_.begin : tiles_.end - 1, TileKind::open}};
  }

  const Mask& mask_;
  const SkipList& skip_list_;
  Work keys_;
  Range heads_, tiles_;
};

}  // namespace cute_attn
