#include "sm90/forward.h"

#include "passes/forward_setup.h"
#include "sm90/cost.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {
namespace {

ForwardParams with_tensor_maps(const ForwardConfig& config, const Bindings& bind,
                               const QueryTileParams& params, float* segment_sums) {
  const auto [q, k, v, out] = Extents(params.problem, config.dim, config.dim_v);
  return {params,
          q.map(bind, params.q, config.queries),
          k.map(bind, params.k, config.keys),
          v.map(bind, params.v, config.keys),
          out.map(bind, params.out, kWarpRows),
          mask_map(bind, config.queries, config.keys),
          params.out.row_stride == out.dim && splits_sectors(out.dim),
          segment_sums};
}

}  // namespace

bool ForwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  if (problem.sinks && !sinks && !job.variant.general) return false;
  if (problem.is_cached() || invariant != problem.batch_invariant) return false;
  return !problem.is_packed() || packed || job.variant.general;
}

double ForwardConfig::cost(const Job& job) const {
  const Problem& problem = job.problem;
  const WorkEstimate work = cost::forward_work(job);
  const bool stores_split_sectors = !stores_contiguously && splits_sectors(problem.dim);
  double overhead = cost::forward_overhead(problem, work);
  // No K or V waits behind a block's last work tile.
  const double followed = std::max(1 - double(job.resident_blocks()) / work.count(), 0.0);
  if (!overlaps_tiles) overhead += followed * cost::model.steps_to_store_through_keys;
  if (stores_split_sectors) overhead += cost::model.steps_to_store_split_sectors;

  double mean = cost::work_tile(job, work, overhead, cost::kForwardProducts, dim + dim_v);
  if (stores_split_sectors && panel_bytes(dim * kHalfBytes) < 128)
    mean *= cost::model.narrow_box_slowdown;
  return cost::forward(job, work, cost::all_work_tiles(job, work, mean), /*prefetches=*/true) +
         cost::model.time_to_set_up_a_forward +
         (overlaps_tiles ? cost::model.time_to_end_an_overlap : 0);
}

Report ForwardConfig::launches(const Job& job, Plan& plan) const {
  const passes::ForwardSetup setup(job, plan, /*is_persistent=*/true);
  const auto sums =
      passes::plan_segment_sums(job, plan, segment_sums_in_shared ? 0 : setup.blocks());
  plan.launch(job.kernel(), setup.blocks(), [config = *this, setup, sums](const Bindings& bind) {
    return with_tensor_maps(config, bind, setup.params(bind), bind(sums));
  });
  return {setup.blocks()};
}

}  // namespace cute_attn::sm90
