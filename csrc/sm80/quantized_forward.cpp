#include "sm80/quantized_forward.h"

#include "launch/cost.h"
#include "passes/forward_setup.h"
#include "passes/quantize.h"

namespace cute_attn::sm80 {

bool QuantizedForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  return !problem.sinks && !problem.is_cached() && (packed || !problem.is_packed());
}

double QuantizedForwardConfig::cost(const Job& job) const {
  const WorkEstimate work = cost::forward_work(job);
  const double mean = cost::work_tile(job, work, cost::forward_overhead(job.problem, work),
                                      cost::kForwardProducts, 2 * dim);
  return cost::forward(job, work, cost::all_work_tiles(job, work, mean), /*prefetches=*/false) +
         passes::time_to_quantize(job);
}

Report QuantizedForwardConfig::launches(const Job& job, Plan& plan) const {
  const passes::ForwardSetup setup(job, plan, /*is_persistent=*/false);
  const passes::QuantizeSetup quantize(job, plan);
  plan.launch(job.kernel(), setup.blocks(),
              [=](const Bindings& bind) { return quantize.params(bind, setup.params(bind)); });
  return {setup.blocks()};
}

}  // namespace cute_attn::sm80
