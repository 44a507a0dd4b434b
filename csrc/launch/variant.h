// A compiled variant of a kernel, and the job that the planner offers it.
#pragma once

#include <optional>

#include "launch/card.h"
#include "launch/plan.h"
#include "schedule/mask_gradient.h"

namespace cute_attn {

// Kernels that keep scores in scratch memory cut the problem into chunks that fit this.
constexpr int64_t kScratchLimit = int64_t{512} << 20;

struct Variant : KernelSpec {
  std::string_view name, kernel;
  bool general;  // A plain variant knows no option but the band, unless its config says so.
  int tflops;

  constexpr Variant(KernelSpec spec, std::string_view name, std::string_view kernel, bool general,
                    int tflops)
      : KernelSpec(spec), name(name), kernel(kernel), general(general), tflops(tflops) {}

  virtual bool serves(const Job& job) const = 0;
  virtual double cost(const Job& job) const = 0;
  virtual Report launches(const Job& job, Plan& plan) const = 0;
  virtual Features features() const = 0;
};

// The problem has at least one query and one key. Only a forward can have a cache.
struct Job {
  const Variant& variant;
  const Problem& problem;
  const Card& card;
  int64_t scratch_limit = kScratchLimit;
  std::optional<MaskShape> mask_gradient = {};  // It is set if a backward must compute that too.
  const Variant* backward = nullptr;            // A kernel for the mask's gradient follows this.
  const Variant* stand_by = nullptr;  // It takes over if fp16 parts cannot hold the values.

  int blocks_per_sm() const {
    return min(variant.blocks_per_sm, card.blocks_that_fit(variant.shared_bytes));
  }
  // A cluster plans as one block, on one SM that is so many times as fast.
  int sms() const { return card.sms / variant.cluster; }
  int resident_blocks() const { return sms() * blocks_per_sm(); }

  Kernel kernel(bool follows_closely) const {
    return {variant.name,    variant.name,         name_of(problem.dtypes.query),
            variant.threads, variant.shared_bytes, follows_closely,
            variant.cluster};
  }
  // An early launch costs the unfused products of wide heads up to a fifth of their speed.
  Kernel kernel() const {
    return kernel(variant.follows_late || (variant.family == Family::sm90 && problem.dim <= 256));
  }
};

}  // namespace cute_attn
