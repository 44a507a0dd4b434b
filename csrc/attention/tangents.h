// The tensors of a derivative along a direction; tangent.cuh has the formulas.
#pragma once

#include "attention/mask.h"
#include "attention/operand.h"
#include "attention/statistics.h"

namespace cute_attn {

// The arrays with a value for each query are indexed as Problem::first_query_index says.
struct Tangents {
  Operand q, k, v;
  Mask mask;           // It is additive or absent, and has no summary.
  const float* sinks;  // Each query has one of its own. It may be null.

  // These are results.
  Operand out;
  SplitLse* lse;        // The shift counts as a constant.
  TangentStats* stats;  // See TangentParams. It is null if no kernel reads it.
};

}  // namespace cute_attn
