#include "plan/planner.h"

#include <algorithm>
#include <cmath>

#include "unfused/magnitudes.h"

namespace cute_attn {
namespace {

// These are the conditions that every kernel has. Its config adds its own.
bool spec_allows(const Variant& variant, const Problem& problem, const Card& card) {
  return variant.dim >= problem.dim && variant.dim_v >= problem.dim_v &&
         (variant.arithmetic != Arithmetic::half) == problem.dtypes.is_fp32() &&
         variant.shared_bytes <= card.shared_bytes &&
         (variant.family == Family::sm80 || card.capability == 90) &&
         (variant.general || !problem.has_score_options(variant.key_mask));
}

bool is_hopeless(const Variant& variant, const Variant& best) {
  return variant.family == best.family && variant.dim_v >= variant.hopeless_width * best.dim_v;
}

struct Search {
  Pass pass;
  std::optional<Family> family = {};
  std::optional<Arithmetic> arithmetic = {};
  const Variant* backward = nullptr;
};

struct Found {
  const Variant* variant = nullptr;
  double time = INFINITY;
};

Found fastest(const Planner& planner, const Problem& problem, const Search& search) {
  Found best;
  for (const Variant* variant : planner.variants) {
    if (variant->pass != search.pass ||
        search.family.value_or(variant->family) != variant->family ||
        search.arithmetic.value_or(variant->arithmetic) != variant->arithmetic ||
        (best.variant && is_hopeless(*variant, *best.variant)) ||
        !spec_allows(*variant, problem, planner.card)) {
      continue;
    }
    const Job job{
        .variant = *variant, .problem = problem, .card = planner.card, .backward = search.backward};
    if (!variant->serves(job)) continue;
    const double time = variant->cost(job);
    if (time < best.time) best = {variant, time};
  }
  return best;
}

// Throws if there is none.
const Variant* require_fastest(const Planner& planner, const Problem& problem,
                               const Search& search) {
  if (const Variant* variant = fastest(planner, problem, search).variant) return variant;
  const Card& card = planner.card;
  if (search.family == Family::sm90 && card.capability != 90) {
    throw Unsupported("kernel='sm90' needs compute capability 9.0, and this card has " +
                      version_of(card.capability) + "; 'auto' and 'sm80' are accepted");
  }
  constexpr const char* kPasses[] = {"forward", "backward", "mask gradient"};
  throw Unsupported(
      "no " + (search.family ? "sm" + std::to_string(int(*search.family)) + " " : "") +
      kPasses[int(search.pass)] + " kernel in this build serves these options at head dims " +
      std::to_string(problem.dim) + "/" + std::to_string(problem.dim_v) + " in " +
      std::to_string(card.shared_bytes / 1024) +
      " KiB of shared memory; `python -m cute_attn info` lists its variants");
}

// An fp32 backward must meet its forward's scores again to the bit, so the two passes take the
// arithmetic that is faster for both. Where a call is too small to split, all variants use fp64.
std::optional<Arithmetic> common_arithmetic(const Planner& planner, const Problem& problem,
                                            const Request& request) {
  if (!problem.dtypes.is_fp32() || request.infers || problem.is_cached() ||
      unfused::is_too_small_to_split(problem)) {
    return std::nullopt;
  }
  auto time_of_both = [&](Arithmetic arithmetic) {
    return fastest(planner, problem, {Pass::forward, request.family, arithmetic}).time +
           fastest(planner, problem, {Pass::backward, request.family, arithmetic}).time;
  };
  return std::ranges::min({Arithmetic::split, Arithmetic::bf16x3, Arithmetic::fp64}, {},
                          time_of_both);
}

}  // namespace

Choice Planner::choose(const Problem& problem, const Request& request) const {
  Choice choice{require_fastest(
      *this, problem, {request.pass, request.family, common_arithmetic(*this, problem, request)})};
  // A backward in split products has dS in its scratch, and sums the mask's gradient from there.
  if (request.mask_gradient && choice.main->arithmetic != Arithmetic::split) {
    choice.mask_gradient = require_fastest(*this, problem,
                                           {.pass = Pass::mask_gradient,
                                            .arithmetic = choice.main->arithmetic,
                                            .backward = choice.main});
  }
  if (choice.main->arithmetic == Arithmetic::split && !request.mask_gradient) {
    choice.stand_by = fastest(*this, problem, {request.pass, {}, Arithmetic::bf16x3}).variant;
  }
  return choice;
}

Plan Planner::plan(const Problem& problem, const Request& request, const Choice& choice) const {
  Plan plan;
  auto launches_of = [&](const Variant& variant, const Variant* backward) {
    return variant.launches(
        {variant, problem, card, scratch_limit, request.mask_gradient, backward, choice.stand_by},
        plan);
  };
  plan.summary = launches_of(*choice.main, nullptr);
  if (choice.mask_gradient) plan.mask_summary = launches_of(*choice.mask_gradient, choice.main);
  return plan;
}

}  // namespace cute_attn
