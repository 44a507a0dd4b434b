#include "sm90/latent_decode.h"

#include "launch/cost.h"

namespace cute_attn::sm90 {

bool LatentDecodeConfig::serves(const Job& job) const {
  return job.problem.value_is_in_key && job.problem.dim > half;
}

double LatentDecodeConfig::cost(const Job& job) const {
  return cost::block_decode(job, /*prefetches=*/true) + cost::model.time_to_set_up_tma;
}

Report LatentDecodeConfig::launches(const Job& job, Plan& plan) const {
  return decode_launches(job, plan, {&ForwardCall::k, half, job.problem.dim - half},
                         {&ForwardCall::k, 0, half});
}

}  // namespace cute_attn::sm90
