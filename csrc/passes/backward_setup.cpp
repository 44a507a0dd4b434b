#include "passes/backward_setup.h"

#include "passes/image.h"
#include "passes/pack.h"

namespace cute_attn::passes {
namespace {

// A small call waits for a chain of loads, which more columns at a time make shorter.
bool takes_wide_pass(const Problem& problem, int dim) {
  return !problem.dtypes.is_fp32() && dim > kPrePostColumns;
}

}  // namespace

BackwardSetup::BackwardSetup(const Job& job, Plan& plan, BackwardNeeds needs) {
  const Problem& problem = job.problem;
  const Workspace& layout = workspace.layout = Workspace::make(
      problem, job.variant.queries, needs.grad_q_run ? job.variant.dim : 0, needs.grad_q_run);
  const int64_t tiles = layout.tile_count(problem), rows = tiles * layout.tile_queries;
  workspace.grad_q = plan.scratch.allocate<float>(rows * layout.dim);
  workspace.stats = plan.scratch.allocate<float>(rows * kStatsPerQuery);
  if (problem.deterministic && workspace.grad_q) {
    workspace.semaphores = plan.scratch.allocate<int>(tiles * Workspace::kSemaphoresPerTile);
  }
  pre_post = PrePost::make(problem, layout);
  skip_lists =
      plan_mask(job, plan, {.queries = true, .keys = needs.walks_keys || problem.deterministic});
}

void BackwardSetup::schedule_key_tiles(const Job& job, const WorkEstimate& work) {
  // Interleaved heads push each other's Q, dO and dQ out of L2, so this tail is a short one.
  schedule = {work.schedule(job.problem, skip_lists.any(), max(job.resident_blocks() / 3, 1))};
}

void BackwardSetup::preprocess(const Job& job, Plan& plan, int tile_counters) {
  const Problem& problem = job.problem;
  counter_count_ = tile_counters + (pre_post.distance > 0 ? pre_post.kv_heads : 0);
  counters_ = plan.scratch.allocate<int>(counter_count_);
  if (tile_counters > 0) schedule->tile_counter = counters_;
  if (pre_post.distance > 0) finished_ = counters_.from(tile_counters);
  tile_ends_ = plan_pack(job, plan, schedule ? &*schedule : nullptr);
  plan_pass(takes_wide_pass(problem, problem.dim_v) ? "preprocess_wide" : "preprocess", job, plan);
  plan.workspace = workspace;
  plan.setup_launches = plan.launches.size();
}

void BackwardSetup::postprocess(const Job& job, Plan& plan) const {
  if (!workspace.grad_q) return;
  const Problem& problem = job.problem;
  plan_pass(takes_wide_pass(problem, problem.dim) ? "postprocess_wide" : "postprocess", job, plan);
}

KeyTileParams BackwardSetup::params(const Bindings& bind) const {
  return {{bind.call, bind(workspace)},
          bind(*schedule),
          bind(skip_lists.queries),
          bind(skip_lists.keys)};
}

PrePost BackwardSetup::bound_pre_post(const Bindings& bind) const {
  PrePost bound = pre_post;
  bound.finished = bind(finished_);
  bound.tile_ends = bind(tile_ends_);
  return bound;
}

void BackwardSetup::plan_pass(std::string_view name, const Job& job, Plan& plan) const {
  plan.launch(
      pass_kernel(name, name_of(job.problem.dtypes.query), 32 * kPrePostWarps),
      ceil_div(pre_post.warp_tiles_of_a_pass(), kPrePostWarps), [*this](const Bindings& bind) {
        return PrePostParams{
            {bind.call, bind(workspace)}, bound_pre_post(bind), bind(counters_), counter_count_};
      });
}

Summary plan_mask_gradient(const Job& job, Plan& plan) {
  const MaskShape shape = *job.mask_gradient;
  MaskGradient layout = MaskGradient::make(job.problem, shape, job.variant.queries,
                                           job.variant.keys, job.resident_blocks());
  if (!layout.is_final(shape)) plan.mask_partials = {layout.splits, layout.rows, layout.columns};
  layout.is_fp32 = plan.mask_partials || job.problem.mask.type == Mask::Type::fp32;
  plan.launch(job.kernel(), layout.blocks(),
              [layout, workspace = plan.workspace](const Bindings& bind) {
                MaskGradientParams params{{bind.call, bind(workspace)}, layout};
                params.gradient.data = bind.call.grad_mask;
                return params;
              });
  return {layout.blocks(), layout.splits};
}

}  // namespace cute_attn::passes
