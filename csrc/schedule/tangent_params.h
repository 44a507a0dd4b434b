// What the tangent kernels of both families take.
#pragma once

#include "attention/tangents.h"
#include "schedule/key_tile.h"
#include "schedule/mask_gradient.h"
#include "schedule/query_tile.h"

namespace cute_attn {

// In the second order, the call's gradients receive their tangents. The workspace only numbers the
// tiles of the statistics.
struct TangentParams : KeyTileParams {
  static constexpr int kStatsTile = 64;

  Tangents tangents;
  MaskGradient mask_gradient;

  static constexpr Workspace stats_layout(const Problem& problem) {
    return Workspace::make(problem, kStatsTile, 0, 0);
  }

  // A sequence's statistics fill up its last tile, with rows that have no weight.
  CUTE_ATTN_HOST_DEVICE TangentStats* stats(const Sequence& sequence, int head) const {
    return tangents.stats + workspace.first_tile(sequence, head) * kStatsTile;
  }
};

// The rows of which a work tile has the results, from `first` on.
struct OwnRows {
  Span span;
  int head, first;
};

template <auto kConfig>
CUTE_ATTN_HOST_DEVICE OwnRows rows_of(const QueryTile<kConfig, true>& tile) {
  return {tile.sequence.queries, tile.head, tile.first_query};
}

template <auto kConfig>
CUTE_ATTN_HOST_DEVICE OwnRows rows_of(const KeyTile<kConfig, true>& tile) {
  return {tile.sequence.keys, tile.kv_head, tile.keys.begin};
}

// A tangent kernel's config derives from this, to be that of a QueryTile or a KeyTile. Nothing is
// added to atomically, so the results are always deterministic.
struct TangentWalks {
  static constexpr bool packed = false, ordered = false, all_keys = false;
  static constexpr QueryOrder query_order = QueryOrder::descending;
};

}  // namespace cute_attn
