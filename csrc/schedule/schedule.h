// The order in which blocks take tiles.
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
  Divisor batch, heads, tiles, tail_heads;
  bool last_tile_first;
  Range taken;  // The heads of this launch, counted through the batch.
  // Blocks that outlive a tile draw further ones from this counter, which starts at 0 and belongs
  // to one launch. Without it they take every gridDim-th.
  int* tickets = nullptr;
  // Even a block's first tile is drawn. Tiles then start in order, however few blocks are resident.
  bool strictly_ordered = false;
  // A head runs for the whole batch before the next: for a bias that the batch shares.
  bool batch_inside = false;
  // Packed sequences count as one batch entry, whose tiles the pack pass lists twice: sequence by
  // sequence, and longest first for the tail. Tiles past a sequence's end fill up the lists.
  PackedTile* packed_tiles = nullptr;

  static constexpr Schedule make(int batch, int heads, int tiles, bool uneven, bool last_tile_first,
                                 int resident_blocks) {
    // Enough short tiles to level a longest tile's head start.
    constexpr int kTailWaves = 3;
    const int tail = uneven ? tiles_in(kTailWaves * resident_blocks, tiles) : 1;
    return {batch, heads, tiles, lesser(tail, batch * heads), last_tile_first, {0, batch * heads}};
  }

  constexpr Schedule only(Range some_heads) const {
    Schedule part = *this;
    part.taken = some_heads;
    part.tail_heads = lesser(tail_heads, some_heads.size());
    return part;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int size() const { return (taken.end - taken.begin) * tiles; }

  template <bool kRagged = false>
  CUTE_ATTN_HOST_DEVICE constexpr Work at(int index) const {
    const int leading_heads = taken.end - tail_heads;
    index += taken.begin * tiles;
    const int in_tail = index - leading_heads * tiles;
    const int head =
        in_tail < 0 ? tiles.quotient(index) : leading_heads + tail_heads.remainder(in_tail);
    const int rank = in_tail < 0 ? tiles.remainder(index) : tail_heads.quotient(in_tail);
    if (kRagged && packed_tiles) {
      const PackedTile listed = packed_tiles[in_tail < 0 ? rank : tiles + rank];
      return {listed.batch, head, listed.tile};
    }
    const int tile = last_tile_first ? tiles - 1 - rank : rank;
    if (batch_inside) return {batch.remainder(head), batch.quotient(head), tile};
    return {heads.quotient(head), heads.remainder(head), tile};
  }
};

}  // namespace cute_attn
