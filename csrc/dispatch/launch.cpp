#include "dispatch/launch.h"

#include <regex>
#include <vector>

#include "dispatch/tensor_map.h"

namespace cute_attn {
namespace {

std::vector<const Variant*>& allowed_variants() {
  static std::vector<const Variant*> allowed(compiled_variants().begin(),
                                             compiled_variants().end());
  return allowed;
}

// Does all that can fail, and returns the launch.
template <class Params>
auto attention_launch(const Plan& plan, const Params& params, Queue queue) {
  const Variant& variant = *plan.variant;
  const Geometry& geometry = variant.geometry;
  const Kernel kernel = Kernel::find(variant.name, variant.name, params.problem.dtype,
                                     geometry.shared_bytes, queue.device);
  // The mma.sync kernels read only the base class.
  using Extended = decltype(with_tensor_maps(params, geometry));
  const Extended extended =
      variant.family == Family::sm90 ? with_tensor_maps(params, geometry) : Extended{params};
  return [=, blocks = plan.blocks, threads = geometry.threads] {
    kernel.launch(blocks, threads, &extended, queue.stream);
  };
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

Plan plan_for(Pass pass, const Problem& problem, int device, std::optional<Family> forced) {
  return make_plan(pass, problem, card_of(device), allowed_variants(), forced);
}

void run_forward(const Plan& plan, const ForwardParams& params, Queue queue) {
  const auto forward = attention_launch(plan, params, queue);
  if (int* tickets = params.schedule.tickets) {
    check_cuda(cudaMemsetAsync(tickets, 0, sizeof(int), queue.stream), "clearing the schedule");
  }
  forward();
}

void run_backward(const Plan& plan, const BackwardParams& params, Queue queue) {
  const Dtype dtype = params.problem.dtype;
  const Kernel prepare = Kernel::find("passes", "prepare", dtype, 0, queue.device);
  const auto backward = attention_launch(plan, params, queue);
  const Kernel finalize = Kernel::find("passes", "finalize", dtype, 0, queue.device);
  const unsigned query_blocks = passes::query_blocks(params);
  prepare.launch(query_blocks, passes::kPrepareThreads, &params, queue.stream);
  backward();
  finalize.launch(query_blocks, passes::kFinalizeThreads, &params, queue.stream);
}

}  // namespace cute_attn
