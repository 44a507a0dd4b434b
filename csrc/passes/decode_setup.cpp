#include "passes/decode_setup.h"

#include "passes/combine.h"
#include "passes/image.h"
#include "passes/summarize.h"

namespace cute_attn::passes {

DecodeSetup::DecodeSetup(const Job& job, Plan& plan, const WorkEstimate& work,
                         const DecodeTraits& traits)
    : gqa_(work.gqa), splits_(work.key_splits) {
  const Problem& problem = job.problem;
  // GQA-packed heads walk together, so they can skip tiles only where they have one mask.
  skip_list_ =
      plan_mask(job, plan,
                {.keys = traits.reads_skip_list && (gqa_.heads == 1 || problem.mask.heads <= 1),
                 .cells = !traits.reads_skip_list})
          .keys;
  int64_t partial_rows = splits_ > 1 ? splits_ * problem.query_count() : 0;
  if (work.is_listed) {
    list_ = plan_list_work(job, plan, traits.steps_to_start);
    grid_.blocks = list_.limits.blocks;
    partial_rows = list_.limits.partial_rows;
  } else {
    grid_ = plan_grid(job, plan, work, bool(skip_list_.data), traits.is_persistent);
  }
  partial_out_ = plan.scratch.allocate<float>(partial_rows * problem.dim_v);
  partial_lse_ = plan.scratch.allocate<SplitLse>(partial_rows);
}

DecodeParams DecodeSetup::params(const Bindings& bind) const {
  return {bind.call,
          list_.bound(bind),
          {bind(partial_out_), bind(partial_lse_)},
          bind(skip_list_),
          bind(grid_.schedule),
          gqa_,
          gqa_.packs,
          splits_};
}

Summary DecodeSetup::finish(const Job& job, Plan& plan) const {
  if (!partial_out_) return {grid_.blocks};
  const Problem& problem = job.problem;
  const std::string_view dtype = name_of(problem.dtypes.output);
  const int column_tiles = ceil_div(problem.dim_v, kCombineColumns);
  const int64_t results = problem.query_count() * column_tiles;
  auto make_params = [*this, column_tiles](const Bindings& bind) {
    return CombineParams{bind.call,
                         {bind(partial_out_), bind(partial_lse_)},
                         splits_,
                         column_tiles,
                         bind.call.problem.queries,
                         list_.bound(bind)};
  };
  if (list_.queues) {
    plan.launch(pass_kernel("combine_listed", dtype, 32 * kCombineWarps),
                std::min<int64_t>(results, kCombineBlocksPerSm * job.card.sms), make_params);
  } else {
    plan.launch(pass_kernel("combine", dtype, 32 * min(ceil_div(splits_, 4), kCombineWarps)),
                results, make_params);
  }
  return {grid_.blocks, splits_};
}

Summary plan_decode(const Job& job, Plan& plan, const Kernel& kernel, const WorkEstimate& work,
                    const DecodeTraits& traits) {
  const DecodeSetup setup(job, plan, work, traits);
  plan.launch(kernel, setup.blocks(), [setup](const Bindings& bind) { return setup.params(bind); });
  return setup.finish(job, plan);
}

}  // namespace cute_attn::passes
