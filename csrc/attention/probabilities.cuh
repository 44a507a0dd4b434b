// The backward's softmax, which it recomputes from the log-sum-exp.
#pragma once

#include "attention/softmax.cuh"

namespace cute_attn {

// Returns whether one of the queries that this lane looks at has a shift.
template <int kQueries>
CUTE_DEVICE bool finds_shift(const QueryStats<kQueries>& stats) {
  bool far = false;
  CUTE_UNROLL
  for (int first = 0; first < kQueries; first += 32) far |= stats.shift[first + lane_index()] != 0;
  return far;
}

// Replaces (query, key) scores by the probabilities that the forward gave them.
template <class Element, class Scores, int kQueries>
CUTE_DEVICE void recompute_probabilities(const Scores& scores, const QueryStats<kQueries>& stats,
                                         float scale) {
  exponentiate<Element>(
      scores, scale, any_lane(finds_shift(stats)),
      [&](int r) { return stats.shift[scores.row(r)]; },
      [&](int r) { return stats.log2_sum[scores.row(r)]; });
}

// QueryStats of which a thread has loaded what comes first, while its products are still running.
template <class Scores>
struct FetchedStats {
  const float *shift, *delta;
  bool far;
  float log2_sums[Scores::kRows];

  template <int kQueries>
  CUTE_DEVICE FetchedStats(const Scores& scores, const QueryStats<kQueries>& stats)
      : shift(stats.shift), delta(stats.delta), far(finds_shift(stats)) {
    CUTE_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) log2_sums[r] = stats.log2_sum[scores.row(r)];
  }
};

template <class Element, class Scores>
CUTE_DEVICE void recompute_probabilities(const Scores& scores, const FetchedStats<Scores>& stats,
                                         float scale) {
  exponentiate<Element>(
      scores, scale, any_lane(stats.far), [&](int r) { return stats.shift[scores.row(r)]; },
      [&](int r) { return stats.log2_sums[r]; });
}

}  // namespace cute_attn
