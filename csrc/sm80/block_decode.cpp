#include "sm80/block_decode.h"

#include "launch/cost.h"
#include "passes/decode_setup.h"

namespace cute_attn::sm80 {

bool BlockDecodeConfig::serves(const Job&) const { return true; }

double BlockDecodeConfig::cost(const Job& job) const {
  return cost::block_decode(job, /*prefetches=*/false) +
         cost::model.time_to_start_an_element * queries * dim;
}

Report BlockDecodeConfig::launches(const Job& job, Plan& plan) const {
  return passes::plan_decode(job, plan, job.kernel(), cost::forward_work(job),
                             {.steps_to_start = cost::model.steps_to_start_a_piece});
}

}  // namespace cute_attn::sm80
