#include "passes/backward_setup.h"

#include <algorithm>
#include <cmath>

#include "launch/backward_work.h"
#include "passes/image.h"
#include "passes/pack.h"
#include "passes/sort_work.h"
#include "passes/sum_partials.h"

namespace cute_attn::passes {
namespace {

// A small call waits for a chain of loads, which more columns at a time make shorter.
bool takes_wide_pass(const Problem& problem, int dim) {
  return !problem.dtypes.is_fp32() && dim > kPrePostColumns;
}

}  // namespace

KeySums::KeySums(const Job& job, Plan& plan, int run, int copies)
    : grad_v_column_(job.variant.dim) {
  const Problem by_keys = job.problem.transposed();
  Workspace& layout = workspace_.layout =
      Workspace::make(by_keys, job.variant.keys, job.variant.dim + job.variant.dim_v, run);
  layout.copies = copies;
  workspace_.grad_q = plan.scratch.allocate<float>(copies * layout.floats_of_a_copy());
  pre_post_ = PrePost::make(by_keys, layout, 1);
}

KeyAccumulators KeySums::accumulators(const Bindings& bind) const {
  return {bind.call.problem.transposed(), workspace(bind), pre_post_, grad_v_column_};
}

BackwardSetup::BackwardSetup(const Job& job, Plan& plan, BackwardNeeds needs)
    : splits(needs.splits.value_or(WalkSplits{job.problem.group})), skips_delta_(needs.sums_delta) {
  const Problem& problem = job.problem;
  const Variant& variant = job.variant;
  const Workspace& layout = workspace.layout =
      Workspace::make(problem, variant.queries, needs.adds_grad_q ? variant.dim : 0, needs.run);
  workspace.stats = plan.scratch.allocate<float>(int64_t{layout.tiles_of_a_copy} *
                                                 layout.tile_queries * kStatsPerQuery);
  pre_post = PrePost::make(problem, layout, splits.heads);
  if (splits.count() > 1)
    key_sums_ = {job, plan, needs.run, problem.deterministic ? splits.count() : 1};
  skip_lists =
      plan_mask(job, plan, {.queries = true, .keys = needs.walks_keys || problem.deterministic});
}

void BackwardSetup::schedule_key_tiles(const Job& job, Plan& plan, const WorkEstimate& work,
                                       double steps_behind) {
  // Interleaved heads push each other's Q, dO and dQ out of L2, so this tail is a short one.
  schedule = {work.schedule(job.problem, skip_lists.any(), max(job.resident_blocks() / 3, 1))};
  plan_sort_work(job, plan, *schedule, skip_lists.queries, splits);
  if (!job.problem.deterministic || workspace.layout.dim == 0) return;

  // A tile of keys need not wait if it starts that many steps after the one before, which takes so
  // many independent chains of tiles.
  constexpr int kMostCopies = 32;
  const int chains = max(steps_behind * job.resident_blocks() / (work.steps + 1), 1);
  schedule->layout.stagger(chains);
  const int64_t copies_that_fit =
      job.scratch_limit / 4 / (sizeof(float) * workspace.layout.floats_of_a_copy());
  const int wanted = chains / (int64_t{job.problem.batch} * work.heads * splits.of_queries);
  const int most = std::min<int64_t>(
      {kMostCopies, copies_that_fit, ceil_div(job.problem.keys, job.variant.keys)});
  workspace.layout.copies = max(min(wanted, most), 1);
}

void BackwardSetup::preprocess(const Job& job, Plan& plan, bool draws_tiles) {
  const Problem& problem = job.problem;
  const Workspace& layout = workspace.layout;
  workspace.grad_q = plan.scratch.allocate<float>(layout.copies * layout.floats_of_a_copy());
  if (problem.deterministic && workspace.grad_q) {
    workspace.semaphores = plan.scratch.allocate<int>(
        int64_t{layout.copies} * layout.tiles_of_a_copy * Workspace::kSemaphoresPerTile);
  }
  counter_count_ = draws_tiles + (pre_post.distance > 0 ? pre_post.kv_heads : 0);
  counters_ = plan.scratch.allocate<int>(counter_count_);
  if (draws_tiles) schedule->tile_counter = counters_, schedule->is_cleared_by_a_pass = true;
  if (pre_post.distance > 0) finished_ = counters_.from(draws_tiles);
  tile_ends_ = plan_pack(job, plan, schedule ? &*schedule : nullptr);
  const bool in_parts = job.variant.arithmetic == Arithmetic::bf16x3;
  plan_pass(in_parts                                  ? "preprocess_bf16x3"
            : takes_wide_pass(problem, problem.dim_v) ? "preprocess_wide"
                                                      : "preprocess",
            job, plan, key_sums_.warp_tiles(), pre_post.warp_tiles_of_a_pass());
  plan.workspace = workspace;
  plan.setup_launches = plan.launches.size();
}

void BackwardSetup::postprocess(const Job& job, Plan& plan) const {
  if (!workspace.grad_q && splits.count() == 1) return;
  const Problem& problem = job.problem;
  plan_pass(takes_wide_pass(problem, problem.dim) ? "postprocess_wide" : "postprocess", job, plan,
            2 * key_sums_.warp_tiles(), workspace.grad_q ? pre_post.warp_tiles_of_a_pass() : 0);
  plan.ends_with_postprocess = true;
}

KeyTileParams BackwardSetup::params(const Bindings& bind) const {
  return {{bind.call, bind(workspace)}, bind(*schedule),          splits,
          key_sums_.workspace(bind),    bind(skip_lists.queries), bind(skip_lists.keys)};
}

PrePost BackwardSetup::bound_pre_post(const Bindings& bind) const {
  PrePost bound = pre_post;
  bound.finished = bind(finished_);
  bound.tile_ends = bind(tile_ends_);
  return bound;
}

void BackwardSetup::plan_pass(std::string_view name, const Job& job, Plan& plan, int key_warps,
                              int query_warps) const {
  plan.launch(pass_kernel(name, name_of(job.problem.dtypes.query), 32 * kPrePostWarps),
              ceil_div(key_warps + query_warps, kPrePostWarps), [=, *this](const Bindings& bind) {
                return PrePostParams{{bind.call, bind(workspace)},
                                     bound_pre_post(bind),
                                     key_sums_.accumulators(bind),
                                     key_warps,
                                     query_warps,
                                     bind(counters_),
                                     counter_count_,
                                     skips_delta_};
              });
}

Report plan_block_per_key_tile(const Job& job, Plan& plan, bool adds_grad_q) {
  const WorkEstimate work = cost::BackwardWork(job).work;
  BackwardSetup setup(job, plan, {.run = 1, .adds_grad_q = adds_grad_q, .splits = work.splits});
  setup.schedule_key_tiles(job, plan, work);
  if (Workspace& layout = setup.workspace.layout; Workspace::would_be_sparse(job.problem)) {
    layout.dense_tokens = job.problem.query_lengths.tokens, layout.dim = job.problem.dim,
    layout.copies = 1;
  }
  const int blocks = setup.schedule->layout.size();
  setup.preprocess(job, plan);
  plan.launch(job.kernel(), blocks, [setup](const Bindings& bind) { return setup.params(bind); });
  setup.postprocess(job, plan);
  return {blocks, work.splits.count()};
}

MaskGradient mask_gradient_of(const Job& job) {
  return MaskGradient::make(job.problem, *job.mask_gradient, job.variant.queries, job.variant.keys,
                            job.resident_blocks());
}

MaskGradientSetup::MaskGradientSetup(const Job& job, Plan& plan)
    : layout_(mask_gradient_of(job)), workspace_(plan.workspace) {
  if (!layout_.is_final(*job.mask_gradient))
    partials_ = plan.scratch.allocate<float>(layout_.splits * layout_.size_of_a_split());
  layout_.is_fp32 = partials_ || job.problem.mask.type == Mask::Type::fp32;
}

MaskGradientParams MaskGradientSetup::params(const Bindings& bind) const {
  MaskGradientParams params{{bind.call, bind(workspace_)}, layout_};
  params.gradient.data = partials_ ? bind(partials_) : bind.call.grad_mask;
  return params;
}

Report MaskGradientSetup::finish(const Job& job, Plan& plan) const {
  if (partials_) {
    const Problem& problem = job.problem;
    const Dtype dtype = problem.mask.type == Mask::Type::fp32 ? Dtype::fp32 : problem.dtypes.query;
    const SumParams sums = SumParams::make(layout_, *job.mask_gradient, job.card.sms);
    plan.launch(pass_kernel("sum_partials", name_of(dtype), kSumThreads), sums.blocks(),
                [sums, partials = partials_](const Bindings& bind) {
                  SumParams params = sums;
                  params.partials = bind(partials), params.gradient = bind.call.grad_mask;
                  return params;
                });
  }
  return {blocks(), layout_.splits};
}

Report plan_mask_gradient(const Job& job, Plan& plan) {
  const MaskGradientSetup setup(job, plan);
  // A backward that fuses the preprocess is still writing statistics.
  const bool runs_beside = job.variant.follows_late && plan.report.pre_post_distance == 0;
  plan.launch(job.kernel(runs_beside), setup.blocks(),
              [setup](const Bindings& bind) { return setup.params(bind); });
  if (runs_beside && plan.ends_with_postprocess)
    std::iter_swap(plan.launches.end() - 2, plan.launches.end() - 1);
  return setup.finish(job, plan);
}

}  // namespace cute_attn::passes
