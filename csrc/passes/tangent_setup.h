// Plans what surrounds a tangent kernel, and estimates its time.
#pragma once

#include "passes/backward_setup.h"
#include "passes/forward_setup.h"
#include "passes/summarize.h"
#include "schedule/tangent_params.h"

namespace cute_attn::passes {

// This is for a kernel whose work tiles are QueryTiles or KeyTiles.
class TangentSetup {
 public:
  // A kernel that owns keys takes split walks if it names the Workspace::run of its sums.
  TangentSetup(const Job& job, Plan& plan, bool is_persistent, int run = 0);

  int blocks() const { return grid_.blocks; }
  TangentParams params(const Bindings& bind) const;
  void postprocess(const Job& job, Plan& plan) const;

 private:
  SkipLists skip_lists_;
  Grid grid_;
  WalkSplits splits_;
  KeySums key_sums_;
};

// Returns the parameters without a schedule.
TangentParams tangent_params(const Bindings& bind);

// Returns the time of such a kernel, if it computes its products at this head dim.
double time_of_tangents(const Job& job, int dim);

}  // namespace cute_attn::passes
