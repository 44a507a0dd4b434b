// A pass as strips of tiles. A block takes one strip at a time: a tile of queries in the forward,
// of keys in the backward.
#pragma once

#include <algorithm>

#include "dispatch/card.h"
#include "dispatch/variants.h"

namespace cute_attn {

struct Strips {
  Band band;  // Its rows are the strips'.
  int height, width;
  int batch, heads, per_head;
  Stacking stacking = {};
  double steps;  // Of the mean strip.

  constexpr Strips(const Variant& variant, const Problem& problem, const Card& card) {
    const Geometry& geometry = variant.geometry;
    const bool by_keys = variant.pass == Pass::backward;
    if (geometry.decodes) stacking = Stacking::make(problem, geometry.queries);
    band = by_keys ? problem.longest_band().transposed() : problem.longest_band();
    height = by_keys ? geometry.keys : geometry.queries / stacking.heads;
    width = by_keys ? geometry.queries : geometry.keys;
    batch = problem.batch;
    heads = by_keys || geometry.decodes ? problem.kv_heads() * stacking.stacks : int{problem.heads};
    per_head = tiles_in(band.rows, height);
    steps = mean_tiles() * (by_keys ? int{problem.group} : 1);
    if (geometry.whole_heads) steps *= per_head, per_head = 1;
    if (problem.is_packed()) {
      // The lengths are unknown here, but each wastes less than a tile.
      const int tokens = (by_keys ? problem.key_lengths : problem.query_lengths).tokens;
      per_head = std::min(int64_t{batch} * per_head, int64_t{tokens / height + batch});
      batch = 1;
    }
    if (geometry.decodes) split_keys(card.sms * variant.blocks_per_sm);
  }

  constexpr int count() const { return batch * heads * per_head; }

 private:
  // From a sample, evenly spread.
  constexpr double mean_tiles() const {
    const int samples = band.is_uneven() ? lesser(per_head, 16) : 1;
    double total = 0;
    for (int i = 0; i < samples; ++i) {
      const int strip = (2 * i + 1) * int64_t{per_head} / (2 * samples);
      total += band.tiles_seen_by(tile_range(strip, height), width).size();
    }
    return total / samples;
  }

  // Into as many parts as fill a few whole waves, if that pays for combining them.
  constexpr void split_keys(int resident_blocks) {
    constexpr int kMostWaves = 4, kStepsToCombine = 2;
    const int tiles = steps + 0.5;
    auto cost = [&](int splits) {
      return int64_t{tiles_in(count() * splits, resident_blocks)} * (tiles_in(tiles, splits) + 1) +
             (splits > 1 ? kStepsToCombine : 0);
    };
    int best = 1;
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int splits = lesser(waves * resident_blocks / count(), tiles / 2);
      if (splits > best && cost(splits) < 0.9 * cost(best)) best = splits;
    }
    stacking.splits = best;
    per_head *= best;
    steps /= best;
  }
};

}  // namespace cute_attn
