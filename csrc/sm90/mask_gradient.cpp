#include "sm90/mask_gradient.h"

#include "launch/cost.h"
#include "passes/backward_setup.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {

bool MaskGradientConfig::serves(const Job& job) const { return job.problem.is_dense(); }

double MaskGradientConfig::cost(const Job& job) const {
  // No other block hides the start and the end of a block's terms.
  const MaskGradient gradient = passes::mask_gradient_of(job);
  const double scores = double(queries) * keys;
  const double ends = cost::model.steps_to_store_a_mask_gradient *
                      ceil_div(gradient.blocks(), job.resident_blocks()) *
                      cost::time_of_flop(job, cost::kMaskGradientProducts * scores * 2 * dim);
  return cost::mask_gradient(job, 2 * dim) + ends + cost::model.time_to_set_up_tma;
}

Report MaskGradientConfig::launches(const Job& job, Plan& plan) const {
  const passes::MaskGradientSetup setup(job, plan);
  plan.launch(job.kernel(), setup.blocks(), [dim = dim, setup](const Bindings& bind) {
    const Tensors& call = bind.call;
    const auto [q, k, v, out] = Extents(call.problem, dim, dim);
    return Params{setup.params(bind),
                  q.map(bind, call.q, queries),
                  k.map(bind, call.k, keys),
                  v.map(bind, call.v, keys),
                  out.map(bind, call.grad_out, queries),
                  mask_map(bind, queries, keys)};
  });
  return setup.finish(job, plan);
}

}  // namespace cute_attn::sm90
