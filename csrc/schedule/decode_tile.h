// A decoding kernel's work tile, as seen from one of its rows.
#pragma once

#include <cmath>

#include "attention/tile_coord.h"
#include "schedule/decode_work.h"
#include "schedule/walk.h"

namespace cute_attn {

template <auto kConfig, bool kGeneral>
struct DecodeTile {
  static constexpr bool kMasks = kGeneral || kConfig.spec().mask != PlainMask::none;

  DecodeWork work;
  Sequence sequence;
  int head;
  int first_query;  // The query of row 0, as if this row's head filled the tile.
  bool is_spare;    // The tile has no head left for this row, which stores nothing.
  TileWalk walk;

  CUTE_ATTN_HOST_DEVICE DecodeTile(const DecodeParams& params, const DecodeWork& work, int row = 0)
      : work(work) {
    const Problem& problem = params.problem;
    const int level = row >> work.log_rows;
    sequence = problem.sequence(work.batch, work.queries, work.keys);
    head = work.head + min(level, work.heads - 1);
    first_query = work.first_query - (level << work.log_rows);
    is_spare = level >= work.heads;
    walk = TileWalk::along<kMasks>(work.tiles, problem.mask, params.key_skip_list, work.batch, head,
                                   tile_of(work.first_query, kConfig.queries));
  }

  // This is for a kernel that always takes one step.
  CUTE_ATTN_HOST_DEVICE Visit first_step() const {
    return walk.first_or(ceil_div(sequence.band.columns, kConfig.keys));
  }

  // Only the rows before this one have results.
  CUTE_ATTN_HOST_DEVICE int live_rows() const {
    return is_spare ? 0 : sequence.band.rows - first_query;
  }

  CUTE_ATTN_HOST_DEVICE TileCoord coord(Visit visit) const {
    return {work.batch, head, first_query, visit.tile * kConfig.keys, visit.kind};
  }

  // Returns the sink's logit for a row of the warp, or -inf for none.
  CUTE_ATTN_HOST_DEVICE float sink(const Problem& problem, int row = 0) const {
    const int further = row % GqaPacking::kWarpRows >> work.log_rows;
    return problem.sinks ? problem.sinks[min(head + further, problem.heads - 1)] : -INFINITY;
  }

  // Returns this row of Q or of the output.
  template <class Element>
  CUTE_ATTN_HOST_DEVICE Element* query_row(const Operand& operand, int row) const {
    return operand.row<Element>(work.queries.entry, head,
                                work.queries.first_row + first_query + row);
  }

  // Keys before every query's window may lie on pages that were given away, so they are not read.
  CUTE_ATTN_HOST_DEVICE Range needed_keys() const {
    return {max(sequence.band.lower, 0), sequence.band.columns};
  }

  // Returns a row of K or V, or null if it does not exist or is not needed.
  template <class Element>
  CUTE_ATTN_HOST_DEVICE Element* key_row(const Problem& problem, const Operand& operand,
                                         int key) const {
    if (!needed_keys().contains(key)) return nullptr;
    return problem.key_lengths.row<Element>(operand, work.keys.entry, work.kv_head,
                                            work.keys.first_row + key);
  }
};

}  // namespace cute_attn
