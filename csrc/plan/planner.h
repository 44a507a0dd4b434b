// Chooses the fastest variants for a call, and has them write its plan. Nothing here needs CUDA.
#pragma once

#include <span>

#include "launch/variant.h"

namespace cute_attn {

// What the caller says, beyond the problem.
struct Request {
  Pass pass;  // A mask_gradient comes with its backward, and is not requested.
  std::optional<Family> family = {};
  bool infers = false;                          // No backward can follow this forward.
  std::optional<MaskShape> mask_gradient = {};  // It is set if this backward must compute that too.
  bool allows_8bit = false;  // A forward may multiply in 8 bits, if that is faster.

  bool operator==(const Request&) const = default;
};

struct Choice {
  const Variant* main;
  const Variant* mask_gradient = nullptr;  // It is null unless that takes a kernel of its own.
  const Variant* stand_by = nullptr;       // See Job.
};

// Problems have at least one query and one key.
struct Planner {
  Card card;
  std::span<const Variant* const> variants;
  int64_t scratch_limit = kScratchLimit;

  // Throws if no variant serves.
  Choice choose(const Problem& problem, const Request& request) const;

  Plan plan(const Problem& problem, const Request& request, const Choice& choice) const;
};

}  // namespace cute_attn
