// Problem + card -> which kernel runs, and how. No CUDA here: the tests run it on the host.
#pragma once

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

inline void require_covered(const Targets& targets, int capability) {
  if (targets.cover(capability)) return;
  const std::string version =
      std::to_string(capability / 10) + "." + std::to_string(capability % 10);
  throw std::runtime_error("cute_attn: this card has compute capability " + version +
                           (capability < 80 ? "; the kernels need 8.0 or later"
                                            : ", which this build does not cover; reinstall with "
                                              "TORCH_CUDA_ARCH_LIST=" + version));
}

struct Plan {
  const Variant* variant;
  Schedule schedule;
  int blocks;
  Workspace workspace;  // Of a backward; its pointers are not set.
};

constexpr bool fits(const Variant& variant, const Problem& problem, const Card& card) {
  const Geometry& geometry = variant.geometry;
  return geometry.dim >= problem.dim && geometry.dim_v >= problem.dim_v &&
         geometry.shared_bytes <= card.shared_bytes;
}

inline Plan plan_with(const Variant& variant, const Problem& problem, const Card& card) {
  const Geometry& geometry = variant.geometry;
  const bool forward = variant.pass == Pass::forward;
  const int heads = forward ? problem.heads : problem.kv_heads();
  const int tiles =
      forward ? tiles_in(problem.queries, geometry.queries) : tiles_in(problem.keys, geometry.keys);
  // Under a causal mask the last queries see most keys, and the first keys are seen most.
  const Schedule schedule =
      Schedule::make(problem.batch, heads, tiles, problem.sequence(0).band.is_uneven(),
                     /*last_tile_first=*/forward, card.sms * variant.blocks_per_sm);
  const Workspace workspace{.tile_queries = geometry.queries,
                            .queries = padded(problem.queries, geometry.queries),
                            .dim = geometry.dim,
                            .run = 1};
  return {&variant, schedule, schedule.size(), workspace};
}

// `problem` has at least one query and one key.
inline Plan make_plan(Pass pass, const Problem& problem, const Card& card,
                      std::span<const Variant* const> available) {
  for (const Variant* variant : available) {
    if (variant->pass == pass && fits(*variant, problem, card)) {
      return plan_with(*variant, problem, card);
    }
  }
  throw std::runtime_error(std::string("cute_attn: no ") +
                           (pass == Pass::forward ? "forward" : "backward") +
                           " kernel in this build serves head dims " + std::to_string(problem.dim) +
                           "/" + std::to_string(problem.dim_v) + " in " +
                           std::to_string(card.shared_bytes / 1024) +
                           " KiB of shared memory; `python -m cute_attn info` lists its variants");
}

}  // namespace cute_attn
