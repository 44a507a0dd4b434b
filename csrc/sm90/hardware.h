// The sizes that all wgmma kernels have in common.
#pragma once

#include "launch/tensor_map.h"

namespace cute_attn::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;  // This is the M of every wgmma.
constexpr int kWarpRows = 16;       // A warp holds so many of those, and stores them as one box.
constexpr int kBarrierBytes = 512;  // This holds all of a kernel's barriers, and its work queue.

}  // namespace cute_attn::sm90
