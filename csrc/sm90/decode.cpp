#include "sm90/decode.h"

#include "launch/cost.h"

namespace cute_attn::sm90 {

bool DecodeConfig::serves(const Job& job) const {
  return !is_fp8() || (job.problem.is_cached() && !job.problem.sinks);
}

double DecodeConfig::cost(const Job& job) const {
  return cost::block_decode(job, /*prefetches=*/true) + cost::model.time_to_set_up_tma;
}

Report DecodeConfig::launches(const Job& job, Plan& plan) const {
  return decode_launches(job, plan, {&ForwardCall::k, 0, job.problem.dim},
                         {&ForwardCall::v, 0, job.problem.dim_v});
}

}  // namespace cute_attn::sm90
