// Which variants can serve a problem, and which of those is fastest.
#pragma once

#include <optional>

#include "dispatch/estimate.h"

namespace cute_attn {

constexpr int kWidestFused = 256;

// Such a kernel writes only the rows of dQ that see a key. Over several tiles of keys, each block
// needs scratch for the dQ of a whole group.
constexpr bool suits_whole_heads(const Geometry& geometry, const Problem& problem) {
  constexpr int kMostQueries = 1024;
  const Band band = problem.longest_band();
  return !band.seen_by({0, 1}).empty() && !band.seen_by({band.rows - 1, band.rows}).empty() &&
         (problem.keys <= geometry.keys ||
          int64_t{problem.group} * problem.queries <= kMostQueries);
}

constexpr bool serves_lengths(const Variant& variant, const Problem& problem) {
  const Geometry& geometry = variant.geometry;
  if (geometry.columns > 0) return true;
  if (problem.is_cached()) return geometry.decodes;
  if (problem.is_packed()) {
    return (variant.general || geometry.packed) && !geometry.decodes && !geometry.all_keys &&
           !geometry.is_fp64();
  }
  if (geometry.whole_heads) return suits_whole_heads(geometry, problem);
  return !geometry.all_keys || problem.keys <= geometry.keys;
}

constexpr bool needs_general(const Variant& variant, const Problem& problem) {
  return problem.has_score_options() ||
         (variant.pass == Pass::forward
              ? problem.sinks != nullptr
              : problem.deterministic && variant.geometry.accumulates_grad_q());
}

constexpr bool serves(const Variant& variant, const Problem& problem, const Card& card) {
  const Geometry& geometry = variant.geometry;
  const bool needs_blocks =
      problem.dtypes.is_fp32() || max(problem.dim, problem.dim_v) > kWidestFused;
  return (geometry.parts > 1) == (problem.dtypes.is_fp32()) &&
         (needs_blocks || geometry.columns == 0) && geometry.dim >= problem.dim &&
         geometry.dim_v >= problem.dim_v && geometry.shared_bytes <= card.shared_bytes &&
         (variant.family == Family::sm80 || card.capability == 90) &&
         (!geometry.is_fp64() || card.has_fast_fp64() || unfused::is_too_small_to_split(problem)) &&
         (variant.general || !needs_general(variant, problem)) && serves_lengths(variant, problem);
}

constexpr bool is_short_backward(const Variant& variant) {
  return variant.pass == Pass::mask_gradient && variant.geometry.all_keys;
}

// It could not win, and to estimate it would cost the host time.
constexpr bool is_much_wider(const Variant& variant, const Variant& other) {
  const Geometry& geometry = variant.geometry;
  return variant.family == other.family && geometry.columns == 0 &&
         geometry.dim_v >= (geometry.decodes ? 4 : 2) * other.geometry.dim_v;
}

[[noreturn]] inline void refuse(Pass pass, const Problem& problem, const Card& card,
                                std::optional<Family> forced) {
  if (forced == Family::sm90 && card.capability != 90) {
    throw Unsupported("kernel='sm90' needs compute capability 9.0, and this card has " +
                      version_of(card.capability) + "; 'auto' and 'sm80' are accepted");
  }
  constexpr const char* kPasses[] = {"forward", "backward", "mask gradient"};
  throw Unsupported(
      "no " + (forced ? "sm" + std::to_string(int(*forced)) + " " : "") + kPasses[int(pass)] +
      " kernel in this build serves these options at head dims " + std::to_string(problem.dim) +
      "/" + std::to_string(problem.dim_v) + " in " + std::to_string(card.shared_bytes / 1024) +
      " KiB of shared memory; `python -m cute_attn info` lists its variants");
}

// What the caller says, beyond the problem.
struct Request {
  std::optional<Family> family;
  bool infers = false;  // No backward can follow this forward.
};

struct Choice {
  const Variant* variant = nullptr;
  double time = INFINITY;
};

inline Choice fastest(Pass pass, const Problem& problem, const Card& card,
                      std::span<const Variant* const> available, std::optional<Family> family,
                      std::optional<bool> in_fp64) {
  Choice best;
  for (const Variant* variant : available) {
    if (variant->pass != pass || (best.variant && is_much_wider(*variant, *best.variant)) ||
        is_short_backward(*variant) || family.value_or(variant->family) != variant->family ||
        !serves(*variant, problem, card) || (in_fp64 && variant->geometry.is_fp64() != *in_fp64)) {
      continue;
    }
    const double time = estimated_time(*variant, problem, card);
    if (time < best.time) best = {variant, time};
  }
  return best;
}

// `problem` has at least one query and one key.
inline const Variant& choose(Pass pass, const Problem& problem, const Card& card,
                             std::span<const Variant* const> available, Request request) {
  // The backward must meet the forward's scores again, so both take fp64 products or neither does.
  // Where a call is too small to split, every variant does.
  std::optional<bool> in_fp64;
  if (problem.dtypes.is_fp32() && pass != Pass::mask_gradient && !request.infers &&
      !problem.is_cached() && !unfused::is_too_small_to_split(problem)) {
    auto of_both = [&](bool fp64) {
      return fastest(Pass::forward, problem, card, available, request.family, fp64).time +
             fastest(Pass::backward, problem, card, available, request.family, fp64).time;
    };
    in_fp64 = of_both(true) < of_both(false);
  }
  const Variant* best = fastest(pass, problem, card, available, request.family, in_fp64).variant;
  if (!best) refuse(pass, problem, card, request.family);
  return *best;
}

// The kernel for an additive mask's gradient. A short backward, which takes over the work of
// `backward` too, wherever one serves.
inline const Variant& choose_mask_gradient(const Variant& backward, const Problem& problem,
                                           const Card& card,
                                           std::span<const Variant* const> available) {
  for (const Variant* variant : available) {
    if (is_short_backward(*variant) && backward.geometry.all_keys &&
        serves(*variant, problem, card) && problem.queries <= variant->geometry.queries &&
        problem.group == 1 && !problem.has_score_derivative()) {
      return *variant;
    }
  }
  return choose(Pass::mask_gradient, problem, card, available, {});
}

}  // namespace cute_attn
