#include "sm90/quantized_forward.h"

#include "passes/forward_setup.h"
#include "passes/quantize.h"
#include "sm90/cost.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {
namespace {

QuantizedForwardParams with_tensor_maps(const QuantizedForwardConfig& config, const Bindings& bind,
                                        const QuantizedParams& params, TailSplit tail) {
  const Quantized& quantized = params.quantized;
  Problem in_bytes = params.problem;
  in_bytes.dtypes = Dtype::e4m3, in_bytes.dim = quantized.dim;
  const Extents given(params.problem, config.dim, config.dim_v);
  const Extent centres{1, 1, quantized.key_tiles.count, quantized.dim, config.dim, 1};
  return {params,
          Extents(in_bytes, config.dim, config.dim_v).k.map(bind, params.k, config.keys),
          config.is_int8()
              ? centres.map(bind, {quantized.centres, 0, 0, quantized.dim}, config.kGroup)
              : TensorMap{},
          given.out.map(bind, params.out, kWarpRows),
          given.q.map(bind, params.q, config.queries),
          bind.call.descales,
          tail};
}

// Work tiles that differ in length leave a short tail as it is.
TailSplit tail_of(const QuantizedForwardConfig& config, const Job& job, const WorkEstimate& work) {
  const bool are_equal = !work.may_differ(job.problem, job.problem.mask.exists());
  return TailSplit::make(work.count(), job.resident_blocks(), are_equal ? config.consumers() : 1);
}

}  // namespace

bool QuantizedForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  return !problem.sinks && !problem.is_cached() && (packed || !problem.is_packed());
}

double QuantizedForwardConfig::cost(const Job& job) const {
  const WorkEstimate work = cost::forward_work(job);
  const double overhead = cost::forward_overhead(job.problem, work) +
                          cost::model.steps_to_start_8_bits +
                          (dim > 128 ? cost::model.steps_to_start_wide_8_bits : 0);
  const double mean = cost::work_tile(job, work, overhead, cost::kForwardProducts, dim + dim_v);
  // A consumer that has an SM to itself takes about half as long.
  const double saved = mean * (tail_of(*this, job, work).parts - 1) / (consumers() + 1);
  return cost::forward(job, work, cost::all_work_tiles(job, work, mean) - saved,
                       /*prefetches=*/true) +
         cost::model.time_to_set_up_tma + passes::time_to_quantize(job);
}

Report QuantizedForwardConfig::launches(const Job& job, Plan& plan) const {
  const passes::ForwardSetup setup(job, plan, /*is_persistent=*/true);
  const passes::QuantizeSetup quantize(job, plan);
  const TailSplit tail = tail_of(*this, job, cost::forward_work(job));
  const int blocks = min(tail.size, job.resident_blocks());
  plan.launch(job.kernel(), blocks, [=, config = *this](const Bindings& bind) {
    return with_tensor_maps(config, bind, quantize.params(bind, setup.params(bind)), tail);
  });
  return {blocks};
}

}  // namespace cute_attn::sm90
