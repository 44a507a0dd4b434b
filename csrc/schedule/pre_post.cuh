// The backward's preprocess and postprocess of one warp tile. The warp keeps the loads of kColumns
// columns in flight at a time.
#pragma once

#include "schedule/backward_params.h"
#include "schedule/pre_post.h"
#include "schedule/warp_tile.cuh"

namespace cute_attn {

// Returns delta = dO . O of row (lane % kLanes) * kRowsAtOnce + lane / kLanes. dS subtracts it from
// a value that is nearly equal, so fp32 inputs need its sum in fp64.
template <class Element, int kLanes, int kColumns>
CUTE_DEVICE auto delta_from_output(const WorkspaceParams& params, const QueryWarpTile& warp_tile) {
  using Sum = typename ElementTraits<Element>::Sum;
  constexpr int kRowsAtOnce = 32 / kLanes, kStep = kLanes * kVector<Element>;
  constexpr int kRounds = QueryWarpTile::kQueries / kRowsAtOnce;
  Sum sums[kRounds] = {}, delta = 0;
  constexpr int kLoads = ceil_div(kColumns, kStep);
  using Rows = WarpTileRows<Element, kRounds, kRowsAtOnce>;
  const Rows out(params.out, warp_tile, lane_index() / kLanes);
  const Rows grad_out(params.grad_out, warp_tile, lane_index() / kLanes);
  CUTE_NO_UNROLL
  for (int first = lane_index() % kLanes * kVector<Element>; first < params.problem.dim_v;
       first += kLoads * kStep) {
    uint4 outs[kRounds][kLoads] = {}, grads[kRounds][kLoads] = {};
    CUTE_UNROLL
    for (int c = 0; c < kLoads; ++c) {
      if (first + c * kStep >= params.problem.dim_v) continue;
      CUTE_UNROLL
      for (int r = 0; r < kRounds; ++r) {
        outs[r][c] = __ldcg(out.vector(r, first, c * kStep));
        grads[r][c] = __ldcg(grad_out.vector(r, first, c * kStep));
      }
    }
    CUTE_UNROLL
    for (int r = 0; r < kRounds; ++r) {
      CUTE_UNROLL
      for (int i = 0; i < kLoads * kVector<Element>; ++i) {
        sums[r] += Sum(reinterpret_cast<const Element*>(outs[r])[i]) *
                   Sum(reinterpret_cast<const Element*>(grads[r])[i]);
      }
    }
  }
  CUTE_UNROLL
  for (int r = 0; r < kRounds; ++r) {
    const Sum total = lanes_sum<kLanes>(sums[r]);
    delta = r == lane_index() % kLanes ? total : delta;
  }
  return delta;
}

// Fills in a query's QueryStats, and its term of its sink's gradient. Each lane takes the warp
// tile's query `row`, or none if that is negative, and gets its delta from find_delta(), which all
// call.
template <class FindDelta>
CUTE_DEVICE void store_stats(const WorkspaceParams& params, const QueryWarpTile& warp_tile, int row,
                             FindDelta find_delta) {
  const Problem& problem = params.problem;
  const Workspace& workspace = params.workspace;
  const int query = warp_tile.first + row;
  const int64_t index = problem.first_query_index(warp_tile.sequence, warp_tile.head) + query;
  const bool exists = row >= 0 && query < warp_tile.sequence.band.rows;
  const SplitLse lse = exists ? params.lse[index] : SplitLse{0, -kInfinity};
  auto delta = warp_tile.live_rows() > 0 ? find_delta() : 0;

  const bool sees_keys = lse.rest != -kInfinity;
  if (params.grad_lse && sees_keys) delta -= params.grad_lse[index];
  if (row >= 0) {
    workspace.stat(warp_tile.first_tile, query, 0) = lse.shift;
    workspace.stat(warp_tile.first_tile, query, 1) = sees_keys ? lse.rest * kLog2e : kInfinity;
    workspace.stat(warp_tile.first_tile, query, 2) = sees_keys ? delta : 0;
  }
  if (params.sink_terms && exists) {
    // A sink is a key whose value is 0.
    const float probability = expf(problem.sinks[warp_tile.head] - lse.shift - lse.rest);
    params.sink_terms[index] = sees_keys ? -probability * delta : 0;
  }
}

template <class Element, int kColumns>
CUTE_DEVICE void preprocess_stats(const WorkspaceParams& params, const QueryWarpTile& warp_tile) {
  constexpr int kLanes = kColumns <= 32 ? 4 : 8;  // So many lanes work on one row.
  constexpr int kRowsAtOnce = 32 / kLanes, kRounds = QueryWarpTile::kQueries / kRowsAtOnce;
  const int round = lane_index() % kLanes;  // This lane stores the results of that round.
  const int row = round < kRounds ? round * kRowsAtOnce + int(lane_index()) / kLanes : -1;
  store_stats(params, warp_tile, row,
              [&] { return delta_from_output<Element, kLanes, kColumns>(params, warp_tile); });
}

// Clears what the tiles of keys will add to.
CUTE_DEVICE void clear_accumulators(const Workspace& workspace, int64_t index) {
  auto* vectors = reinterpret_cast<float4*>(workspace.grad_q_rows(0, 0)) +
                  index * (QueryWarpTile::kQueries * workspace.dim / 4);
  CUTE_NO_UNROLL
  for (int i = lane_index(); i < QueryWarpTile::kQueries * workspace.dim / 4; i += 32)
    vectors[i] = {};
}

CUTE_DEVICE void clear_semaphores(const Workspace& workspace, int64_t index) {
  if (workspace.semaphores && lane_index() < Workspace::kSemaphoresPerTile) {
    const int warp_tiles_per_tile = workspace.tile_queries / QueryWarpTile::kQueries;
    workspace.tile_semaphores(unsigned(index) / warp_tiles_per_tile)[lane_index()] = 0;
  }
}

// A gradient, and where its columns start in a row of a workspace.
struct Rounding {
  const Operand& gradient;
  int first_column, dim;
  float scale;
};

// Sums `copies` of the accumulators, scales them, and rounds them into the gradient.
template <class Element, int kColumns, int kRun>
CUTE_DEVICE void round_accumulators(const Workspace& workspace, const QueryWarpTile& warp_tile,
                                    const Rounding& to, int copies = 1) {
  using Run = conditional_t<kRun == 4, float4, float>;
  constexpr int kAtoms = kColumns / Workspace::kAtomColumns;
  CUTE_NO_UNROLL
  for (int first = 0; first < to.dim; first += kColumns) {
    auto load = [&](int copy) {
      const float* atoms = warp_tile.grad_q(workspace) + copy * workspace.floats_of_a_copy() +
                           Workspace::atom_offset(0, to.first_column + first, 0);
      Fragment<float, 1, kAtoms> term;
      CUTE_UNROLL
      for (int i = 0; i < 4 * kAtoms; i += kRun) {
        const float* run = atoms + i / 4 * Workspace::kAtomSize +
                           Workspace::offset_in_atom(lane_index(), i % 4, kRun);
        const bool exists = first + i / 4 * Workspace::kAtomColumns < to.dim;
        reinterpret_cast<Run&>(term.data()[i]) =
            exists ? __ldcg(reinterpret_cast<const Run*>(run)) : Run{};
      }
      return term;
    };
    Tensor sum = load(0);
    CUTE_NO_UNROLL
    for (int copy = 1; copy < copies; ++copy) {
      Tensor term = load(copy);
      as_matrix<16, 16>(sum, 0, 0).add(as_matrix<16, 16>(term, 0, 0));
    }
    store_warp_tile<Element>(sum, to.scale, to.gradient, warp_tile, {first, to.dim});
  }
}

CUTE_DEVICE Rounding rounding_of_grad_q(const BackwardCall& call) {
  return {call.grad_q, 0, call.problem.dim, call.problem.scale};
}

}  // namespace cute_attn
