// Tiles of an additive mask in shared memory, for kernels that have the room. Read from global
// memory in the order of the fragments, a mask takes as long as the rest of a step at head dim 64.
#pragma once

#include "attention/score.cuh"
#include "sm90/copy.cuh"

namespace cute_attn::sm90 {

CUTE_DEVICE Origin mask_origin(const Mask& mask, const TileCoord& coord) {
  return {mask.repeat.quotient(coord.batch), coord.head, coord.first_query, coord.first_key};
}

// Scales a warp's scores, and adds its part of the tile.
template <bool kRowsAreKeys, class Scores, class Tile>
CUTE_DEVICE void add_mask_tile(const Scores& scores, float scale, Tile& tile, unsigned warp) {
  Tensor fragment = load_rows(TileView<Tile, kRowsAreKeys>{tile}, warp * kWarpRows);
  scores.scale_and_add(scale, as_matrix<kWarpgroupRows, 16>(fragment, 0, 0));
}

// A tile of the mask uses the stage and the barrier of the K or Q of the same step.
template <class Element, auto kConfig, bool kEnabled = kConfig.mask_in_shared>
struct MaskTiles {
  SwizzledTile<Element, kConfig.queries, kConfig.keys> tiles[kConfig.stages];

  CUTE_DEVICE static int bytes(const Mask& mask, const TileCoord& coord) {
    return mask.is_tileable() && coord.kind == TileKind::values ? sizeof(tiles[0]) : 0;
  }

  CUTE_DEVICE void load(unsigned stage, const Mask& mask, const TensorMap& map,
                        const TileCoord& coord, uint64_t* barrier) {
    if (!bytes(mask, coord)) return;
    load_async(tiles[stage], map, mask_origin(mask, coord), barrier);
  }

  // Returns the function by which ScoreRule::apply adds the tile.
  template <bool kRowsAreKeys, bool kGeneral>
  CUTE_DEVICE auto adder(unsigned stage, const Mask& mask, unsigned warp) {
    return [this, stage, warp, &mask](const auto& scores, float scale) {
      if (kGeneral && !mask.is_tileable()) return false;
      add_mask_tile<kRowsAreKeys>(scores, scale, tiles[stage], warp);
      return true;
    };
  }
};

template <class Element, auto kConfig>
struct MaskTiles<Element, kConfig, false> {
  CUTE_DEVICE static int bytes(const Mask&, const TileCoord&) { return 0; }
  CUTE_DEVICE void load(unsigned, const Mask&, const TensorMap&, const TileCoord&, uint64_t*) {}

  template <bool kRowsAreKeys, bool kGeneral>
  CUTE_DEVICE NoMaskTile adder(unsigned, const Mask&, unsigned) {
    return {};
  }
};

}  // namespace cute_attn::sm90
