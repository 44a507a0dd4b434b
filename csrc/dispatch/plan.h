// Problem + card -> which kernel runs, and how. No CUDA here: the tests run it on the host.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "dispatch/variants.h"
#include "passes/config.h"

namespace cute_attn {

struct Card {
  int capability;  // 90 for sm90.
  int sms;
  int shared_bytes;  // The most that one block may use.
};

// What a build's device code was compiled for. `ptx` is 0 if it holds none.
struct Targets {
  std::span<const int> sass;
  int ptx;

  constexpr bool cover(int capability) const {
    for (int target : sass) {
      if (target / 10 == capability / 10 && target <= capability) return true;
    }
    return ptx != 0 && ptx <= capability;
  }
};

inline std::string version_of(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

inline void require_covered(const Targets& targets, int capability) {
  if (targets.cover(capability)) return;
  const std::string version = version_of(capability);
  throw std::runtime_error("cute_attn: this card has compute capability " + version +
                           (capability < 80 ? "; the kernels need 8.0 or later"
                                            : ", which this build does not cover; reinstall with "
                                              "TORCH_CUDA_ARCH_LIST=" +
                                                  version));
}

struct Plan {
  const Variant* variant;
  Schedule schedule;
  int blocks;
  bool draws_tickets;   // The schedule needs a counter.
  Workspace workspace;  // Of a backward; its pointers are not set.
};

constexpr bool fits(const Variant& variant, const Problem& problem, const Card& card) {
  const Geometry& geometry = variant.geometry;
  return (variant.family == Family::sm80 || card.capability == 90) && geometry.dim >= problem.dim &&
         geometry.dim_v >= problem.dim_v && geometry.shared_bytes <= card.shared_bytes;
}

inline Plan plan_with(const Variant& variant, const Problem& problem, const Card& card) {
  const Geometry& geometry = variant.geometry;
  const bool forward = variant.pass == Pass::forward;
  const int heads = forward ? problem.heads : problem.kv_heads();
  const int tiles =
      forward ? tiles_in(problem.queries, geometry.queries) : tiles_in(problem.keys, geometry.keys);
  const bool uneven = problem.sequence(0).band.is_uneven();
  const int resident = card.sms * variant.blocks_per_sm;
  // Under a causal mask the last queries see most keys, and the first keys are seen most.
  const Schedule schedule =
      Schedule::make(problem.batch, heads, tiles, uneven, /*last_tile_first=*/forward, resident);
  const bool hopper = variant.family == Family::sm90;
  const int blocks = hopper ? lesser(schedule.size(), resident) : schedule.size();
  const Workspace workspace{.tile_queries = geometry.queries,
                            .queries = padded(problem.queries, geometry.queries),
                            .dim = geometry.dim,
                            .run = hopper ? 4 : 1};
  return {&variant, schedule, blocks, blocks < schedule.size() && (uneven || !forward), workspace};
}

[[noreturn]] inline void refuse(Pass pass, const Problem& problem, const Card& card,
                                std::optional<Family> forced) {
  if (forced == Family::sm90 && card.capability != 90) {
    throw std::runtime_error(
        "cute_attn: kernel='sm90' needs compute capability 9.0, and this card has " +
        version_of(card.capability) + "; 'auto' and 'sm80' are accepted");
  }
  throw std::runtime_error(
      "cute_attn: no " + (forced ? "sm" + std::to_string(int(*forced)) + " " : "") +
      (pass == Pass::forward ? "forward" : "backward") + " kernel in this build serves head dims " +
      std::to_string(problem.dim) + "/" + std::to_string(problem.dim_v) + " in " +
      std::to_string(card.shared_bytes / 1024) +
      " KiB of shared memory; `python -m cute_attn info` lists its variants");
}

// `problem` has at least one query and one key.
inline Plan make_plan(Pass pass, const Problem& problem, const Card& card,
                      std::span<const Variant* const> available,
                      std::optional<Family> forced = std::nullopt) {
  auto first_of = [&](Family family) -> const Variant* {
    for (const Variant* variant : available) {
      if (variant->family == family && variant->pass == pass && fits(*variant, problem, card)) {
        return variant;
      }
    }
    return nullptr;
  };
  const Family preferred = forced.value_or(Family::sm90);
  const Variant* variant = first_of(preferred);
  if (!variant && !forced)
    variant = first_of(preferred == Family::sm80 ? Family::sm90 : Family::sm80);
  if (!variant) refuse(pass, problem, card, forced);
  return plan_with(*variant, problem, card);
}

}  // namespace cute_attn
