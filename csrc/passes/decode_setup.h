// Plans what surrounds a forward over DecodeWork: its schedule or its list, and the combine pass.
#pragma once

#include "passes/forward_setup.h"
#include "passes/list_work.h"

namespace cute_attn::passes {

struct DecodeTraits {
  bool is_persistent = false;  // With a list, every kernel is.
  bool reads_skip_list = true;
  double steps_to_start;     // A listed work tile costs so many beside its own.
  int blocks_of_a_tile = 1;  // Without a list, so many blocks divide a work tile's columns.
};

class DecodeSetup {
 public:
  // Plans the passes that come first.
  DecodeSetup(const Job& job, Plan& plan, const WorkEstimate& work, const DecodeTraits& traits);

  int blocks() const { return grid_.blocks; }
  DecodeParams params(const Bindings& bind) const;

  // Plans the combine pass, if the keys may be split.
  Report finish(const Job& job, Plan& plan) const;

 private:
  GqaPacking gqa_;
  int splits_;
  PlannedSkipList skip_list_;
  Grid grid_;
  PlannedWorkList list_;
  Scratch<float> segment_sums_, partial_out_;
  Scratch<SplitLse> partial_lse_;
};

// Plans a whole forward whose parameters are DecodeParams.
Report plan_decode(const Job& job, Plan& plan, Kernel kernel, const WorkEstimate& work,
                   const DecodeTraits& traits);

}  // namespace cute_attn::passes
