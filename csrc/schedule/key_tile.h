// The backward's work tile: a tile of keys, and the tiles of queries that it visits.
#pragma once

#include "attention/tile_coord.h"
#include "schedule/backward_params.h"
#include "schedule/walk.h"

namespace cute_attn {

template <auto kConfig, bool kGeneral>
struct KeyTile {
  // Only such a kernel has dQ semaphores.
  static constexpr bool kOrdered = kGeneral || kConfig.ordered;
  static constexpr bool kRagged = kGeneral || kConfig.packed;
  static constexpr bool kMasks = kConfig.spec().mask != PlainMask::none;
  static constexpr bool kSkips = kGeneral || (kMasks && !kConfig.whole_heads);
  static constexpr bool kListed = kRagged || kSkips;
  static constexpr bool kSplits = !kConfig.whole_heads;
  static constexpr QueryOrder kOrder = kOrdered ? QueryOrder::heads_inside
                                       : kSkips ? QueryOrder::descending
                                                : kConfig.query_order;
  using Walk = QueryWalk<kSkips, kOrder>;
  using Step = typename Walk::Step;

  Work work;
  Sequence sequence;
  int kv_head, index;
  Range keys;
  Walk walk;

  CUTE_ATTN_HOST_DEVICE KeyTile(const KeyTileParams& params, Work work)
      : work(work),
        sequence(params.problem.sequence<kRagged>(work.batch)),
        kv_head(kSplits ? params.splits.of_group.quotient(work.head) : work.head),
        index(kSplits ? params.splits.of_queries.quotient(work.tile) : work.tile),
        keys(tile_range(index, kConfig.keys)),
        walk(params.problem.mask, params.query_skip_list, {work.batch, work.head, index},
             params.splits.heads, query_tiles(params.splits)) {}

  CUTE_ATTN_HOST_DEVICE TileCoord coord(Step step) const {
    return {work.batch, step.head, step.visit.tile * kConfig.queries, keys.begin,
            kMasks && !kSkips ? TileKind::keys : step.visit.kind};
  }

  // Returns the accumulators of dQ that this tile adds to, from a row of the step on.
  CUTE_ATTN_HOST_DEVICE float* grad_q_rows(const Workspace& workspace, const TileCoord& coord,
                                           int row = 0) const {
    const int copy = kOrdered ? workspace.copy_offset(index) : 0;
    return workspace.grad_q_rows(workspace.first_tile(sequence, coord.head) + copy,
                                 coord.first_query + row);
  }

  // A list of packed tiles may name one that has no keys, and so no accumulators.
  CUTE_ATTN_HOST_DEVICE bool is_split(const KeyTileParams& params) const {
    return kSplits && params.key_workspace.grad_q &&
           (!kRagged || keys.begin < sequence.band.columns);
  }

  // Returns those of dK, from a row of the tile on. dV's follow after dK's columns.
  CUTE_ATTN_HOST_DEVICE float* grad_k_rows(const KeyTileParams& params, int row = 0) const {
    const Workspace& workspace = params.key_workspace;
    const FastDivmod& of_queries = params.splits.of_queries;
    const int split = work.head * of_queries + of_queries.remainder(work.tile);
    return workspace.grad_q_rows(
        workspace.first_tile(sequence.transposed(), kv_head) + workspace.copy_offset(split),
        keys.begin + row);
  }
  static constexpr int kGradVOffset = Workspace::atom_offset(0, kConfig.dim, 0);

 private:
  CUTE_ATTN_HOST_DEVICE Range query_tiles(const WalkSplits& splits) const {
    // A variant that stores dQ from one tile of keys also visits the queries that need their zeros.
    const Range seen = kConfig.all_keys
                           ? Range{0, ceil_div(sequence.band.rows, kConfig.queries)}
                           : sequence.band.transposed().tiles_seen_by(keys, kConfig.queries);
    return kSplits ? splits.of(seen, splits.of_queries.remainder(work.tile)) : seen;
  }
};

}  // namespace cute_attn
