// The chores that the backward does not do itself. A warp takes a strip, kColumns at a time.
#pragma once

#include "passes/config.h"
#include "schedule/pre_post.cuh"

namespace cute_attn::passes {

// Both passes go last to first: the backward starts on the first heads, and ends on the last, so
// those are the ones in L2.
CUTE_DEVICE int strips_from_the_end() { return blockIdx.x * kChoreWarps + warp_index(); }

template <class Element, int kColumns = kChoreColumns>
CUTE_DEVICE void prepare(const BackwardParams& params) {
  const Chores& chores = params.chores;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (int i = thread; i < params.workspace.counter_count; i += gridDim.x * blockDim.x) {
    params.workspace.counters[i] = 0;
  }

  const int index = chores.strips_of_a_pass() - 1 - strips_from_the_end();
  if (index < 0) return;
  const QueryStrip strip = chores.strip<true>(params.problem, params.workspace, index);
  if (strip.first < 0) return;
  clear_grad_q(params.workspace, index);
  if (kColumns == kChoreColumns && params.problem.dim_v <= 32) {
    prepare_stats<Element, 32>(params, strip);
  } else {
    prepare_stats<Element, kColumns>(params, strip);
  }
}

template <class Element, int kColumns = kChoreColumns>
CUTE_DEVICE void finalize(const BackwardParams& params) {
  const Chores& chores = params.chores;
  if (strips_from_the_end() >= chores.strips_of_a_pass()) return;
  const QueryStrip strip = chores.strip<true>(params.problem, params.workspace,
                                              chores.strips() - 1 - strips_from_the_end());
  if (strip.first < 0) return;
  if (params.workspace.run == 1) {
    finalize_grad_q<Element, kColumns, 1>(params, strip);
  } else {
    finalize_grad_q<Element, kColumns, 4>(params, strip);
  }
}

// Kernels of their own, because the registers would cost narrow heads their occupancy.
template <class Element>
CUTE_DEVICE void prepare_wide(const BackwardParams& params) {
  prepare<Element, 2 * kChoreColumns>(params);
}

template <class Element>
CUTE_DEVICE void finalize_wide(const BackwardParams& params) {
  finalize<Element, 2 * kChoreColumns>(params);
}

}  // namespace cute_attn::passes
