// Plans a pass for a device, and runs the plan's kernels in order.
#pragma once

#include "dispatch/plan.h"
#include "dispatch/runtime.h"

namespace cute_attn {

// For tests and tuning: from now on, plans use only variants whose name matches `pattern` and that
// need at most `shared_bytes`. An empty pattern and 0 lift the limits. Not for concurrent use.
void restrict_plans(const std::string& pattern, int shared_bytes);

Plan plan_for(Pass pass, const Problem& problem, int device, std::optional<Family> forced);
MaskGradientPlan plan_mask_gradient(const Problem& problem, MaskShape shape, int device);

// The plans have been placed.
void run_forward(const Plan& plan, const ForwardParams& params, Queue queue);
void run_backward(const Plan& plan, const BackwardParams& params, Queue queue);
void run_mask_gradient(const MaskGradientPlan& plan, const BackwardParams& params, Queue queue);

// `dtype` is "fp16", "bf16" or "fp32".
void run_merge(Pass pass, std::string_view dtype, const passes::MergeParams& params, Queue queue);

}  // namespace cute_attn
