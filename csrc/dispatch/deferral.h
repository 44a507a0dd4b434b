// How many heads a backward that defers dQ takes at a time, and how long that takes.
#pragma once

#include "dispatch/strips.h"
#include "unfused/chunks.h"

namespace cute_attn {

struct Deferral {
  DeferredScores scores = {};
  int all_heads = 0, heads = 1;  // K/V heads: of the batch, and of a chunk.
  double head_elements = 0;      // Of one's dS.
  bool fits = false;

  Deferral() = default;

  // Beyond `limit` bytes, dS may take the room of the accumulators that it replaces. A lower
  // limit, as tests set, shrinks both.
  constexpr Deferral(const Geometry& geometry, const Problem& problem, const WorkEstimate& strips,
                     int blocks, int64_t limit = unfused::kScratchLimit)
      : scores(DeferredScores::make(strips.band, geometry.keys, geometry.queries)),
        all_heads(problem.batch * problem.kv_heads()),
        head_elements(double(scores.lines()) * max(scores.line, 1) * problem.group * geometry.keys *
                      geometry.queries) {
    const double share = double(limit) / unfused::kScratchLimit;
    const double room =
        (limit + share * 4 * problem.query_count() * problem.dim) / sizeof(*scores.data);
    fits = head_elements <= room;
    const int most = heads = std::clamp<double>(room / head_elements, 1, all_heads);
    if (most == all_heads) return;
    // A few less may fill the card's waves better.
    constexpr int kCandidates = 12;
    for (int fewer = most - 1; fewer > max(most - kCandidates, 0); --fewer) {
      if (waves(strips, blocks, fewer) < waves(strips, blocks, heads)) heads = fewer;
    }
  }

  constexpr int chunks() const { return ceil_div(all_heads, heads); }
  constexpr Range chunk(int index) const {
    return {index * heads, min((index + 1) * heads, all_heads)};
  }

  // Of one of the two launches, over chunks of `size` heads.
  constexpr double waves(const WorkEstimate& strips, int blocks, int size) const {
    constexpr double kWavesToLaunch = 0.1;
    const int per_head = strips.count() / all_heads;
    return summed_over_tiles(all_heads, size, [&](int count) {
      return strips.waves(count * per_head, blocks) + kWavesToLaunch;
    });
  }
};

}  // namespace cute_attn
