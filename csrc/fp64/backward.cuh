// The backward that goes with forward.cuh.
//
// A block is one warp, and owns 16 rows of one of the three gradients. Each computes for itself the
// scores that it needs: eight products in place of five, but no scratch and no atomics.
#pragma once

#include "fp64/backward.h"
#include "fp64/gradient.cuh"
#include "schedule/walk.h"

namespace cute_attn::fp64 {

// Calls sum(gradient) for each slice of these rows, and stores the slice.
template <int kSlice, class Sum>
CUTE_DEVICE void write_gradient(RowsByLane rows, float scale, Sum sum) {
  CUTE_NO_UNROLL
  for (int first = 0; first < rows.columns; first += kSlice) {
    OutputTile<kSlice> gradient{first};
    sum(gradient);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      gradient.scale_row(r, scale);
      float* row = const_cast<float*>(rows.of_lane(gradient.row(r)).own);
      CUTE_UNROLL
      for (int c = 0; c < gradient.kColumns; c += 4) {
        if (!row || gradient.column(c) >= rows.columns) continue;
        *reinterpret_cast<float4*>(row + gradient.column(c)) =
            make_float4(gradient(r, c), gradient(r, c + 1), gradient(r, c + 2), gradient(r, c + 3));
      }
    }
  }
}

template <BackwardConfig kConfig>
CUTE_DEVICE void differentiate_queries(const KeyTileParams& params, Work work) {
  const Problem& problem = params.problem;
  const Range queries = tile_range(work.tile, kTileRows);
  const TileWalk walk = TileWalk::along<true>(
      problem.longest_band().tiles_seen_by(queries, kTileColumns), problem.mask,
      params.key_skip_list, work.batch, work.head, tile_of(queries.begin, kTileColumns));
  GradientStep<false> step{params, {work.batch, work.head, queries.begin}};
  const RowsByLane rows = step.queries(params.grad_q, problem.dim);
  write_gradient<kConfig.slice>(rows, problem.scale, [&](auto& gradient) {
    for (Visit visit = walk.first(); walk.has(visit); visit = walk.before(visit.tile)) {
      step.coord.first_key = visit.tile * kTileColumns, step.coord.kind = visit.kind;
      ScoreTile tSrP, tSrdS;
      step.differentiate(tSrP, tSrdS, /*with_grads=*/true);
      add_rows(gradient, as_matrix<16, 16>(tSrdS, 0, 0), rows.rows,
               step.keys(params.k, problem.dim));
    }
  });
}

// Computes dK if `of_k`, and otherwise dV.
template <BackwardConfig kConfig>
CUTE_DEVICE void differentiate_keys(const KeyTileParams& params, Work work, bool of_k) {
  const Problem& problem = params.problem;
  const Range keys = tile_range(work.tile, kTileRows);
  const QueryWalk<true, QueryOrder::heads_inside> walk(
      problem.mask, params.query_skip_list,
      {work.batch, work.head, tile_of(keys.begin, kTileColumns)}, problem.group,
      problem.longest_band().transposed().tiles_seen_by(keys, kTileColumns));
  GradientStep<true> step{params, {work.batch, work.head * problem.group, 0, keys.begin}};
  const int dim = of_k ? problem.dim : problem.dim_v;
  const RowsByLane rows = step.keys(of_k ? params.grad_k : params.grad_v, dim);
  const float scale = of_k ? problem.scale : problem.dropout.gain;
  write_gradient<kConfig.slice>(rows, scale, [&](auto& gradient) {
    for (auto at = walk.first(); walk.has(at); at = walk.after(at)) {
      step.coord = {work.batch, at.head, at.visit.tile * kTileColumns, keys.begin, at.visit.kind};
      ScoreTile tSrP, tSrdS;
      step.differentiate(tSrP, tSrdS, /*with_grads=*/of_k);
      if (of_k) tSrP = tSrdS;
      add_rows(gradient, as_matrix<16, 16>(tSrP, 0, 0), rows.rows,
               step.queries(of_k ? params.q : params.grad_out, dim));
    }
  });
}

// A K/V head's blocks are neighbours, so that they find its operands in L2. Blocks of dK and dV
// alternate first, and those of dQ follow for each head of the GQA group.
template <class, BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward(const KeyTileParams& params, char*) {
  const Problem& problem = params.problem;
  Work work = params.schedule.at(blockIdx.x);
  const int key_blocks = 2 * ceil_div(problem.keys, kTileRows);
  if (work.tile < key_blocks) {
    differentiate_keys<kConfig>(params, {work.batch, work.head, work.tile / 2}, work.tile % 2 == 0);
  } else {
    work.tile -= key_blocks;
    work.head = work.head * problem.group + problem.group.divmod(work.tile);
    differentiate_queries<kConfig>(params, work);
  }
}

}  // namespace cute_attn::fp64
