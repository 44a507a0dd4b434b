// How many work tiles a kernel has, and how many steps they take.
#pragma once

#include <algorithm>
#include <cmath>

#include "schedule/gqa_packing.h"
#include "schedule/schedule.h"
#include "schedule/walk_splits.h"

namespace cute_attn {

class WorkEstimate {
 public:
  Band band;  // A work tile has `height` of its rows, and a step `width` of its columns.
  int height, width;
  int batch, heads, per_head;
  GqaPacking gqa = {};
  int key_splits = 1;
  bool is_listed = false;  // The list_work pass cuts the work, so the splits are only a guess.
  WalkSplits splits = {};
  double steps;       // This is the mean over the work tiles.
  double unevenness;  // This is the length of the longest work tile over that of the mean one.

  // A work tile is a tile of queries of one head.
  static WorkEstimate by_queries(const Problem& problem, int tile_queries, int tile_keys) {
    return {problem, false, problem.heads, tile_queries, tile_keys};
  }

  // A work tile is a tile of keys, and walks the queries of its whole GQA group.
  static WorkEstimate by_keys(const Problem& problem, int tile_queries, int tile_keys) {
    WorkEstimate work(problem, true, problem.kv_heads(), tile_keys, tile_queries);
    work.steps *= problem.group;
    work.splits = {problem.group};
    return work;
  }

  // A work tile is a GQA-packed tile of queries, and one split of the keys.
  static WorkEstimate decoding(const Problem& problem, int tile_queries, int tile_keys,
                               int resident_blocks) {
    const WorkEstimate work = gqa_packed(problem, tile_queries, tile_keys);
    if (!may_split(problem)) return work;
    // A step in fp64 takes several times as long as one in 16 bits.
    const double steps_to_combine = problem.dtypes.is_fp32() ? 0.5 : 2;
    return work.with_splits(work.splits_that_fill(resident_blocks, steps_to_combine));
  }

  // The same with all of the keys.
  static WorkEstimate gqa_packed(const Problem& problem, int tile_queries, int tile_keys) {
    const GqaPacking gqa = GqaPacking::make(problem, problem.queries, tile_queries);
    WorkEstimate work(problem, false, problem.kv_heads() * gqa.packs, gqa.rows(), tile_keys);
    work.gqa = gqa;
    work.is_listed = problem.is_packed() || (problem.is_cached() && problem.batch > 1) ||
                     problem.batch_invariant;
    return work;
  }

  // The fp64 forward has no segments, so it is batch-invariant only as long as it is not split.
  static bool may_split(const Problem& problem) {
    return !(problem.batch_invariant && problem.dtypes.is_fp32());
  }

  WorkEstimate with_splits(int of_keys) const {
    WorkEstimate work = *this;
    work.key_splits = of_keys, work.per_head *= of_keys, work.steps /= of_keys;
    return work;
  }

  // Makes one work tile of all those of a head.
  WorkEstimate whole_heads() const {
    WorkEstimate work = *this;
    work.steps *= per_head, work.per_head = 1, work.unevenness = 1;
    return work;
  }

  // Splits the walks of work tiles by keys. `of_group` must divide the group.
  WorkEstimate split(int of_group, int of_queries) const {
    WorkEstimate work = *this;
    work.splits = {splits.heads / of_group, of_group, of_queries};
    work.heads *= of_group, work.per_head *= of_queries, work.steps /= of_group * of_queries;
    return work;
  }

  int count() const { return batch * heads * per_head; }

  // Returns how long so many work tiles take, in mean ones. Uneven and listed ones even out,
  // whereas equal ones come in whole waves.
  double waves(int work_tiles, int blocks) const {
    return unevenness > 1.1 || is_listed ? std::max(double(work_tiles) / blocks, unevenness)
                                         : ceil_div(work_tiles, blocks);
  }

  // Returns whether the work tiles may differ in length, which only the device may know.
  bool may_differ(const Problem& problem, bool skips_tiles) const {
    return band.is_uneven() || skips_tiles || problem.is_packed();
  }

  // The schedule's tail is sized for `tail_blocks` in flight.
  Schedule schedule(const Problem& problem, bool skips_tiles, int tail_blocks) const {
    // Under a causal mask the last queries see most keys, and the first keys are seen most.
    Schedule schedule = Schedule::make(batch, heads, per_head, may_differ(problem, skips_tiles),
                                       /*last_tile_first=*/!rows_are_keys_, tail_blocks);
    // Heads that lie side by side are better read together, unless the bias is the larger part.
    const Mask& mask = problem.mask;
    schedule.batch_inside = skips_tiles && mask.heads > mask.batches && mask.query_stride;
    return schedule;
  }

 private:
  WorkEstimate(const Problem& problem, bool rows_are_keys, int heads, int height, int width)
      : band(rows_are_keys ? problem.longest_band().transposed() : problem.longest_band()),
        height(height),
        width(width),
        batch(problem.batch),
        heads(heads),
        per_head(ceil_div(band.rows, height)),
        rows_are_keys_(rows_are_keys) {
    sample_steps();
    if (problem.is_packed()) {
      // The lengths are unknown here, but each wastes less than a tile.
      const int tokens = (rows_are_keys ? problem.key_lengths : problem.query_lengths).tokens;
      per_head = std::min(int64_t{batch} * per_head, int64_t{tokens / height + batch});
      batch = 1;
    }
  }

  void sample_steps() {
    const int samples = band.is_uneven() ? min(per_head, 16) : 1;
    auto steps_of = [&](int tile) {
      return band.tiles_seen_by(tile_range(tile, height), width).size();
    };
    int total = 0, most = steps_of(0);
    for (int i = 0; i < samples; ++i) {
      const int own = steps_of((2 * i + 1) * int64_t{per_head} / (2 * samples));
      total += own, most = max(most, own);
    }
    steps = double(total) / samples;
    unevenness = (most + 1) / (steps + 1);
  }

  // Split-KV takes as many splits as fill a few whole waves, if that pays for combining them.
  int splits_that_fill(int resident_blocks, double steps_to_combine) const {
    constexpr int kMostWaves = 4;
    const int tiles = steps + 0.5;
    auto cost = [&](int splits) {
      return int64_t{ceil_div(count() * splits, resident_blocks)} * (ceil_div(tiles, splits) + 1) +
             (splits > 1 ? steps_to_combine : 0);
    };
    int best = 1;
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int splits =
          min(waves * resident_blocks / count(), tiles / int(std::ceil(steps_to_combine)));
      if (splits > best && cost(splits) < 0.9 * cost(best)) best = splits;
    }
    return best;
  }

  bool rows_are_keys_;
};

}  // namespace cute_attn
