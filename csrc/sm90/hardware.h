// The sizes that all wgmma kernels have in common.
#pragma once

#include "launch/tensor_map.h"

namespace cute_attn::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;  // This is the M of every wgmma.
constexpr int kWarpRows = 16;       // A warp holds so many of those, and stores them as one box.
constexpr int kBarrierBytes = 512;  // This holds all of a kernel's barriers, and its work queue.

// A lone consumer needs a second block on its SM, whose products hide its softmax.
constexpr int blocks_per_sm_with(int consumers) { return consumers == 1 ? 2 : 1; }

}  // namespace cute_attn::sm90
