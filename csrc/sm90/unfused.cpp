#include "sm90/unfused.h"

#include "sm90/cost.h"
#include "sm90/tensor_maps.h"
#include "unfused/launches.h"

namespace cute_attn::sm90 {
namespace {

UnfusedParams with_tensor_maps(const unfused::Tiling& tiling, const Bindings& bind,
                               const unfused::Params& params) {
  constexpr int kBox = UnfusedConfig::depth;
  auto map = [&](const unfused::Source& source, int box_rows) {
    // The next step of a product reads the 128 bytes beside these, hence the promotion.
    const Extent extent{source.batch, source.heads, source.rows,    source.columns,
                        kBox,         kHalfBytes,   source.lengths, /*promotion_bytes=*/256};
    return extent.map(bind, source.operand, box_rows);
  };
  UnfusedParams extended{params};
  const int box_rows =
      tiling.holds_queries && params.phase == unfused::Phase::scores ? tiling.keys : kBox;
  for (int i = 0; i < params.input_count; ++i)
    extended.input_maps[i] = map(params.inputs[i], box_rows);
  for (int i = 0; i < params.input_count / 2; ++i) {
    if (params.phase == unfused::Phase::scores) {
      extended.output_maps[i] = map(params.scores[i], kWarpRows);
    } else if (!params.problem.dtypes.is_fp32()) {
      extended.output_maps[i] = map(params.products[i].result, kWarpRows);
    }
  }
  return extended;
}

}  // namespace

bool UnfusedConfig::serves(const Job& job) const { return unfused::serves(job.problem); }

double UnfusedConfig::cost(const Job& job) const {
  const bool stores_split_sectors = pass == Pass::forward && splits_sectors(job.problem.dim);
  return unfused::cost(tiling, job,
                       stores_split_sectors ? cost::model.steps_to_store_split_sectors : 0) +
         cost::model.time_to_set_up_tma;
}

Report UnfusedConfig::launches(const Job& job, Plan& plan) const {
  return unfused::launches(tiling, job, plan, [&](int blocks, unfused::MakeParams make_params) {
    plan.launch(job.kernel(), blocks,
                [tiling = tiling, make_params = std::move(make_params)](const Bindings& bind) {
                  return with_tensor_maps(tiling, bind, make_params(bind));
                });
  });
}

}  // namespace cute_attn::sm90
