// The tile scheduler: the order in which blocks take work tiles.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

struct Work {
  int batch, head, tile;
};

struct PackedTile {
  int batch, tile;
};

// Heads run one after another, so that the blocks in flight share a few heads' operands in L2, and
// each head starts with its longest tile. The last `tail_heads` run interleaved instead: the launch
// then ends on short tiles only, and the SMs finish together.
struct Schedule {
  FastDivmod batch, heads, tiles, tail_heads;
  bool last_tile_first;
  Range taken;  // The heads of this launch, counted through the batch.
  // Persistent blocks draw all their tiles from this counter, so tiles start in order, and a block
  // that finds no free SM holds none up. A launch finds it at 0, and leaves it so. If it is null, a
  // block takes every gridDim-th tile.
  int* tile_counter = nullptr;
  // If set, a block starts on the tile of its index, so that every block has at least one.
  bool deals_first_tiles = false;
  // So many of the leading heads run interleaved at a time; see `stagger`.
  FastDivmod bundle = 1;
  // If set, a head runs for the whole batch before the next head does, so that a bias which
  // broadcasts over the batch stays in L2.
  bool batch_inside = false;
  // Packed sequences count as one batch entry. The pack pass lists their tiles twice: sequence by
  // sequence, and longest first for the tail. Tiles past the last sequence's end fill up the lists.
  PackedTile* packed_tiles = nullptr;
  // Under a sparse mask only the device knows the longest tiles. The sort_work pass then lists each
  // head's tiles in the order to take them.
  int* sorted_tiles = nullptr;

  static constexpr Schedule make(int batch, int heads, int tiles, bool uneven, bool last_tile_first,
                                 int resident_blocks) {
    // So many waves of short tiles make up for a longest tile that starts late.
    constexpr int kTailWaves = 3;
    const int tail = uneven ? ceil_div(kTailWaves * resident_blocks, tiles) : 1;
    return {batch, heads, tiles, min(tail, batch * heads), last_tile_first, {0, batch * heads}};
  }

  // Interleaves heads throughout, so that a head's consecutive tiles start further apart in time.
  constexpr void stagger(int heads_at_a_time) {
    bundle = min(heads_at_a_time, taken.size());
    const int leading_heads = taken.size() - max(tail_heads, bundle);
    tail_heads = taken.size() - leading_heads / bundle * bundle;
  }

  constexpr Schedule only(Range some_heads) const {
    Schedule part = *this;
    part.taken = some_heads;
    part.tail_heads = min(tail_heads, some_heads.size());
    return part;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int size() const { return (taken.end - taken.begin) * tiles; }

  // Only a kernel with kListed reads the lists, and only one with kStaggers can run a staggered
  // schedule.
  template <bool kListed = false, bool kStaggers = false>
  CUTE_ATTN_HOST_DEVICE constexpr Work at(int index) const {
    const int leading_heads = taken.end - tail_heads;
    index += taken.begin * tiles;
    const int in_tail = index - leading_heads * tiles;
    const int member = kStaggers ? bundle.divmod(index) : 0;
    const int head = in_tail < 0 ? tiles.quotient(index) * (kStaggers ? int{bundle} : 1) + member
                                 : leading_heads + tail_heads.remainder(in_tail);
    const int rank = in_tail < 0 ? tiles.remainder(index) : tail_heads.quotient(in_tail);
    if (kListed && packed_tiles) {
      const PackedTile listed = packed_tiles[in_tail < 0 ? rank : tiles + rank];
      return {listed.batch, head, listed.tile};
    }
    if (kListed && sorted_tiles) return in_head(head, sorted_tiles[head * tiles + rank]);
    return in_head(head, unsorted_tile(rank));
  }

  CUTE_ATTN_HOST_DEVICE constexpr int unsorted_tile(int rank) const {
    return last_tile_first ? tiles - 1 - rank : rank;
  }

  // `head` counts through the batch, in the order in which heads run.
  CUTE_ATTN_HOST_DEVICE constexpr Work in_head(int head, int tile) const {
    if (batch_inside) return {batch.remainder(head), batch.quotient(head), tile};
    return {heads.quotient(head), heads.remainder(head), tile};
  }
};

}  // namespace cute_attn
