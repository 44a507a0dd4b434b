// Starts a pass over packed sequences.
#pragma once

#include "dispatch/plan.h"
#include "dispatch/runtime.h"

namespace cute_attn {

// Launches the pack pass, and ping_pong the operands, (1, heads, tokens, dim), into their windows.
void pack_sequences(const Plan& plan, ForwardParams& params, Queue queue);
void pack_sequences(const Plan& plan, BackwardParams& params, Queue queue);

}  // namespace cute_attn
