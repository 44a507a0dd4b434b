#include "dispatch/launch.h"

#include <regex>
#include <vector>

#include "dispatch/packing.h"
#include "dispatch/tensor_map.h"
#include "dispatch/unfused.h"

namespace cute_attn {
namespace {

int64_t scratch_limit = unfused::kScratchLimit;

std::vector<const Variant*> variants_within(const std::string& pattern, int shared_bytes) {
  const std::regex expression(pattern);
  std::vector<const Variant*> found;
  for (const Variant* variant : compiled_variants()) {
    if (std::regex_search(variant->name.begin(), variant->name.end(), expression) &&
        (shared_bytes == 0 || variant->geometry.shared_bytes <= shared_bytes)) {
      found.push_back(variant);
    }
  }
  return found;
}

std::vector<const Variant*>& allowed_variants() {
  static std::vector<const Variant*> allowed = variants_within("", 0);
  return allowed;
}

// Two launches for each chunk of heads, each with a counter of its own.
void run_deferring_backward(const Plan& plan, BackwardParams params, Queue queue) {
  int* tile_counter = plan.schedule.tile_counter;
  auto launch = [&](const Schedule& whole, Range heads) {
    params.schedule = whole.only(heads);
    params.schedule.tile_counter = tile_counter++;
    run_variant(*plan.variant, min(params.schedule.size(), plan.blocks), params, queue);
  };
  for (int i = 0; i < plan.deferral.chunks(); ++i) {
    const Range kv_heads = plan.deferral.chunk(i);
    const Range heads{kv_heads.begin * plan.problem.group, kv_heads.end * plan.problem.group};
    params.deferred = plan.deferral.scores;
    params.deferred.first_head = heads.begin;
    launch(plan.schedule, kv_heads);
    params.deferred.is_complete = true;
    launch(plan.grad_q_schedule, heads);
  }
}

void summarize_mask(const Plan& plan, Queue queue) {
  if (!plan.summarizes_mask()) return;
  const Mask& mask = plan.problem.mask;
  constexpr int kWarps = passes::kMaskThreads / 32;
  const std::string_view dtype = mask.type == Mask::Type::boolean ? "bool"
                                 : mask.type == Mask::Type::fp32
                                     ? "fp32"
                                     : name_of(plan.problem.dtypes.query);
  run_pass("summarize", dtype, (passes::summary_warps(mask) + kWarps - 1) / kWarps,
           passes::kMaskThreads, plan.problem, queue);
  for (const SkipList& skip_list : {plan.query_skip_list, plan.key_skip_list}) {
    if (!skip_list.data) continue;
    run_pass("build", "skip_list", mask.planes() * skip_list.rows, passes::kMaskThreads,
             passes::SkipListParams{mask, skip_list}, queue);
  }
}

}  // namespace

void restrict_plans(const std::string& pattern, int shared_bytes, int64_t scratch_bytes) {
  allowed_variants() = variants_within(pattern, shared_bytes);
  scratch_limit = scratch_bytes ? scratch_bytes : unfused::kScratchLimit;
}

Plan plan_for(Pass pass, const Problem& problem, int device, Request request) {
  const Card& card = card_of(device);
  return {choose(pass, problem, card, allowed_variants(), request), problem, card, scratch_limit};
}

MaskGradientPlan plan_mask_gradient(Plan& backward, MaskShape shape, int device) {
  const Card& card = card_of(device);
  const Variant& variant =
      choose_mask_gradient(*backward.variant, backward.problem, card, allowed_variants());
  if (is_short_backward(variant)) backward.blocks = 0;
  return {variant, backward.problem, shape, card};
}

void run_forward(const Plan& plan, ForwardParams params, Queue queue) {
  if (params.problem.is_packed()) {
    pack_sequences(plan, params, queue);
  } else if (int* tile_counter = params.schedule.tile_counter) {
    check_cuda(cudaMemsetAsync(tile_counter, 0, sizeof(int), queue.stream),
               "clearing the schedule");
  }
  summarize_mask(plan, queue);
  if (plan.is_unfused()) return run_unfused_forward(plan, params, queue);
  run_variant(*plan.variant, plan.blocks, params, queue);
  if (params.partials.out) {
    run_pass("combine", name_of(params.problem.dtypes.query),
             ceil_div(params.problem.query_count(), passes::kCombineRows),
             32 * passes::kCombineRows, params, queue);
  }
}

void run_backward(const Plan& plan, BackwardParams params, Fp32MaskGradient grad_mask,
                  Queue queue) {
  // A small call waits for a chain of loads, which more columns at a time make shorter.
  auto is_wide = [&](int dim) {
    return !params.problem.dtypes.is_fp32() && dim > passes::kPrePostColumns;
  };
  auto run_pre_post = [&](std::string_view name) {
    run_pass(name, name_of(params.problem.dtypes.query),
             ceil_div(plan.pre_post.warp_tiles_of_a_pass(), passes::kPrePostWarps),
             32 * passes::kPrePostWarps, params, queue);
  };
  if (params.problem.is_packed()) pack_sequences(plan, params, queue);
  summarize_mask(plan, queue);
  run_pre_post(is_wide(params.problem.dim_v) ? "preprocess_wide" : "preprocess");
  if (plan.is_unfused()) return run_unfused_backward(plan, params, grad_mask, queue);
  if (plan.variant->geometry.defers) return run_deferring_backward(plan, params, queue);
  if (plan.blocks > 0) run_variant(*plan.variant, plan.blocks, params, queue);
  if (params.workspace.grad_q) {
    run_pre_post(is_wide(params.problem.dim) ? "postprocess_wide" : "postprocess");
  }
}

void run_mask_gradient(const MaskGradientPlan& plan, const BackwardParams& params, Queue queue) {
  const MaskGradientParams extended{params, plan.gradient};
  kernel_of(*plan.variant, params.problem.dtypes.query, queue.device)
      .launch(plan.gradient.blocks(), plan.variant->geometry.threads, &extended, queue.stream);
}

void run_append(Dtype dtype, const passes::AppendParams& params, Queue queue) {
  const int rows = 2 * params.batch * params.heads * params.tokens;
  run_pass("append", dtype == Dtype::fp32 ? "fp32" : "half", ceil_div(rows, passes::kAppendRows),
           32 * passes::kAppendRows, params, queue);
}

void run_merge(Pass pass, Dtype dtype, const passes::MergeParams& params, Queue queue) {
  run_pass(pass == Pass::forward ? "merge" : "merge_backward", name_of(dtype),
           (params.rows + passes::kMergeRows - 1) / passes::kMergeRows, passes::kMergeThreads,
           params, queue);
}

}  // namespace cute_attn
