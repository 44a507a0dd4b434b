// The parameters of backward_loads.cuh, with which those of every wgmma backward start.
#pragma once

#include "schedule/key_tile.h"
#include "schedule/pre_post.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

constexpr int kBackwardConsumerWarps = 8;  // Only backward.cuh has variants with fewer.
constexpr int kVectorRun = 4;              // Lanes add so many floats at a time to a workspace.

struct BackwardLoadParams : KeyTileParams {
  alignas(16) PrePost pre_post;  // Its sizes are then loaded as one vector.
  TensorMap q_map, k_map, v_map, out_map, grad_out_map, mask_map;
};

}  // namespace cute_attn::sm90
