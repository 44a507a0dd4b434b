#include "sm80/fp32_backward.h"

#include "launch/backward_work.h"
#include "passes/backward_setup.h"
#include "unfused/magnitudes.h"

namespace cute_attn::sm80 {

bool Fp32BackwardConfig::serves(const Job& job) const { return !unfused::needs_fp64(job.problem); }

double Fp32BackwardConfig::cost(const Job& job) const {
  return cost::accumulating_backward(job, cost::BackwardWork(job).time);
}

Report Fp32BackwardConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_block_per_key_tile(job, plan, /*adds_grad_q=*/true);
}

}  // namespace cute_attn::sm80
