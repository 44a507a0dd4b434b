#include "sm90/tangent.h"

#include "passes/tangent_setup.h"
#include "sm90/backward_loads.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {
namespace {

TmaTangentParams with_tensor_maps(const TangentConfig& config, const Bindings& bind,
                                  const TangentParams& params) {
  const auto [q, k, v, out] = Extents(params.problem, config.dim, config.dim);
  auto maps = [&](const Extent& extent, const Operand& primal, const Operand& tangent, int rows) {
    return TmaTangentParams::Maps{extent.map(bind, primal, rows), extent.map(bind, tangent, rows)};
  };
  return {params, maps(q, params.q, params.tangents.q, config.queries),
          maps(k, params.k, params.tangents.k, config.keys),
          maps(v, params.v, params.tangents.v, config.keys),
          config.second_order ? out.map(bind, params.grad_out, config.queries) : TensorMap{}};
}

}  // namespace

bool TangentConfig::serves(const Job& job) const {
  return second_order == job.problem.is_second_order;
}

double TangentConfig::cost(const Job& job) const { return passes::time_of_tangents(job, dim); }

Report TangentConfig::launches(const Job& job, Plan& plan) const {
  const passes::TangentSetup setup(job, plan, /*is_persistent=*/true, kVectorRun);
  plan.needs_statistics = second_order;
  plan.launch(job.kernel(), setup.blocks(), [config = *this, setup](const Bindings& bind) {
    return with_tensor_maps(config, bind, setup.params(bind));
  });
  setup.postprocess(job, plan);
  return {setup.blocks()};
}

}  // namespace cute_attn::sm90
