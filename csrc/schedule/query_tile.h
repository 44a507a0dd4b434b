// The forward's work tile: a tile of one head's queries, and the tiles of keys that it visits.
#pragma once

#include <cmath>

#include "attention/call.h"
#include "attention/tile_coord.h"
#include "schedule/walk.h"

namespace cute_attn {

// What every forward needs whose work tiles are QueryTiles.
struct QueryTileParams : ForwardCall {
  Schedule schedule;
  SkipList key_skip_list;
};

template <auto kConfig, bool kGeneral>
struct QueryTile {
  static constexpr bool kMasks = kGeneral || kConfig.spec().mask != PlainMask::none;
  static constexpr bool kRagged = kGeneral || kConfig.packed;
  static constexpr bool kListed = kRagged || (kMasks && kConfig.spec().mask != PlainMask::keys);

  Sequence sequence;
  int head, kv_head;
  int first_query;
  TileWalk walk;

  template <class Params>
  CUTE_ATTN_HOST_DEVICE QueryTile(const Params& params, Work work)
      : sequence(params.problem.template sequence<kRagged>(work.batch)),
        head(work.head),
        kv_head(params.problem.kv_head(work.head)),
        first_query(work.tile * kConfig.queries),
        walk(TileWalk::along<kMasks>(
            sequence.band.tiles_seen_by(tile_range(work.tile, kConfig.queries), kConfig.keys),
            params.problem.mask, params.key_skip_list, work.batch, head, work.tile)) {}

  // These walk for a kernel that always takes one step.
  CUTE_ATTN_HOST_DEVICE Visit first_step() const {
    if constexpr (!kMasks) return walk.first_or_masked();
    return walk.first_or(ceil_div(sequence.band.columns, kConfig.keys));
  }
  CUTE_ATTN_HOST_DEVICE Visit step_after(Visit visit) const {
    return kMasks ? walk.after(visit) : walk.before(visit.tile);
  }

  // Returns the queries in these rows of the tile.
  CUTE_ATTN_HOST_DEVICE Range queries(Range rows) const {
    return sequence.band.clipped({first_query + rows.begin, first_query + rows.end});
  }

  // Only the rows before this one have results.
  CUTE_ATTN_HOST_DEVICE int live_rows() const { return sequence.band.rows - first_query; }

  // Returns row 0's index in the arrays that have a value for each query.
  CUTE_ATTN_HOST_DEVICE int64_t first_index(const Problem& problem) const {
    return problem.first_query_index(sequence, head) + first_query;
  }

  CUTE_ATTN_HOST_DEVICE TileCoord coord(Visit visit) const {
    return {sequence.batch, head, first_query, visit.tile * kConfig.keys, visit.kind};
  }

  // Returns the sink's logit, or -inf for none.
  CUTE_ATTN_HOST_DEVICE float sink(const Problem& problem) const {
    return problem.sinks ? problem.sinks[head] : -INFINITY;
  }
};

}  // namespace cute_attn
