// TMA descriptors for the wgmma kernels.
#pragma once

#include "dispatch/runtime.h"

namespace cute_attn {

// The kernel's params, with a tensor map for each tensor that it moves in tiles.
sm90::ForwardParams with_tensor_maps(const ForwardParams& params, const Geometry& geometry);
sm90::BackwardParams with_tensor_maps(const BackwardParams& params, const Geometry& geometry);
sm90::UnfusedParams with_tensor_maps(const unfused::Params& params, const Geometry& geometry);

// Launches a variant of either family.
template <class Params>
void run_variant(const Variant& variant, int blocks, const Params& params, Queue queue) {
  const Kernel kernel = kernel_of(variant, params.problem.dtypes.query, queue.device);
  if (variant.family == Family::sm90) {
    const auto extended = with_tensor_maps(params, variant.geometry);
    kernel.launch(blocks, variant.geometry.threads, &extended, queue.stream);
  } else {
    kernel.launch(blocks, variant.geometry.threads, &params, queue.stream);
  }
}

}  // namespace cute_attn
