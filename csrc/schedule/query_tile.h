// The forward's work tile: a tile of queries, and the tiles of keys that it visits.
#pragma once

#include <cmath>

#include "attention/call.h"
#include "attention/tile_coord.h"
#include "schedule/gqa_packing.h"
#include "schedule/walk.h"

namespace cute_attn {

// The results of each split of the keys.
struct Partials {
  float* out;     // (split, query, dim_v)
  SplitLse* lse;  // (split, query)
};

// What every forward needs whose work tiles are QueryTiles.
struct QueryTileParams : ForwardCall {
  Schedule schedule;
  SkipList key_skip_list;
  GqaPacking gqa;
  Partials partials;
};

// The tile as seen from `row`. Rows differ only under GQA packing.
template <auto kConfig, bool kGeneral>
struct QueryTile {
  static constexpr bool kMasks = kGeneral || kConfig.spec().key_mask;
  static constexpr bool kHidesTiles = kMasks || kConfig.decodes;
  static constexpr bool kRagged = kGeneral || kConfig.decodes || kConfig.packed;

  Sequence sequence;
  int head, kv_head;
  int first_query;  // The query of row 0, as if this row's head filled the tile.
  int split = 0;
  // The group has no head left for this row, which stores nothing.
  bool is_spare = false;
  TileWalk walk;

  CUTE_ATTN_HOST_DEVICE QueryTile(const QueryTileParams& params, Work work, int row = 0)
      : sequence(params.problem.sequence<kRagged>(work.batch)),
        head(work.head),
        kv_head(params.problem.kv_head(work.head)),
        first_query(work.tile * kConfig.queries) {
    const Problem& problem = params.problem;
    const GqaPacking& gqa = params.gqa;
    Range tiles;
    if constexpr (kConfig.decodes) {
      const int level = gqa.rows.quotient(row);
      const int member = gqa.packs.divmod(work.head) * gqa.heads + level;
      kv_head = work.head;
      head = kv_head * problem.group + min(member, problem.group - 1);
      is_spare = member >= problem.group;
      split = gqa.splits.divmod(work.tile);
      first_query = (work.tile - level) * gqa.rows;
      const Band& band = sequence.band;
      tiles = even_split(band.tiles_seen_by(tile_range(work.tile, gqa.rows), kConfig.keys), split,
                         gqa.splits);
    } else {
      tiles = sequence.band.tiles_seen_by(tile_range(work.tile, kConfig.queries), kConfig.keys);
    }
    walk = TileWalk::along<kMasks>(tiles, problem.mask, params.key_skip_list, work.batch, head,
                                   work.tile);
  }

  // Returns the first visit for a kernel that always takes one step. A mask or a cache may hide NaN
  // in any tile, so if there is none to visit, that step lies past the last key.
  CUTE_ATTN_HOST_DEVICE Visit first_step() const {
    if constexpr (!kHidesTiles) return walk.first_or_masked();
    const Visit visit = walk.first();
    return walk.has(visit) ? visit
                           : Visit{ceil_div(sequence.band.columns, kConfig.keys), TileKind::open};
  }
  CUTE_ATTN_HOST_DEVICE Visit step_after(Visit visit) const {
    return walk.before(kHidesTiles ? min(visit.tile, walk.tiles().end) : visit.tile);
  }

  // Returns the queries in these rows of the tile.
  CUTE_ATTN_HOST_DEVICE Range queries(Range rows) const {
    return sequence.band.clipped({first_query + rows.begin, first_query + rows.end});
  }

  // Only the rows before this one have results.
  CUTE_ATTN_HOST_DEVICE int live_rows() const {
    return is_spare ? 0 : sequence.band.rows - first_query;
  }

  // Returns row 0's index in the arrays that have a value for each query.
  CUTE_ATTN_HOST_DEVICE int64_t first_index(const Problem& problem) const {
    return problem.first_query_index(sequence, head) + first_query;
  }

  CUTE_ATTN_HOST_DEVICE TileCoord coord(Visit visit) const {
    return {sequence.batch, head, first_query, visit.tile * kConfig.keys, visit.kind};
  }

  // Returns the sink's logit for a row of the warp, or -inf for none. Under split-KV, only the
  // first split counts it.
  CUTE_ATTN_HOST_DEVICE float sink(const QueryTileParams& params, int row = 0) const {
    const Problem& problem = params.problem;
    const int further = params.gqa.rows.quotient(row % GqaPacking::kWarpRows);
    const int own = kConfig.decodes ? min(head + further, problem.heads - 1) : head;
    return problem.sinks && split == 0 ? problem.sinks[own] : -INFINITY;
  }

  // Returns a row of K or V, or null if it does not exist.
  template <class Element>
  CUTE_ATTN_HOST_DEVICE Element* key_row(const Problem& problem, const Operand& operand,
                                         int key) const {
    if (key >= sequence.band.columns) return nullptr;
    return problem.key_lengths.row<Element>(operand, sequence.batch, kv_head, key);
  }
};

}  // namespace cute_attn
