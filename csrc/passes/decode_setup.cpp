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
  skip_list_ = plan_mask(job, plan,
                         {.keys = traits.reads_skip_list &&
                                  (gqa_.heads == 1 || problem.mask.bits.heads <= 1),
                          .cells = !traits.reads_skip_list})
                   .keys;
  int64_t partial_rows = splits_ > 1 ? splits_ * problem.query_count() : 0;
  if (work.is_listed) {
    list_ = plan_list_work(job, plan, traits.steps_to_start);
    grid_.blocks = list_.limits.blocks;
    partial_rows = list_.limits.partial_rows;
  } else {
    grid_ = plan_grid(job, plan, work, bool(skip_list_.data), traits.is_persistent);
    grid_.blocks *= traits.blocks_of_a_tile;
  }
  segment_sums_ = plan_segment_sums(job, plan, grid_.blocks);
  partial_out_ = plan.scratch.allocate<float>(partial_rows * problem.dim_v);
  partial_lse_ = plan.scratch.allocate<SplitLse>(partial_rows);
}

DecodeParams DecodeSetup::params(const Bindings& bind) const {
  return {bind.call,
          list_.bound(bind),
          {bind(partial_out_), bind(partial_lse_)},
          bind(segment_sums_),
          bind(skip_list_),
          bind(grid_.schedule),
          gqa_,
          gqa_.packs,
          splits_};
}

Report DecodeSetup::finish(const Job& job, Plan& plan) const {
  if (!partial_out_) return {grid_.blocks};
  const Problem& problem = job.problem;
  const int wide_tiles = ceil_div(problem.dim_v, 32 * kWideLane),
            narrow_tiles = ceil_div(problem.dim_v, 32);
  plan.launch(
      pass_kernel(list_.queues ? "combine_listed" : "combine", name_of(problem.dtypes.output),
                  32 * kCombineWarps),
      std::min<int64_t>(problem.query_count() * narrow_tiles, kCombineBlocksPerSm * job.card.sms),
      [*this, wide_tiles, narrow_tiles](const Bindings& bind) {
        return CombineParams{bind.call,        {bind(partial_out_), bind(partial_lse_)},
                             splits_,          wide_tiles,
                             narrow_tiles,     bind.call.problem.queries,
                             list_.bound(bind)};
      });
  return {grid_.blocks, splits_};
}

Report plan_decode(const Job& job, Plan& plan, Kernel kernel, const WorkEstimate& work,
                   const DecodeTraits& traits) {
  const DecodeSetup setup(job, plan, work, traits);
  if (job.problem.dropout.seed) kernel.follows_closely = true;  // A short launch has drawn it.
  plan.launch(kernel, setup.blocks(), [setup](const Bindings& bind) { return setup.params(bind); });
  return setup.finish(job, plan);
}

}  // namespace cute_attn::passes
