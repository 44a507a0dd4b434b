#include "runtime/planners.h"

#include <regex>

#include "launch/cost_model.h"
#include "plan/variants.h"
#include "runtime/device.h"
#include "runtime/images.h"

namespace cute_attn {
namespace {

template <class Condition>
std::vector<const Variant*> those_of(std::span<const Variant* const> variants, Condition holds) {
  std::vector<const Variant*> found;
  std::ranges::copy_if(variants, std::back_inserter(found), holds);
  return found;
}

std::vector<const Variant*>& allowed_variants() {
  static std::vector<const Variant*> allowed(compiled_variants().begin(),
                                             compiled_variants().end());
  return allowed;
}

int64_t scratch_limit = kScratchLimit;
int generation = 0;  // Each change of the planners outdates all plans.

struct RecentPlan {
  int device = -1, generation;
  Problem problem;
  Request request;
  std::shared_ptr<const Plan> plan;
};

}  // namespace

std::span<const Variant* const> compiled_variants() {
  static const auto compiled =
      those_of(all_variants(), [](const Variant* variant) { return find_image(variant->name); });
  return compiled;
}

Planner planner_for(int device) { return {card_of(device), allowed_variants(), scratch_limit}; }

std::shared_ptr<const Plan> plan_for(int device, const Problem& problem, const Request& request) {
  // The layers of a model repeat a few problems, even where the lengths change at every step.
  constexpr int kRemembered = 16;
  thread_local RecentPlan recent[kRemembered];
  thread_local unsigned made = 0;
  const Problem bare = problem.without_addresses();
  for (const RecentPlan& one : recent) {
    if (one.problem == bare && one.request == request && one.device == device &&
        one.generation == generation) {
      return one.plan;
    }
  }
  const Planner planner = planner_for(device);
  auto plan =
      std::make_shared<const Plan>(planner.plan(bare, request, planner.choose(bare, request)));
  recent[made++ % kRemembered] = {device, generation, bare, request, plan};
  return plan;
}

void set_cost_constant(std::string_view name, double value) {
  double* found = nullptr;
  cost::model.for_each(
      [&](std::string_view own, double& constant) { found = own == name ? &constant : found; });
  if (!found) throw std::runtime_error("cute_attn: the cost model has no " + std::string(name));
  *found = value;
  ++generation;
}

void restrict_planners(const std::string& pattern, int shared_bytes, int64_t scratch_bytes) {
  const std::regex expression(pattern);
  allowed_variants() = those_of(compiled_variants(), [&](const Variant* variant) {
    return std::regex_search(variant->name.begin(), variant->name.end(), expression) &&
           (shared_bytes == 0 || variant->shared_bytes <= shared_bytes);
  });
  ++generation;
  scratch_limit = scratch_bytes ? scratch_bytes : kScratchLimit;
}

}  // namespace cute_attn
