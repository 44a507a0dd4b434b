#include "sm80/backward.h"

#include "launch/backward_work.h"
#include "passes/backward_setup.h"

namespace cute_attn::sm80 {
namespace {

// A walk leaves out the queries that see no key, whose dQ only the preprocess would clear.
bool stores_grad_q(const BackwardConfig& config, const Job& job) {
  const Problem& problem = job.problem;
  const Band band = problem.longest_band().transposed();
  const Range visited = band.tiles_seen_by({0, config.keys}, config.queries);
  return config.all_keys ||
         (job.variant.general && problem.is_dense() && problem.keys <= config.keys &&
          visited.size() == ceil_div(problem.queries, config.queries));
}

}  // namespace

bool BackwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  if (all_keys) return problem.is_dense() && problem.keys <= keys;
  return job.variant.general || !(problem.is_packed() || problem.deterministic);
}

double BackwardConfig::cost(const Job& job) const {
  const cost::BackwardWork walks(job);
  const double busy = walks.time;
  const bool starts_early = follows_late && job.card.capability == 90;
  const double saved = starts_early ? cost::model.time_saved_by_starting_early : 0;
  if (!stores_grad_q(*this, job)) {
    // Here the warps that wait for the semaphores also fence their own additions.
    const double fences = job.problem.deterministic ? cost::model.semaphore_slowdown : 1;
    return cost::accumulating_backward(job, busy * fences) - saved;
  }
  // Such walks are mostly short, and only an SM's other blocks hide the loads of their starts.
  const double exposed = cost::model.exposed_backward_traffic *
                         std::min(cost::backward_traffic(job, 0), busy) / job.blocks_per_sm();
  // Split walks still need the postprocess, for dK and dV.
  const double postprocess = walks.work.splits.count() > 1 ? cost::model.time_of_a_pass : 0;
  return cost::storing_backward(job, busy) + exposed + postprocess - saved;
}

Report BackwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_block_per_key_tile(job, plan, /*adds_grad_q=*/!stores_grad_q(*this, job));
}

}  // namespace cute_attn::sm80
