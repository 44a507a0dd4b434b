// Runs a unfused variant: for each chunk, its scores and then its products.
#pragma once

#include "dispatch/plan.h"
#include "dispatch/runtime.h"

namespace cute_attn {

void run_unfused_forward(const Plan& plan, const ForwardParams& params, Queue queue);

// After the statistics are in the workspace.
void run_unfused_backward(const Plan& plan, const BackwardParams& params,
                          Fp32MaskGradient grad_mask, Queue queue);

}  // namespace cute_attn
