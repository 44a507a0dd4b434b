// What one warp does for a strip of queries before the backward's products, and after them. It has
// the loads of kColumns columns in flight at a time.
#pragma once

#include "schedule/params.h"
#include "schedule/warp_tile.cuh"

namespace cute_attn {

// dO . O of row `r * kRowsAtOnce + lane / kLanes`, in each of its lanes' `sums[r]`.
template <class Element, int kLanes, int kColumns, class Sum, int kRounds>
CUTE_DEVICE void sum_deltas(const BackwardParams& params, const QueryStrip& strip,
                            Sum (&sums)[kRounds]) {
  constexpr int kRowsAtOnce = 32 / kLanes, kStep = kLanes * kVector<Element>;
  constexpr int kLoads = tiles_in(kColumns, kStep);
  using Rows = StripRows<Element, kRounds, kRowsAtOnce>;
  const Rows out(params.out, strip, lane_index() / kLanes);
  const Rows grad_out(params.grad_out, strip, lane_index() / kLanes);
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
  for (int r = 0; r < kRounds; ++r) sums[r] = lanes_sum<kLanes>(sums[r]);
}

// Fills in the QueryStats, and the terms of the sinks' gradients.
template <class Element, int kColumns>
CUTE_DEVICE void prepare_stats(const BackwardParams& params, const QueryStrip& strip) {
  constexpr int kLanes = kColumns <= 32 ? 4 : 8;  // That share a row.
  constexpr int kRowsAtOnce = 32 / kLanes, kRounds = QueryStrip::kQueries / kRowsAtOnce;
  const Problem& problem = params.problem;
  const Workspace& workspace = params.workspace;
  const int round = lane_index() % kLanes;  // Whose results this lane stores.
  const int query = strip.first + round * kRowsAtOnce + lane_index() / kLanes;
  const int64_t index = problem.first_query_index(strip.sequence, strip.head) + query;
  const bool exists = round < kRounds && query < strip.sequence.band.rows;
  const SplitLse lse = exists ? params.lse[index] : SplitLse{0, -kInfinity};

  // The gradient of the scores is a difference with delta, which fp32 inputs want to the last bit.
  Wider<Element> sums[kRounds] = {}, delta = 0;
  if (strip.live_rows() > 0) sum_deltas<Element, kLanes, kColumns>(params, strip, sums);
  CUTE_UNROLL
  for (int r = 0; r < kRounds; ++r) delta = r == round ? sums[r] : delta;

  const bool sees_keys = lse.rest != -kInfinity;
  if (params.grad_lse && sees_keys) delta -= params.grad_lse[index];
  if (round < kRounds) {
    workspace.stat(strip.first_tile, query, 0) = lse.shift;
    workspace.stat(strip.first_tile, query, 1) = sees_keys ? lse.rest * kLog2e : kInfinity;
    workspace.stat(strip.first_tile, query, 2) = sees_keys ? delta : 0;
  }
  if (params.sink_terms && exists) {
    // A sink is a key whose value is 0.
    const float probability = expf(problem.sinks[strip.head] - lse.shift - lse.rest);
    params.sink_terms[index] = sees_keys ? -probability * delta : 0;
  }
}

// Clears what the tiles of keys will add to.
CUTE_DEVICE void clear_grad_q(const Workspace& workspace, int index) {
  auto* vectors = reinterpret_cast<float4*>(workspace.grad_q_strip(0, 0)) +
                  int64_t{index} * (QueryStrip::kQueries * workspace.dim / 4);
  CUTE_NO_UNROLL
  for (int i = lane_index(); i < QueryStrip::kQueries * workspace.dim / 4; i += 32) vectors[i] = {};
  if (workspace.tokens && lane_index() < Workspace::kTokensPerTile) {
    const int strips_per_tile = workspace.tile_queries / QueryStrip::kQueries;
    workspace.tile_tokens(index / strips_per_tile)[lane_index()] = 0;
  }
}

// Scales dQ's accumulators, and rounds them into the gradient.
template <class Element, int kColumns, int kRun>
CUTE_DEVICE void finalize_grad_q(const BackwardParams& params, const QueryStrip& strip) {
  using Run = conditional_t<kRun == 4, float4, float>;
  constexpr int kAtoms = kColumns / Workspace::kAtomColumns;
  CUTE_NO_UNROLL
  for (int first = 0; first < params.problem.dim; first += kColumns) {
    const float* atoms = strip.grad_q(params.workspace) + Workspace::atom_offset(0, first, 0);
    Fragment<float, 1, kAtoms> sum;
    CUTE_UNROLL
    for (int i = 0; i < 4 * kAtoms; i += kRun) {
      const float* run = atoms + i / 4 * Workspace::kAtomSize +
                         Workspace::offset_in_atom(lane_index(), i % 4, kRun);
      const bool exists = first + i / 4 * Workspace::kAtomColumns < params.problem.dim;
      reinterpret_cast<Run&>(sum.data()[i]) =
          exists ? __ldcg(reinterpret_cast<const Run*>(run)) : Run{};
    }
    store_strip<Element>(sum, params.problem.scale, params.grad_q, strip,
                         {first, params.problem.dim});
  }
}

}  // namespace cute_attn
