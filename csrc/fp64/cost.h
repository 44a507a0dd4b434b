// When the fp64 kernels serve, and what they cost.
#pragma once

#include "fp64/tile.h"
#include "launch/cost.h"
#include "unfused/magnitudes.h"

namespace cute_attn::fp64 {

// On a card with slow fp64, these kernels take only the calls that split products would get wrong.
inline bool suits(const Job& job) {
  return !job.problem.is_packed() && (job.card.has_fast_fp64() || unfused::needs_fp64(job.problem));
}

// Sums the times of a kernel's walks.
class WalkCost {
 public:
  WalkCost(const Job& job, int slice) : job_(job), slice_(slice) {}

  // Each slice of a result's `columns` takes a walk of its own, whose scores are products of
  // `depth`. Those walks run side by side, unless the work is listed.
  void add(const WorkEstimate& work, int depth, int columns) {
    const int slices = ceil_div(columns, slice_);
    const double step_flop = 2.0 * work.height * work.width * (depth + slice_);
    const double mean =
        cost::time_of_flop(job_, (work.steps + cost::model.steps_of_an_fp64_walk) * step_flop);
    all_ += mean * slices * work.count();
    longest_ = std::max(longest_, mean * work.unevenness * (work.is_listed ? slices : 1));
  }

  double time() const {
    return all_ / job_.card.sms + cost::model.fp64_straggling * cost::slowness_alone(job_.variant) *
                                      longest_ * (job_.variant.threads / 32);
  }

 private:
  const Job& job_;
  int slice_;
  double all_ = 0, longest_ = 0;
};

// Products take the head dim 32 columns at a time.
constexpr int padded(int dim) { return round_up(dim, 32); }

}  // namespace cute_attn::fp64
