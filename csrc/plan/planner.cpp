#include "plan/planner.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "unfused/magnitudes.h"

namespace cute_attn {
namespace {

bool takes_lengths(const Variant& variant, const Problem& problem) {
  // The cost model cannot tell when other packed calls would repay the listing of their work.
  if (variant.decodes)
    return !problem.is_packed() || problem.is_cached() || problem.batch_invariant;
  return !problem.needs_decoding();
}

bool takes_dtypes(Arithmetic arithmetic, const Dtypes& dtypes) {
  if (arithmetic == Arithmetic::e4m3) return dtypes.key_value == Dtype::e4m3;
  const bool is_of_halves = arithmetic == Arithmetic::half || arithmetic == Arithmetic::int8;
  return is_of_halves ? bytes_of(dtypes.query) == kHalfBytes : dtypes.is_fp32();
}

// These are the conditions that every kernel has. Its config adds its own.
bool spec_allows(const Variant& variant, const Problem& problem, const Card& card) {
  return variant.dim >= problem.dim && variant.dim_v >= problem.dim_v &&
         takes_dtypes(variant.arithmetic, problem.dtypes) &&
         variant.shared_bytes <= card.shared_bytes && variant.cluster <= card.sms &&
         (variant.family == Family::sm80 || card.capability == 90) &&
         (variant.general ||
          problem.is_plain_with(variant.mask, variant.transform, variant.dropout)) &&
         (variant.invariant || !problem.batch_invariant || variant.pass != Pass::forward) &&
         takes_lengths(variant, problem);
}

bool is_hopeless(const Variant& variant, const Variant& best) {
  return variant.family == best.family && variant.dim_v >= variant.hopeless_width * best.dim_v;
}

struct Search {
  Pass pass;
  std::optional<Family> family = {};
  std::optional<Arithmetic> arithmetic = {};
  const Variant* backward = nullptr;
  std::optional<int> tile_keys = {};
  std::optional<MaskShape> mask_gradient = {};
  bool allows_8bit = false;
};

// Returns the job that a variant would have, unless the search or the variant refuses it.
std::optional<Job> offer(const Planner& planner, const Variant& variant, const Problem& problem,
                         const Search& search) {
  const Job job{.variant = variant,
                .problem = problem,
                .card = planner.card,
                .mask_gradient = search.mask_gradient,
                .backward = search.backward};
  if (variant.pass != search.pass || search.family.value_or(variant.family) != variant.family ||
      search.arithmetic.value_or(variant.arithmetic) != variant.arithmetic ||
      (variant.is_8bit() && !search.allows_8bit) ||
      search.tile_keys.value_or(variant.keys) != variant.keys ||
      !spec_allows(variant, problem, planner.card) || !variant.serves(job)) {
    return std::nullopt;
  }
  return job;
}

// A forward's bits depend on its family and on its tiles of keys. Under batch invariance those must
// follow from the head dims alone, so they are the newest family's and its narrowest variant's.
Search with_invariant_tiles(const Planner& planner, const Problem& problem, Search search) {
  auto order = [](const Variant& variant) {
    return std::tuple(-int(variant.family), variant.dim, -variant.keys);
  };
  const Variant* first = nullptr;
  for (const Variant* variant : planner.variants) {
    if ((!first || order(*variant) < order(*first)) && offer(planner, *variant, problem, search))
      first = variant;
  }
  if (first) search.family = first->family, search.tile_keys = first->keys;
  return search;
}

struct Found {
  const Variant* variant = nullptr;
  double time = INFINITY;
};

Found fastest(const Planner& planner, const Problem& problem, const Search& search) {
  Found best;
  for (const Variant* variant : planner.variants) {
    if (best.variant && is_hopeless(*variant, *best.variant)) continue;
    const std::optional<Job> job = offer(planner, *variant, problem, search);
    const double time = job ? variant->cost(*job) : INFINITY;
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
  throw Unsupported(
      "no " + (search.family ? "sm" + std::to_string(int(*search.family)) + " " : "") +
      std::string(name_of(search.pass)) +
      " kernel in this build serves these options at head dims " + std::to_string(problem.dim) +
      "/" + std::to_string(problem.dim_v) + " in " + std::to_string(card.shared_bytes / 1024) +
      " KiB of shared memory; `python -m cute_attn info` lists its variants");
}

// An fp32 backward must meet its forward's scores again to the bit, so the two passes take the
// arithmetic that is faster for both. Where a call is too small to split, all variants use fp64.
std::optional<Arithmetic> common_arithmetic(const Planner& planner, const Problem& problem,
                                            const Request& request) {
  const bool is_paired =
      request.pass == Pass::backward || (request.pass == Pass::forward && !request.infers);
  if (!problem.dtypes.is_fp32() || !is_paired || problem.is_cached() ||
      unfused::needs_fp64(problem)) {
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
  Search search{request.pass, request.family, common_arithmetic(*this, problem, request)};
  search.allows_8bit = request.allows_8bit;
  if (problem.batch_invariant && request.pass == Pass::forward)
    search = with_invariant_tiles(*this, problem, search);
  Choice choice{require_fastest(*this, problem, search)};
  // A backward in split products has dS in its scratch, and sums the mask's gradient from there.
  if (request.pass == Pass::backward && request.mask_gradient &&
      choice.main->arithmetic != Arithmetic::split) {
    // The kernels on mma.sync serve the calls that the one on wgmma does not.
    const auto family = request.family == Family::sm80 ? request.family : std::nullopt;
    choice.mask_gradient = require_fastest(*this, problem,
                                           {.pass = Pass::mask_gradient,
                                            .family = family,
                                            .arithmetic = choice.main->arithmetic,
                                            .backward = choice.main,
                                            .mask_gradient = request.mask_gradient});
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
  plan.report = launches_of(*choice.main, nullptr);
  if (choice.mask_gradient)
    plan.mask_gradient_report = launches_of(*choice.mask_gradient, choice.main);
  return plan;
}

}  // namespace cute_attn
