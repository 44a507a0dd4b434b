#include "sm80/unfused.h"

#include "unfused/launches.h"

namespace cute_attn::sm80 {

bool UnfusedConfig::serves(const Job& job) const { return unfused::serves(job.problem); }

double UnfusedConfig::cost(const Job& job) const { return unfused::cost(tiling, job); }

Report UnfusedConfig::launches(const Job& job, Plan& plan) const {
  return unfused::launches(tiling, job, plan, [&](int blocks, unfused::MakeParams make_params) {
    plan.launch(job.kernel(), blocks, std::move(make_params));
  });
}

}  // namespace cute_attn::sm80
