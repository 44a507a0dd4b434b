// The parameters of pre_post.cuh.
#pragma once

#include "schedule/backward_params.h"
#include "schedule/pre_post.h"

namespace cute_attn::passes {

constexpr int kPrePostWarps = 4, kPrePostColumns = 64;

struct PrePostParams : WorkspaceParams {
  PrePost pre_post;
  int* counters;  // The preprocess clears these for the later launches.
  int counter_count;
};

}  // namespace cute_attn::passes
