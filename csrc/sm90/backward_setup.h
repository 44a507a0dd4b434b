// The planning that the wgmma backwards have in common.
#pragma once

#include "passes/backward_setup.h"
#include "sm90/backward_loads.h"

namespace cute_attn::sm90 {

// Plans the preprocess of a persistent backward that has its schedule, and returns its number of
// blocks. If `may_fuse`, the kernel takes over most of the pre- and postprocess where that pays.
int plan_persistent_backward(const Job& job, Plan& plan, passes::BackwardSetup& setup,
                             const WorkEstimate& work, bool may_fuse);

BackwardLoadParams load_params(const KernelSpec& spec, const passes::BackwardSetup& setup,
                               const Bindings& bind);

}  // namespace cute_attn::sm90
