// The backward's preprocess and postprocess, for the heads whose main kernel does not fuse them. A
// warp takes a warp tile, kColumns at a time.
#pragma once

#include "passes/bf16x3_delta.cuh"
#include "passes/pre_post.h"
#include "schedule/accumulate.cuh"
#include "schedule/pre_post.cuh"

namespace cute_attn::passes {

// Both passes go last to first: the backward starts on the first heads, and ends on the last, so
// those are the ones in L2.
CUTE_DEVICE int warp_tiles_from_the_end(const PrePostParams& params) {
  return blockIdx.x * kPrePostWarps + warp_index() - params.key_warps;
}

CUTE_DEVICE void clear_copies(const Workspace& workspace, const PrePost& pre_post, int index) {
  for (int copy = 0; copy < workspace.copies; ++copy) {
    const int64_t in_copy = int64_t{copy} * pre_post.warp_tiles() + index;
    if (!workspace.dense_tokens) clear_accumulators(workspace, in_copy);
    clear_semaphores(workspace, in_copy);
  }
}

// Calls visit(sums, first column) for each slice of a warp tile's dense accumulators, and clears
// them if kClears.
template <bool kClears, class Visit>
CUTE_DEVICE void for_each_dense_slice(const Workspace& workspace, const QueryWarpTile& warp_tile,
                                      Visit visit) {
  constexpr int kSlice = 32;
  CUTE_NO_UNROLL
  for (int first = 0; first < workspace.dim && warp_tile.live_rows() > 0; first += kSlice) {
    Fragment<float, 1, kSlice / 8> sums;
    const Matrix values = as_matrix<16, 16>(sums, 0, first);
    for_each_dense(workspace, warp_tile.sequence, warp_tile.head, warp_tile.first, values,
                   [&](int r, int c, float& sum) { kClears ? sum = 0 : values(r, c) = sum; });
    visit(sums, first);
  }
}

template <class Element, int kColumns = kPrePostColumns, bool kInParts = false>
CUTE_DEVICE void preprocess(const PrePostParams& params) {
  const PrePost& pre_post = params.pre_post;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (int i = thread; i < params.counter_count; i += gridDim.x * blockDim.x) {
    params.counters[i] = 0;
  }

  const int rank = warp_tiles_from_the_end(params), index = params.query_warps - 1 - rank;
  if (rank < 0) return clear_copies(params.keys.workspace, params.keys.pre_post, -1 - rank);
  if (index < 0) return;
  const QueryWarpTile warp_tile = pre_post.warp_tile<true>(params.problem, params.workspace, index);
  if (warp_tile.first < 0) return;
  if (kInParts && params.problem.is_done(warp_tile.sequence.batch, warp_tile.head)) return;
  clear_copies(params.workspace, pre_post, index);
  if (params.workspace.dense_tokens)
    for_each_dense_slice<true>(params.workspace, warp_tile, [](auto&, int) {});
  const int row = lane_index() % QueryWarpTile::kQueries, own_row = row == lane_index() ? row : -1;
  if constexpr (kInParts) {
    store_stats(params, warp_tile, own_row, [&] { return bf16x3_delta(params, warp_tile, row); });
  } else if (kColumns > kPrePostColumns && params.skips_delta) {
    store_stats(params, warp_tile, own_row, [] { return 0.f; });
  } else if (kColumns == kPrePostColumns && params.problem.dim_v <= 32) {
    preprocess_stats<Element, 32>(params, warp_tile);
  } else {
    preprocess_stats<Element, kColumns>(params, warp_tile);
  }
}

template <class Element, int kColumns = kPrePostColumns>
CUTE_DEVICE void postprocess(const PrePostParams& params) {
  const int rank = warp_tiles_from_the_end(params);
  if (rank >= params.query_warps) return;
  auto round = [&](const Workspace& workspace, const QueryWarpTile& warp_tile, const Rounding& to) {
    if (warp_tile.first < 0 || warp_tile.live_rows() <= 0) return;
    const int head = warp_tile.head * (rank < 0 ? int{params.problem.group} : 1);
    if (!kIsCoarse<Element> && params.problem.is_done(warp_tile.sequence.batch, head)) return;
    if (workspace.dense_tokens) {
      return for_each_dense_slice<false>(workspace, warp_tile, [&](auto& sums, int first) {
        store_warp_tile<Element>(sums, to.scale, to.gradient, warp_tile, {first, to.dim});
      });
    }
    auto with_run = [&](auto run) {
      // Summing copies takes twice the registers a column, which would cost the others occupancy.
      if (workspace.copies == 1)
        return round_accumulators<Element, kColumns, run>(workspace, warp_tile, to);
      round_accumulators<Element, kColumns / 2, run>(workspace, warp_tile, to, workspace.copies);
    };
    workspace.run == 1 ? with_run(Int<1>{}) : with_run(Int<4>{});
  };
  if (rank >= 0) {
    const int index = params.pre_post.warp_tiles() - 1 - rank;
    return round(params.workspace,
                 params.pre_post.warp_tile<true>(params.problem, params.workspace, index),
                 rounding_of_grad_q(params));
  }
  // Here each warp tile of keys has one warp for dK, and one for dV.
  const KeyAccumulators& keys = params.keys;
  const int index = -1 - rank;
  round(keys.workspace, keys.pre_post.warp_tile<true>(keys.problem, keys.workspace, index / 2),
        index % 2 ? Rounding{params.grad_v, keys.grad_v_column, params.problem.dim_v, 1}
                  : Rounding{params.grad_k, 0, params.problem.dim, 1});
}

CUTE_DEVICE void preprocess_bf16x3(const PrePostParams& params) {
  preprocess<fp32, kPrePostColumns, true>(params);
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
