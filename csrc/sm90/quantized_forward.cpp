#include "sm90/quantized_forward.h"

#include "passes/forward_setup.h"
#include "passes/quantize.h"
#include "sm90/cost.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {
namespace {

QuantizedForwardParams with_tensor_maps(const QuantizedForwardConfig& config, const Bindings& bind,
                                        const QuantizedParams& params, float* sums) {
  const Quantized& quantized = params.quantized;
  Problem in_bytes = params.problem;
  in_bytes.dtypes = Dtype::e4m3, in_bytes.dim = quantized.dim;
  const Extents extents(in_bytes, config.dim, config.dim_v);
  const Extent centres{1, 1, quantized.key_tiles.count, quantized.dim, config.dim, 1};
  return {params,
          extents.q.map(bind, params.q, config.queries),
          extents.k.map(bind, params.k, config.keys),
          config.is_int8()
              ? centres.map(bind, {quantized.centres, 0, 0, quantized.dim}, config.kCentres)
              : TensorMap{},
          bind.call.descales,
          sums};
}

}  // namespace

bool QuantizedForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  return !problem.sinks && !problem.is_cached() && (packed || !problem.is_packed());
}

double QuantizedForwardConfig::cost(const Job& job) const {
  const WorkEstimate work = cost::forward_work(job);
  const double overhead =
      cost::forward_overhead(job.problem, work) + cost::model.steps_to_store_from_registers;
  const double mean = cost::work_tile(job, work, overhead, cost::kForwardProducts, dim + dim_v);
  return cost::forward(job, work, cost::all_work_tiles(job, work, mean), /*prefetches=*/true) +
         cost::model.time_to_set_up_tma + passes::time_to_quantize(job);
}

Summary QuantizedForwardConfig::launches(const Job& job, Plan& plan) const {
  const passes::ForwardSetup setup(job, plan, /*is_persistent=*/true);
  const passes::QuantizeSetup quantize(job, plan);
  const auto sums =
      plan.scratch.allocate<float>(sums_in_shared ? 0 : setup.blocks() * queries * dim_v);
  plan.launch(job.kernel(), setup.blocks(), [=, config = *this](const Bindings& bind) {
    return with_tensor_maps(config, bind, quantize.params(bind, setup.params(bind)), bind(sums));
  });
  return {setup.blocks()};
}

}  // namespace cute_attn::sm90
