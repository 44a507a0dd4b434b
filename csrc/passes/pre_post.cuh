// The backward's preprocess and postprocess, for the heads whose main kernel does not fuse them. A
// warp takes a warp tile, kColumns at a time.
#pragma once

#include "passes/pre_post.h"
#include "schedule/pre_post.cuh"

namespace cute_attn::passes {

// Both passes go last to first: the backward starts on the first heads, and ends on the last, so
// those are the ones in L2.
CUTE_DEVICE int warp_tiles_from_the_end() { return blockIdx.x * kPrePostWarps + warp_index(); }

template <class Element, int kColumns = kPrePostColumns>
CUTE_DEVICE void preprocess(const PrePostParams& params) {
  const PrePost& pre_post = params.pre_post;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (int i = thread; i < params.counter_count; i += gridDim.x * blockDim.x) {
    params.counters[i] = 0;
  }

  const int index = pre_post.warp_tiles_of_a_pass() - 1 - warp_tiles_from_the_end();
  if (index < 0) return;
  const QueryWarpTile warp_tile = pre_post.warp_tile<true>(params.problem, params.workspace, index);
  if (warp_tile.first < 0) return;
  clear_grad_q(params.workspace, index);
  if (kColumns == kPrePostColumns && params.problem.dim_v <= 32) {
    preprocess_stats<Element, 32>(params, warp_tile);
  } else {
    preprocess_stats<Element, kColumns>(params, warp_tile);
  }
}

template <class Element, int kColumns = kPrePostColumns>
CUTE_DEVICE void postprocess(const PrePostParams& params) {
  const PrePost& pre_post = params.pre_post;
  if (warp_tiles_from_the_end() >= pre_post.warp_tiles_of_a_pass()) return;
  const QueryWarpTile warp_tile = pre_post.warp_tile<true>(
      params.problem, params.workspace, pre_post.warp_tiles() - 1 - warp_tiles_from_the_end());
  if (warp_tile.first < 0) return;
  if (params.workspace.run == 1) {
    postprocess_grad_q<Element, kColumns, 1>(params, warp_tile);
  } else {
    postprocess_grad_q<Element, kColumns, 4>(params, warp_tile);
  }
}

// These are kernels of their own, because their registers would cost narrow heads their occupancy.
template <class Element>
CUTE_DEVICE void preprocess_wide(const PrePostParams& params) {
  preprocess<Element, 2 * kPrePostColumns>(params);
}

template <class Element>
CUTE_DEVICE void postprocess_wide(const PrePostParams& params) {
  postprocess<Element, 2 * kPrePostColumns>(params);
}

}  // namespace cute_attn::passes
