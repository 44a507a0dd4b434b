// Which variant is fastest for a problem: a rule over sizes, with no table of shapes.
#pragma once

#include <algorithm>
#include <optional>

#include "dispatch/strips.h"

namespace cute_attn {

constexpr int kWidestFused = 256;

// Such a kernel writes only the rows of dQ that see a key, and goes over a head's queries once for
// each tile of keys, which they should survive in L2.
constexpr bool suits_whole_heads(const Geometry& geometry, const Problem& problem) {
  constexpr int kMostQueries = 512;  // Of a group, at any head dim: a wider one also takes longer.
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
    return (variant.general || geometry.packed) && !geometry.decodes && !geometry.all_keys;
  }
  if (geometry.whole_heads) return suits_whole_heads(geometry, problem);
  return !geometry.all_keys || problem.keys <= geometry.keys;
}

constexpr bool serves(const Variant& variant, const Problem& problem, const Card& card) {
  const Geometry& geometry = variant.geometry;
  const bool needs_blocks =
      problem.dtype == Dtype::fp32 || greater(problem.dim, problem.dim_v) > kWidestFused;
  return (geometry.parts > 1) == (problem.dtype == Dtype::fp32) &&
         (needs_blocks || geometry.columns == 0) && geometry.dim >= problem.dim &&
         geometry.dim_v >= problem.dim_v && geometry.shared_bytes <= card.shared_bytes &&
         (variant.family == Family::sm80 || card.capability == 90) &&
         (variant.general || !problem.needs_general_variant(variant.pass != Pass::forward)) &&
         serves_lengths(variant, problem);
}

constexpr bool is_short_backward(const Variant& variant) {
  return variant.pass == Pass::mask_gradient && variant.geometry.all_keys;
}

constexpr bool is_twice_as_wide(const Variant& variant, const Variant& other) {
  return variant.family == other.family && variant.geometry.columns == 0 &&
         !variant.geometry.decodes && variant.geometry.dim_v >= 2 * other.geometry.dim_v;
}

// In microseconds, as if the card's SMs were an H100's. Only the order of two estimates matters.
constexpr double estimated_time(const Variant& variant, const Problem& problem, const Card& card) {
  constexpr double kReferenceSms = 132, kBytesPerMicrosecond = 2.5e6;
  constexpr double kStepsToStartAndEnd = 0.5, kGeneralSlowdown = 1.1, kTimeOfAPass = 3;
  constexpr double kTimeToSetUpTma = 2;
  const Geometry& geometry = variant.geometry;
  const Strips strips(variant, problem, card);
  const bool backward = variant.pass == Pass::backward;
  const int step = greater(geometry.columns, geometry.slice);
  const int dims = step ? padded(problem.dim, step) + padded(problem.dim_v, step)
                        : geometry.dim + geometry.dim_v;
  const double tile_flop = (backward ? 5 : 2) * double(geometry.queries) * geometry.keys * dims;
  // TMA pays by the row of a box, and dearly if that starts within a sector of memory.
  constexpr double kSplitSectorSlowdown = 1.4;
  const bool splits_sectors = variant.family == Family::sm90 && !backward &&
                              panel_width(geometry.dim) < 64 && problem.dim % 16 != 0;
  const double tile_time = tile_flop * kReferenceSms / (variant.tflops * 1e6) *
                           (variant.general ? kGeneralSlowdown : 1) *
                           (splits_sectors ? kSplitSectorSlowdown : 1);
  const double steps = strips.steps + kStepsToStartAndEnd;
  const int count = strips.count();
  // Uneven strips even out over the SMs; equal ones come in whole waves.
  const double waves = strips.band.is_uneven() && !geometry.whole_heads
                           ? std::max(double(count) / card.sms, 1.0)
                           : tiles_in(count, card.sms);
  // dQ's accumulators are cleared, updated and read.
  const bool accumulates = backward && geometry.accumulates_grad_q();
  const double workspace_bytes =
      accumulates * 12.0 * Workspace::make(problem, geometry.queries, 0, 0).tile_count(problem) *
      geometry.queries * geometry.dim;
  const int splits = strips.stacking.splits;
  const double combine_time = splits == 1 ? 0
                                          : kTimeOfAPass + 8.0 * splits * problem.query_count() *
                                                               problem.dim_v / kBytesPerMicrosecond;
  // A variant reaches its rate only with all its blocks on an SM.
  const double least_waves = 0.7 * variant.blocks_per_sm;
  return std::max(waves, least_waves) * steps * tile_time + workspace_bytes / kBytesPerMicrosecond +
         combine_time + accumulates * kTimeOfAPass +
         (variant.family == Family::sm90) * kTimeToSetUpTma;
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
  double best_time = 0;
  for (const Variant* variant : available) {
    // To save the host's time: twice the width does not win.
    if (variant->pass != pass || (best && is_twice_as_wide(*variant, *best)) ||
        is_short_backward(*variant) || forced.value_or(variant->family) != variant->family ||
        !serves(*variant, problem, card)) {
      continue;
    }
    const double time = estimated_time(*variant, problem, card);
    if (!best || time < best_time) best = variant, best_time = time;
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
