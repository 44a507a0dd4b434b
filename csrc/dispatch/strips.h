// A pass as strips of tiles. A block takes one strip at a time: a tile of queries in the forward,
// of keys in the backward.
#pragma once

#include <algorithm>

#include "dispatch/card.h"
#include "dispatch/variants.h"

namespace cute_attn {

struct WorkEstimate {
  Band band;  // Its rows are the strips'.
  int height, width;
  int batch, heads, per_head;
  GqaPacking gqa = {};
  double steps;       // Of the mean strip.
  double unevenness;  // The longest strip over that one.

  constexpr WorkEstimate(const Variant& variant, const Problem& problem, const Card& card)
      : WorkEstimate(variant.geometry, variant.pass == Pass::backward, problem,
                     card.sms * variant.blocks_per_sm) {}

  // Those of the second launch of a backward that defers dQ.
  static constexpr WorkEstimate of_grad_q(const Variant& variant, const Problem& problem) {
    return {
        {.queries = DeferredScores::kGradQRows, .keys = variant.geometry.keys}, false, problem, 0};
  }

  constexpr WorkEstimate(const Geometry& geometry, bool by_keys, const Problem& problem,
                         int resident_blocks) {
    if (geometry.decodes) gqa = GqaPacking::make(problem, geometry.queries);
    band = by_keys ? problem.longest_band().transposed() : problem.longest_band();
    height = by_keys ? geometry.keys : geometry.queries / gqa.heads;
    width = by_keys ? geometry.queries : geometry.keys;
    batch = problem.batch;
    heads = by_keys || geometry.decodes ? problem.kv_heads() * gqa.packs : int{problem.heads};
    per_head = ceil_div(band.rows, height);
    sample_steps();
    if (by_keys) steps *= problem.group;
    if (geometry.whole_heads) steps *= per_head, per_head = 1, unevenness = 1;
    if (problem.is_packed()) {
      // The lengths are unknown here, but each wastes less than a tile.
      const int tokens = (by_keys ? problem.key_lengths : problem.query_lengths).tokens;
      per_head = std::min(int64_t{batch} * per_head, int64_t{tokens / height + batch});
      batch = 1;
    }
    if (geometry.decodes) split_keys(resident_blocks);
  }

  constexpr int count() const { return batch * heads * per_head; }

  // How long so many take, in mean strips. Uneven ones even out; equal ones come in whole waves.
  constexpr double waves(int strips, int blocks) const {
    return unevenness > 1.1 ? std::max(double(strips) / blocks, unevenness)
                            : ceil_div(strips, blocks);
  }

 private:
  constexpr void sample_steps() {
    const int samples = band.is_uneven() ? min(per_head, 16) : 1;
    auto steps_of = [&](int strip) {
      return band.tiles_seen_by(tile_range(strip, height), width).size();
    };
    int total = 0, most = steps_of(0);
    for (int i = 0; i < samples; ++i) {
      const int own = steps_of((2 * i + 1) * int64_t{per_head} / (2 * samples));
      total += own, most = max(most, own);
    }
    steps = double(total) / samples;
    unevenness = (most + 1) / (steps + 1);
  }

  // Into as many parts as fill a few whole waves, if that pays for combining them.
  constexpr void split_keys(int resident_blocks) {
    constexpr int kMostWaves = 4, kStepsToCombine = 2;
    const int tiles = steps + 0.5;
    auto cost = [&](int splits) {
      return int64_t{ceil_div(count() * splits, resident_blocks)} * (ceil_div(tiles, splits) + 1) +
             (splits > 1 ? kStepsToCombine : 0);
    };
    int best = 1;
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int splits = min(waves * resident_blocks / count(), tiles / 2);
      if (splits > best && cost(splits) < 0.9 * cost(best)) best = splits;
    }
    gqa.splits = best;
    per_head *= best;
    steps /= best;
  }
};

}  // namespace cute_attn
