// Tiles of an additive mask in shared memory, for kernels that have the room. Read from global
// memory in the order of the fragments, a mask takes as long as the rest of a step at head dim 64.
#pragma once

#include "attention/score.cuh"
#include "sm90/copy.cuh"

namespace cute_attn::sm90 {

// A mask's tile shares its stage, and its barrier, with the K or Q of the same step.
template <class Element, auto kConfig, bool kEnabled = kConfig.stages_mask>
struct StagedMask {
  SwizzledTile<Element, kConfig.queries, kConfig.keys> tiles[kConfig.stages];

  CUTE_DEVICE static int bytes(const Mask& mask, const Site& site) {
    return mask.is_tileable() && site.kind == TileKind::values ? sizeof(tiles[0]) : 0;
  }

  CUTE_DEVICE void load(unsigned stage, const Mask& mask, const TensorMap& map, const Site& site,
                        uint64_t* barrier) {
    if (!bytes(mask, site)) return;
    load_async(tiles[stage], map,
               {mask.repeat.quotient(site.batch), site.head, site.first_query, site.first_key},
               barrier);
  }

  // For ScoreRule::apply.
  template <bool kRowsAreKeys>
  CUTE_DEVICE auto adder(unsigned stage, const Mask& mask, unsigned warp) {
    return [this, stage, warp, &mask](const auto& scores) {
      if (!mask.is_tileable()) return false;
      using View = TileView<std::remove_extent_t<decltype(tiles)>, kRowsAreKeys>;
      Tensor fragment = load_rows(View{tiles[stage]}, warp * kWarpRows);
      scores.add(as_matrix<kWarpgroupRows, 16>(fragment, 0, 0));
      return true;
    };
  }
};

template <class Element, auto kConfig>
struct StagedMask<Element, kConfig, false> {
  CUTE_DEVICE static int bytes(const Mask&, const Site&) { return 0; }
  CUTE_DEVICE void load(unsigned, const Mask&, const TensorMap&, const Site&, uint64_t*) {}

  template <bool kRowsAreKeys>
  CUTE_DEVICE NothingStaged adder(unsigned, const Mask&, unsigned) {
    return {};
  }
};

}  // namespace cute_attn::sm90
