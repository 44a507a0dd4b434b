// TMA descriptors for the wgmma kernels.
#pragma once

#include "dispatch/variants.h"

namespace cute_attn {

// The kernel's params, with a tensor map for each tensor that it moves in tiles.
sm90::ForwardParams with_tensor_maps(const ForwardParams& params, const Geometry& geometry);
sm90::BackwardParams with_tensor_maps(const BackwardParams& params, const Geometry& geometry);
sm90::BlockedParams with_tensor_maps(const blocked::Params& params, int inputs);

}  // namespace cute_attn
