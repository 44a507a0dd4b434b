#include "dispatch/launch.h"

#include <regex>
#include <vector>

namespace cute_attn {
namespace {

std::vector<const Variant*>& allowed_variants() {
  static std::vector<const Variant*> allowed(compiled_variants().begin(), compiled_variants().end());
  return allowed;
}

Kernel attention_kernel(const Plan& plan, Dtype dtype, int device) {
  const Variant& variant = *plan.variant;
  return Kernel::find(variant.name, variant.name, dtype, variant.geometry.shared_bytes, device);
}

}  // namespace

void restrict_plans(const std::string& pattern, int shared_bytes) {
  const std::regex expression(pattern);
  allowed_variants().clear();
  for (const Variant* variant : compiled_variants()) {
    if (std::regex_search(variant->name.begin(), variant->name.end(), expression) &&
        (shared_bytes == 0 || variant->geometry.shared_bytes <= shared_bytes)) {
      allowed_variants().push_back(variant);
    }
  }
}

Plan plan_for(Pass pass, const Problem& problem, int device) {
  return make_plan(pass, problem, card_of(device), allowed_variants());
}

void run_forward(const Plan& plan, const ForwardParams& params, Queue queue) {
  attention_kernel(plan, params.problem.dtype, queue.device)
      .launch(plan.blocks, plan.variant->geometry.threads, &params, queue.stream);
}

void run_backward(const Plan& plan, const BackwardParams& params, Queue queue) {
  const Dtype dtype = params.problem.dtype;
  const Kernel prepare = Kernel::find("passes", "prepare", dtype, 0, queue.device);
  const Kernel backward = attention_kernel(plan, dtype, queue.device);
  const Kernel finalize = Kernel::find("passes", "finalize", dtype, 0, queue.device);
  const unsigned query_blocks = passes::query_blocks(params);
  prepare.launch(query_blocks, passes::kPrepareThreads, &params, queue.stream);
  backward.launch(plan.blocks, plan.variant->geometry.threads, &params, queue.stream);
  finalize.launch(query_blocks, passes::kFinalizeThreads, &params, queue.stream);
}

}  // namespace cute_attn
