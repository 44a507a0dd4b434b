// The backward's memory-bound work, a strip of queries at a time, and who does it.
#pragma once

#include "schedule/schedule.h"
#include "schedule/workspace.h"

namespace cute_attn {

// The queries of one row of atoms in the workspace. `first` is negative if that is no sequence's.
struct QueryStrip : RowStrip {
  static constexpr int kQueries = Workspace::kAtomRows;

  Sequence sequence;
  int64_t first_tile;  // Of this head of the sequence.

  CUTE_ATTN_HOST_DEVICE float* grad_q(const Workspace& workspace) const {
    return workspace.grad_q_strip(first_tile, first);
  }
};

// Each strip is prepared before its head's products, and finalized after them. Two passes can do
// that, while the tensor cores idle. So a backward whose blocks live on does most of it between
// tiles: those of a K/V head share the preparing of the head `distance` after it, and the
// finalizing of the one that far before. The passes are left with the first and the last heads.
//
// A tile starts once all of that earlier head's have finished, which covers both of its needs.
// None waits for ever, because they are drawn in order. Heads and strips count through the batch.
struct Chores {
  Divisor strips_per_head;
  int kv_heads, strips_per_kv_head;
  int distance = 0;  // 0 leaves everything to the passes.
  int strips_per_tile = 0;
  int* finished = nullptr;  // For each K/V head, a count of its tiles.
  // For each packed sequence, how many tiles a head has up to its end. Those share the chores.
  const int* tile_ends = nullptr;

  // Where a tile is among those that share a head's chores.
  struct Share {
    int kv_head, tile;
    int packed_tiles = 0;  // Only the device knows how many there are.
  };

  static constexpr Chores make(const Problem& problem, const Workspace& workspace) {
    const int per_head = workspace.tiles * (workspace.tile_queries / QueryStrip::kQueries);
    return {per_head, (problem.is_packed() ? 1 : problem.batch) * problem.kv_heads(),
            per_head * problem.group};
  }

  // `in_flight` is how many tiles may be drawn while one of them runs.
  constexpr void share(const Schedule& schedule, int in_flight) {
    const int heads = greater(tiles_in(in_flight, schedule.tiles) + 1, schedule.tail_heads);
    if (heads >= kv_heads) return;
    distance = heads;
    strips_per_tile = tiles_in(strips_per_kv_head, schedule.tiles);
  }

  CUTE_ATTN_HOST_DEVICE constexpr int strips() const { return kv_heads * strips_per_kv_head; }
  CUTE_ATTN_HOST_DEVICE constexpr int strips_of_a_pass() const {
    return (distance ? distance : kv_heads) * strips_per_kv_head;
  }

  template <bool kPacked>
  CUTE_ATTN_HOST_DEVICE constexpr Share share_for(const Problem& problem, Work work) const {
    if (!kPacked) return {work.batch * problem.kv_heads() + work.head, work.tile};
    return {work.head, (work.batch > 0 ? tile_ends[work.batch - 1] : 0) + work.tile,
            tile_ends[problem.batch - 1]};
  }

  CUTE_ATTN_HOST_DEVICE constexpr Range prepared_by(Share share) const {
    return in_head(share.kv_head + distance, share);
  }
  CUTE_ATTN_HOST_DEVICE constexpr Range finalized_by(Share share) const {
    return in_head(share.kv_head - distance, share);
  }

  template <bool kRagged>
  CUTE_ATTN_HOST_DEVICE constexpr QueryStrip strip(const Problem& problem,
                                                   const Workspace& workspace, int index) const {
    int query = strips_per_head.take(index) * QueryStrip::kQueries;
    const int head = problem.heads.take(index);
    if (kRagged && problem.is_packed()) {
      auto first_query = [&](int i) {
        return workspace.packed_tile(i, problem.query_lengths.starts[i]) * workspace.tile_queries;
      };
      index = first_where({1, problem.batch}, [&](int i) { return first_query(i) > query; }) - 1;
      query -= first_query(index);
    }
    const Sequence sequence = problem.sequence<kRagged>(index);
    return {
        {sequence.queries, head, query}, sequence, workspace.first_tile(problem, sequence, head)};
  }

 private:
  CUTE_ATTN_HOST_DEVICE constexpr Range in_head(int kv_head, Share share) const {
    if (!Range{0, kv_heads}.contains(kv_head)) return {0, 0};
    const int first = kv_head * strips_per_kv_head;
    const Range own =
        share.packed_tiles ? packed_strips(share) : tile_range(share.tile, strips_per_tile);
    return {first + lesser(own.begin, strips_per_kv_head),
            first + lesser(own.end, strips_per_kv_head)};
  }

  // The gaps between sequences add a few strips. To round every share up for them would give a warp
  // of each tile a second round; so a few tiles take a whole tile of queries more.
  CUTE_ATTN_HOST_DEVICE constexpr Range packed_strips(Share share) const {
    constexpr int kStripsOfQueryTile = 4;
    const Range tiles = share_of({0, tiles_in(strips_per_kv_head, kStripsOfQueryTile)}, share.tile,
                                 share.packed_tiles);
    return {tiles.begin * kStripsOfQueryTile, tiles.end * kStripsOfQueryTile};
  }
};

}  // namespace cute_attn
