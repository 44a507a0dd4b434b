#include "sm80/tangent.h"

#include "passes/backward_setup.h"
#include "passes/tangent_setup.h"

namespace cute_attn::sm80 {

bool TangentConfig::serves(const Job&) const { return true; }

double TangentConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  const int dim = round_up(max(problem.dim, problem.dim_v), 64);
  return passes::time_of_tangents(job, dim) * blocks_of_a_tile(problem);
}

Report TangentConfig::launches(const Job& job, Plan& plan) const {
  plan.needs_statistics = true;
  if (pass == Pass::tangent_of_mask_gradient) {
    const passes::MaskGradientSetup setup(job, plan);
    plan.launch(job.kernel(), setup.blocks(), [setup](const Bindings& bind) {
      TangentParams params = passes::tangent_params(bind);
      params.mask_gradient = setup.params(bind).gradient;
      return params;
    });
    return setup.finish(job, plan);
  }
  const passes::TangentSetup setup(job, plan, /*is_persistent=*/false);
  const int64_t blocks = int64_t{setup.blocks()} * blocks_of_a_tile(job.problem);
  plan.launch(job.kernel(), blocks, [setup](const Bindings& bind) { return setup.params(bind); });
  return {blocks};
}

}  // namespace cute_attn::sm80
