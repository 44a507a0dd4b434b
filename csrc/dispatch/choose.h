// Which variants can serve a problem, and which of those is fastest.
#pragma once

#include <optional>

#include "dispatch/estimate.h"

namespace cute_attn {

constexpr int kWidestFused = 256;

// Such a kernel writes only the rows of dQ that see a key. Over several tiles of keys, each block
// needs scratch for the dQ of a whole group.
constexpr bool suits_whole_heads(const Geometry& geometry, const Problem& problem) {
  constexpr int kMostQueries = 512;
  const Band band = problem.longest_band();
  return !band.seen_by({0, 1}).empty() && !band.seen_by({band.rows - 1, band.rows}).empty() &&
         (problem.keys <= geometry.keys ||
          int64_t{problem.group} * problem.queries <= kMostQueries);
}

constexpr bool serves_lengths(const Variant& variant, const Problem& problem) {
  const Geometry& geometry = variant.geometry;
  if (geometry.columns > 0) return true;
  // The backward must meet the forward's scores again, so both take fp64 products or neither does.
  if (geometry.parts > 1 && !blocked::is_too_small_to_split(problem)) return false;
  if (problem.is_cached()) return geometry.decodes;
  if (problem.is_packed()) {
    return (variant.general || geometry.packed) && !geometry.decodes && !geometry.all_keys;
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
      problem.dtype == Dtype::fp32 || greater(problem.dim, problem.dim_v) > kWidestFused;
  return (geometry.parts > 1) == (problem.dtype == Dtype::fp32) &&
         (needs_blocks || geometry.columns == 0) && geometry.dim >= problem.dim &&
         geometry.dim_v >= problem.dim_v && geometry.shared_bytes <= card.shared_bytes &&
         (variant.family == Family::sm80 || card.capability == 90) &&
         (variant.general || !needs_general(variant, problem)) && serves_lengths(variant, problem);
}

constexpr bool is_short_backward(const Variant& variant) {
  return variant.pass == Pass::mask_gradient && variant.geometry.all_keys;
}

constexpr bool is_twice_as_wide(const Variant& variant, const Variant& other) {
  return variant.family == other.family && variant.geometry.columns == 0 &&
         !variant.geometry.decodes && variant.geometry.dim_v >= 2 * other.geometry.dim_v;
}

[[noreturn]] inline void refuse(Pass pass, const Problem& problem, const Card& card,
                                std::optional<Family> forced) {
  if (forced == Family::sm90 && card.capability != 90) {
    throw std::runtime_error(
        "cute_attn: kernel='sm90' needs compute capability 9.0, and this card has " +
        version_of(card.capability) + "; 'auto' and 'sm80' are accepted");
  }
  constexpr const char* kPasses[] = {"forward", "backward", "mask gradient"};
  throw std::runtime_error(
      "cute_attn: no " + (forced ? "sm" + std::to_string(int(*forced)) + " " : "") +
      kPasses[int(pass)] + " kernel in this build serves these options at head dims " +
      std::to_string(problem.dim) + "/" + std::to_string(problem.dim_v) + " in " +
      std::to_string(card.shared_bytes / 1024) +
      " KiB of shared memory; `python -m cute_attn info` lists its variants");
}

// `problem` has at least one query and one key.
inline const Variant& choose(Pass pass, const Problem& problem, const Card& card,
                             std::span<const Variant* const> available,
                             std::optional<Family> forced) {
  const Variant* best = nullptr;
  double best_time = INFINITY;
  for (const Variant* variant : available) {
    // To save the host's time: twice the width does not win.
    if (variant->pass != pass || (best && is_twice_as_wide(*variant, *best)) ||
        is_short_backward(*variant) || forced.value_or(variant->family) != variant->family ||
        !serves(*variant, problem, card)) {
      continue;
    }
    const double time = estimated_time(*variant, problem, card);
    if (time < best_time) best = variant, best_time = time;
  }
  if (!best) refuse(pass, problem, card, forced);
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
        problem.group == 1 && problem.softcap == 0) {
      return *variant;
    }
  }
  return choose(Pass::mask_gradient, problem, card, available, {});
}

}  // namespace cute_attn
