// Who runs the backward's preprocess and postprocess, and when.
#pragma once

#include "schedule/schedule.h"
#include "schedule/workspace.h"

namespace cute_attn {

// The 16 queries that one warp pre- or postprocesses at a time. `first` is negative in a gap
// between packed sequences.
struct QueryWarpTile : WarpTile {
  static constexpr int kQueries = Workspace::kAtomRows;

  Sequence sequence;
  int64_t first_tile;  // The workspace tile at which this head of the sequence starts.

  CUTE_ATTN_HOST_DEVICE float* grad_q(const Workspace& workspace) const {
    return workspace.grad_q_rows(first_tile, first);
  }
};

// Before a head's products, the preprocess computes its softmax statistics and clears its dQ
// accumulators. After them, the postprocess rounds those into dQ. Both are bound by memory, so as
// passes of their own they leave the tensor cores idle. A persistent backward can fuse them: the
// work tiles of K/V head h divide among them the preprocess of head h + distance and the
// postprocess of head h - distance. The passes are left with the first and the last `distance`
// heads.
//
// One wait between blocks makes this safe. A block that has finished a work tile of head h
// increments finished[h], with release order. A work tile of head h starts only once finished[h -
// distance] has counted all of that head's tiles. By then that head's dQ is complete, so it may be
// postprocessed; and head h has been preprocessed, because that was the earlier head's duty.
//
// The wait cannot deadlock, however few blocks are resident. Blocks draw even their first tile from
// the tile counter, so every tile of the earlier head has been drawn by a
// block that is running, and that block in turn waits only for still earlier heads.
//
// Heads and warp tiles are counted through the whole batch, and a split of a GQA group counts as a
// K/V head.
struct PrePost {
  FastDivmod warp_tiles_per_head;
  int kv_heads, kv_heads_per_entry, warp_tiles_per_kv_head;
  int distance = 0;  // A distance of 0 leaves everything to the passes.
  int warp_tiles_per_tile = 0;
  int* finished = nullptr;  // It counts the finished work tiles of each K/V head.
  // For each packed sequence, the number of work tiles that a head has up to that sequence's end.
  const int* tile_ends = nullptr;

  // A work tile's place among those that divide one head's pre- and postprocess.
  struct Owner {
    int kv_head, tile;
    int packed_tiles = 0;  // How many there are, if packed. Only the device knows that.

    // Each block of a cluster owns a part.
    CUTE_ATTN_HOST_DEVICE constexpr Owner of_block(int rank, int cluster) const {
      return {kv_head, tile * cluster + rank, packed_tiles * cluster};
    }
  };

  static constexpr PrePost make(const Problem& problem, const Workspace& workspace, int group) {
    const int per_entry = problem.heads / group;
    const int per_head = workspace.tiles * (workspace.tile_queries / QueryWarpTile::kQueries);
    return {per_head, (problem.is_packed() ? 1 : problem.batch) * per_entry, per_entry,
            per_head * group};
  }

  // `in_flight` is how many work tiles may be drawn while one of them runs. A distance that covers
  // them makes the wait rare.
  constexpr void fuse(const Schedule& schedule, int in_flight, int cluster) {
    const int heads =
        max(ceil_div(in_flight, schedule.tiles) + schedule.bundle, schedule.tail_heads);
    if (heads >= kv_heads) return;
    distance = heads;
    warp_tiles_per_tile = ceil_div(warp_tiles_per_kv_head, schedule.tiles * cluster);
  }

  CUTE_ATTN_HOST_DEVICE constexpr int warp_tiles() const {
    return kv_heads * warp_tiles_per_kv_head;
  }
  CUTE_ATTN_HOST_DEVICE constexpr int warp_tiles_of_a_pass() const {
    return (distance ? distance : kv_heads) * warp_tiles_per_kv_head;
  }

  template <bool kPacked>
  CUTE_ATTN_HOST_DEVICE constexpr Owner owner_of(const Problem& problem, Work work) const {
    if (!kPacked) return {work.batch * kv_heads_per_entry + work.head, work.tile};
    return {work.head, (work.batch > 0 ? tile_ends[work.batch - 1] : 0) + work.tile,
            tile_ends[problem.batch - 1]};
  }

  CUTE_ATTN_HOST_DEVICE constexpr Range preprocessed_by(Owner owner) const {
    return in_head(owner.kv_head + distance, owner);
  }
  CUTE_ATTN_HOST_DEVICE constexpr Range postprocessed_by(Owner owner) const {
    return in_head(owner.kv_head - distance, owner);
  }

  template <bool kRagged>
  CUTE_ATTN_HOST_DEVICE constexpr QueryWarpTile warp_tile(const Problem& problem,
                                                          const Workspace& workspace,
                                                          int index) const {
    int query = warp_tiles_per_head.divmod(index) * QueryWarpTile::kQueries;
    const int head = problem.heads.divmod(index);
    if (kRagged && problem.is_packed()) {
      auto first_query = [&](int i) {
        return workspace.packed_tile(i, problem.query_lengths.starts[i]) * workspace.tile_queries;
      };
      index = first_where({1, problem.batch}, [&](int i) { return first_query(i) > query; }) - 1;
      query -= first_query(index);
    }
    const Sequence sequence = problem.sequence<kRagged>(index);
    return {{sequence.queries, head, query}, sequence, workspace.first_tile(sequence, head)};
  }

 private:
  CUTE_ATTN_HOST_DEVICE constexpr Range in_head(int kv_head, Owner owner) const {
    if (!Range{0, kv_heads}.contains(kv_head)) return {0, 0};
    const int first = kv_head * warp_tiles_per_kv_head;
    const Range own =
        owner.packed_tiles ? packed_warp_tiles(owner) : tile_range(owner.tile, warp_tiles_per_tile);
    return {first + min(own.begin, warp_tiles_per_kv_head),
            first + min(own.end, warp_tiles_per_kv_head)};
  }

  // The gaps between sequences add a few warp tiles. Rounding every owner's range up for them would
  // give one warp of each block a second round, so a few owners take four more and the rest none.
  CUTE_ATTN_HOST_DEVICE constexpr Range packed_warp_tiles(Owner owner) const {
    constexpr int kWarpTilesPerQueryTile = 4;
    const Range tiles = even_split({0, ceil_div(warp_tiles_per_kv_head, kWarpTilesPerQueryTile)},
                                   owner.tile, owner.packed_tiles);
    return {tiles.begin * kWarpTilesPerQueryTile, tiles.end * kWarpTilesPerQueryTile};
  }
};

}  // namespace cute_attn
