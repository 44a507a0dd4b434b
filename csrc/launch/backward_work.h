// Chooses how to split the walks of a backward, and estimates the time of its products.
#pragma once

#include "launch/cost.h"

namespace cute_attn::cost {

struct BackwardWork {
  WorkEstimate work;
  double time = INFINITY;  // It is the time if memory were free, but includes what splitting adds.

  // `fraction` of the heads run in one launch.
  explicit BackwardWork(const Job& job, double overhead = backward_overhead(),
                        int products = kBackwardProducts, double fraction = 1)
      : work(WorkEstimate::by_keys(job.problem, job.variant.queries, job.variant.keys)) {
    constexpr int kMostWaves = 3, kMostQuerySplits = 256;
    const Problem& problem = job.problem;
    const WorkEstimate whole = work;
    double least = INFINITY;
    auto consider = [&](int of_group, int of_queries) {
      const WorkEstimate candidate = whole.split(of_group, of_queries);
      const int splits = of_group * of_queries;
      const double mean =
          work_tile(job, candidate, overhead + (splits > 1 ? model.steps_to_add_keys : 0), products,
                    job.variant.dim + job.variant.dim_v);
      WorkEstimate launch = candidate;
      launch.heads = std::ceil(launch.heads * launch.batch * fraction), launch.batch = 1;
      const double total = all_work_tiles(job, launch, mean) / fraction + time_of_sums(job, splits);
      // Uneven tiles do not even out fully where there are few of them.
      const double stragglers = candidate.may_differ(problem, problem.mask.exists())
                                    ? model.straggling * mean * candidate.unevenness / fraction
                                    : 0;
      if (total + stragglers < least) least = total + stragglers, work = candidate, time = total;
    };
    const int most_of_queries =
        problem.is_packed() ? 1 : min(whole.steps / problem.group / 2, kMostQuerySplits);
    for (int of_group = 1; of_group <= problem.group; ++of_group) {
      if (problem.group % of_group != 0) continue;
      consider(of_group, 1);
      for (int waves = 1; waves <= kMostWaves; ++waves) {
        const int of_queries = min(
            waves * job.resident_blocks() / (fraction * whole.count() * of_group), most_of_queries);
        if (of_queries > 1) consider(of_group, of_queries);
      }
    }
  }

  // The passes clear the accumulators of dK and dV, and read them again.
  static double time_of_sums(const Job& job, int splits) {
    if (splits == 1) return 0;
    const Variant& variant = job.variant;
    const Workspace sums =
        Workspace::make(job.problem.transposed(), variant.keys, variant.dim + variant.dim_v, 0);
    const double bytes = 4.0 * sums.floats_of_a_copy() * (job.problem.deterministic ? splits : 1);
    return bytes > job.scratch_limit ? INFINITY
                                     : model.time_of_a_pass + time_of_bytes(job.card, 3 * bytes);
  }
};

}  // namespace cute_attn::cost
