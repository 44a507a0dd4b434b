// The parameters of pre_post.cuh.
#pragma once

#include "schedule/backward_params.h"
#include "schedule/pre_post.h"

namespace cute_attn::passes {

constexpr int kPrePostWarps = 4, kPrePostColumns = 64;

// The accumulators of dK and dV, as those of the transposed problem.
struct KeyAccumulators {
  Problem problem;
  Workspace workspace;
  PrePost pre_post;
  int grad_v_column;
};

// The first `key_warps` warps take a warp tile of keys each, and the others one of queries.
struct PrePostParams : WorkspaceParams {
  PrePost pre_post;
  KeyAccumulators keys;
  int key_warps, query_warps;
  int* counters;  // The preprocess clears these for the later launches.
  int counter_count;
  bool skips_delta;
};

}  // namespace cute_attn::passes
