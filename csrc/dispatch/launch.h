// Plans a pass for a device, and runs the plan's kernels in order.
#pragma once

#include "dispatch/plan.h"
#include "dispatch/runtime.h"

namespace cute_attn {

// For tests and tuning: from now on, plans use only variants whose name matches `pattern` and that
// need at most `shared_bytes`, and chunks fit `scratch_bytes`. An empty pattern and 0 lift the
// limits. Not for concurrent use.
void restrict_plans(const std::string& pattern, int shared_bytes, int64_t scratch_bytes);

Plan plan_for(Pass pass, const Problem& problem, int device, Request request);
// Leaves `backward` with no blocks if this kernel does their work too.
MaskGradientPlan plan_mask_gradient(Plan& backward, MaskShape shape, int device);

// The plans have been placed.
void run_forward(const Plan& plan, ForwardParams params, Queue queue);
void run_backward(const Plan& plan, BackwardParams params, Fp32MaskGradient grad_mask, Queue queue);
void run_mask_gradient(const MaskGradientPlan& plan, const BackwardParams& params, Queue queue);

void run_append(Dtype dtype, const passes::AppendParams& params, Queue queue);
void run_merge(Pass pass, Dtype dtype, const passes::MergeParams& params, Queue queue);

}  // namespace cute_attn
