#include "sm80/fp32_mask_gradient.h"

#include "launch/cost.h"
#include "passes/backward_setup.h"

namespace cute_attn::sm80 {

bool Fp32MaskGradientConfig::serves(const Job&) const { return true; }

double Fp32MaskGradientConfig::cost(const Job& job) const {
  const auto work = WorkEstimate::by_queries(job.problem, queries, keys);
  return cost::all_work_tiles(job, work,
                              cost::work_tile(job, work, 0, cost::kMaskGradientProducts, 2 * dim));
}

Report Fp32MaskGradientConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_mask_gradient(job, plan);
}

}  // namespace cute_attn::sm80
