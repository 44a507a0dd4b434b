#include "sm80/decode.h"

#include "launch/cost.h"
#include "passes/forward_setup.h"

namespace cute_attn::sm80 {
namespace {

// Each step waits for memory once, however few blocks there are, and again for an additive mask.
// Half of the wait is for the SM's own bandwidth, of which idle warps take none.
double time_of_waiting(const Job& job, const WorkEstimate& work, int warps) {
  const double steps = std::ceil(work.steps / warps) + cost::model.least_overhead;
  const double step = cost::model.time_of_a_load * (1 + std::min(work.steps / warps, 1.0)) / 2;
  return ceil_div(work.count(), job.resident_blocks()) * steps * step *
         cost::decode_slowdown(job.problem);
}

// It splits the keys until the waiting is well hidden behind the bytes.
WorkEstimate work_of(const DecodeConfig& config, const Job& job) {
  constexpr double kMargin = 1.8;
  const WorkEstimate whole = WorkEstimate::gqa_packed(job.problem, config.queries, config.keys);
  const double bytes = double(whole.count()) * whole.steps * config.keys *
                       (job.problem.dim + job.problem.dim_v) * kHalfBytes;
  auto time = [&](const WorkEstimate& work) {
    return std::max(kMargin * time_of_waiting(job, work, config.warps),
                    cost::time_of_bytes(job.card, bytes)) +
           cost::combine(job, work.gqa.splits);
  };
  WorkEstimate best = whole;
  const int most = min(job.resident_blocks() / whole.count(), whole.steps / 2);
  for (int splits = 2; splits <= most; splits += 1 + splits / 8) {
    if (time(whole.with_splits(splits)) < time(best)) best = whole.with_splits(splits);
  }
  return best;
}

}  // namespace

bool DecodeConfig::serves(const Job& job) const { return !job.problem.is_packed(); }

double DecodeConfig::cost(const Job& job) const {
  const WorkEstimate work = work_of(*this, job);
  const double products =
      work.count() * cost::work_tile(job, work, 0, cost::kForwardProducts, 2 * dim) / job.card.sms;
  // With more queries, other kernels read K and V less often.
  const double penalty = job.problem.queries > queries ? cost::kLastResort : 0;
  return penalty + cost::overlapped(products, time_of_waiting(job, work, warps)) +
         cost::combine(job, work.gqa.splits);
}

Summary DecodeConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_block_per_tile(job, plan, work_of(*this, job), /*reads_skip_list=*/false);
}

}  // namespace cute_attn::sm80
