// A problem together with its tensors. Every kernel's parameters start with one of these.
#pragma once

#include "attention/problem.h"
#include "attention/statistics.h"

namespace cute_attn {

// The LSE, its gradient and the sinks' terms are indexed as Problem::first_query_index says.
struct ForwardCall {
  Problem problem;
  Operand q, k, v, out;
  SplitLse* lse;  // It is null in a forward if nobody needs it.
};

struct BackwardCall : ForwardCall {
  Operand grad_out, grad_q, grad_k, grad_v;
  const float* grad_lse;  // It may be null.
  float* sink_terms;      // What each query adds to its sink's gradient. It may be null.
};

}  // namespace cute_attn
