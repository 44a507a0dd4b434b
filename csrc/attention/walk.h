// The tiles of queries that a backward block visits for its tile of keys.
#pragma once

#include "attention/problem.h"

namespace cute_attn {

// The same query tiles in each head of the K/V head's group, one head after another.
class QueryWalk {
 public:
  struct Step {
    int head, tile;
  };

  CUTE_ATTN_HOST_DEVICE constexpr QueryWalk(const Problem& problem, int kv_head, Range tiles)
      : heads_(tile_range(kv_head, tiles.empty() ? 0 : int{problem.group})), tiles_(tiles) {}

  CUTE_ATTN_HOST_DEVICE constexpr Step first() const { return {heads_.begin, tiles_.begin}; }
  CUTE_ATTN_HOST_DEVICE constexpr bool has(Step step) const { return step.head < heads_.end; }

  CUTE_ATTN_HOST_DEVICE constexpr Step after(Step step) const {
    if (step.tile + 1 < tiles_.end) return {step.head, step.tile + 1};
    return {step.head + 1, tiles_.begin};
  }

 private:
  Range heads_, tiles_;
};

}  // namespace cute_attn
