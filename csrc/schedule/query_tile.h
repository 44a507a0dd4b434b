// The forward's unit of work: a tile of queries, and the tiles of keys that it meets.
#pragma once

#include "attention/tile_coord.h"
#include "schedule/params.h"
#include "schedule/walk.h"

namespace cute_attn {

// As the warp that holds `row` sees it. Only in a decoding variant do warps differ.
template <Geometry kGeometry, bool kGeneral>
struct QueryTile {
  static constexpr bool kHidesTiles = kGeneral || kGeometry.decodes;
  static constexpr bool kRagged = kHidesTiles || kGeometry.packed;

  Sequence sequence;
  int head, kv_head;
  int first_query;  // Row 0's, were this warp's head to fill the tile.
  int split = 0;
  bool is_spare = false;  // The group has too few heads, so the warp repeats the last in vain.
  TileWalk walk;

  CUTE_ATTN_HOST_DEVICE QueryTile(const ForwardParams& params, Work work, int row = 0)
      : sequence(params.problem.sequence<kRagged>(work.batch)),
        head(work.head),
        kv_head(params.problem.kv_head(work.head)),
        first_query(work.tile * kGeometry.queries) {
    const Problem& problem = params.problem;
    const Stacking& stacking = params.stacking;
    Range tiles;
    if constexpr (kGeometry.decodes) {
      const int level = stacking.rows.quotient(row);
      const int member = stacking.stacks.take(work.head) * stacking.heads + level;
      kv_head = work.head;
      head = kv_head * problem.group + lesser(member, problem.group - 1);
      is_spare = member >= problem.group;
      split = stacking.splits.take(work.tile);
      first_query = (work.tile - level) * stacking.rows;
      const Band& band = sequence.band;
      tiles = share_of(band.tiles_seen_by(tile_range(work.tile, stacking.rows), kGeometry.keys),
                       split, stacking.splits);
    } else {
      tiles = sequence.band.tiles_seen_by(tile_range(work.tile, kGeometry.queries), kGeometry.keys);
    }
    walk = TileWalk::along<kGeneral>(tiles, problem.mask, params.key_links, work.batch, head,
                                     work.tile);
  }

  // For a kernel that must take one step. A mask or a cache may hide NaN in any tile, so with none
  // to visit it goes past the last key.
  CUTE_ATTN_HOST_DEVICE Visit first_step() const {
    if constexpr (!kHidesTiles) return walk.first_or_masked();
    const Visit visit = walk.first();
    return walk.has(visit) ? visit
                           : Visit{tiles_in(sequence.band.columns, kGeometry.keys), TileKind::open};
  }
  CUTE_ATTN_HOST_DEVICE Visit step_after(Visit visit) const {
    return walk.before(kHidesTiles ? lesser(visit.tile, walk.tiles().end) : visit.tile);
  }

  // The queries in some of the tile's rows.
  CUTE_ATTN_HOST_DEVICE Range queries(Range rows) const {
    return sequence.band.clipped({first_query + rows.begin, first_query + rows.end});
  }

  // Only the rows before this one have results.
  CUTE_ATTN_HOST_DEVICE int live_rows() const {
    return is_spare ? 0 : sequence.band.rows - first_query;
  }

  // Row 0's place in the arrays that have a value for each query.
  CUTE_ATTN_HOST_DEVICE int64_t first_index(const Problem& problem) const {
    return problem.first_query_index(sequence, head) + first_query;
  }

  CUTE_ATTN_HOST_DEVICE Site site(Visit visit) const {
    return {sequence.batch, head, first_query, visit.tile * kGeometry.keys, visit.kind};
  }

  // The first split's softmax counts the sink.
  CUTE_ATTN_HOST_DEVICE bool has_sink(const Problem& problem) const {
    return kGeneral && problem.sinks && split == 0;
  }

  // One of the keys, or of the values; null if it does not exist.
  template <class Element>
  CUTE_ATTN_HOST_DEVICE Element* key_row(const Problem& problem, const Operand& operand,
                                         int key) const {
    if (key >= sequence.band.columns) return nullptr;
    return problem.key_lengths.row<Element>(operand, sequence.batch, kv_head, key);
  }
};

}  // namespace cute_attn
