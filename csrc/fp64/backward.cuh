// The backward that goes with forward.cuh.
//
// A warp owns 16 rows of one of the three gradients. Each computes for itself the scores that it
// needs: eight products in place of five, but no scratch and no atomics. Where a few walks are far
// longer than the others, all warps of a block divide each of those.
#pragma once

#include "fp64/backward.h"
#include "fp64/gradient.cuh"
#include "schedule/walk.h"

namespace cute_attn::fp64 {

// A warp that takes a whole walk, or every kWarps-th step of it.
template <int kWarps>
struct Walker {
  int rank;  // It is negative if the warp walks alone.

  CUTE_DEVICE bool is_alone() const { return kWarps == 1 || rank < 0; }
  CUTE_DEVICE bool takes(unsigned step) const { return is_alone() || step % kWarps == rank; }

  // Adds the walkers' sums to the first one's, in order.
  template <class Gradient>
  CUTE_DEVICE void gather(Gradient& gradient, char* shared_memory) const {
    auto& passed = *reinterpret_cast<double (*)[2][Gradient::kColumns][32]>(shared_memory);
    CUTE_NO_UNROLL
    for (int sender = kWarps - 1; sender >= 0; --sender) {
      __syncthreads();
      if (rank != sender) continue;
      CUTE_UNROLL
      for (int i = 0; i < 2 * Gradient::kColumns; ++i) {
        double &own = gradient.sums[i % 2][i / 2], &sum = passed[i % 2][i / 2][lane_index()];
        sum = own += sender + 1 < kWarps ? sum : 0;
      }
    }
  }
};

// Calls sum(gradient) for each slice of these rows, and stores the slice.
template <int kSlice, int kWarps, class Sum>
CUTE_DEVICE void write_gradient(RowsByLane rows, float scale, Walker<kWarps> walker,
                                char* shared_memory, Sum sum) {
  CUTE_NO_UNROLL
  for (int first = 0; first < rows.columns; first += kSlice) {
    OutputTile<kSlice> gradient{first};
    sum(gradient);
    if (!walker.is_alone()) {
      walker.gather(gradient, shared_memory);
      if (walker.rank > 0) continue;
    }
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
CUTE_DEVICE void differentiate_queries(const KeyTileParams& params, Work work,
                                       Walker<kConfig.warps> walker, char* shared_memory) {
  const Problem& problem = params.problem;
  const Range queries = tile_range(work.tile, kTileRows);
  const TileWalk walk = TileWalk::along<true>(
      problem.longest_band().tiles_seen_by(queries, kTileColumns), problem.mask,
      params.key_skip_list, work.batch, work.head, tile_of(queries.begin, kTileColumns));
  GradientStep<false> step{params, {work.batch, work.head, queries.begin}};
  const RowsByLane rows = step.queries(params.grad_q, problem.dim);
  write_gradient<kConfig.slice>(rows, problem.scale, walker, shared_memory, [&](auto& gradient) {
    for (Visit visit = walk.first(); walk.has(visit); visit = walk.before(visit.tile)) {
      if (!walker.takes(visit.tile)) continue;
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
CUTE_DEVICE void differentiate_keys(const KeyTileParams& params, Work work, bool of_k,
                                    Walker<kConfig.warps> walker, char* shared_memory) {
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
  write_gradient<kConfig.slice>(rows, scale, walker, shared_memory, [&](auto& gradient) {
    for (auto at = walk.first(); walk.has(at); at = walk.after(at)) {
      if (!walker.takes(at.visit.tile * problem.group + at.head)) continue;
      step.coord = {work.batch, at.head, at.visit.tile * kTileColumns, keys.begin, at.visit.kind};
      ScoreTile tSrP, tSrdS;
      step.differentiate(tSrP, tSrdS, /*with_grads=*/of_k);
      if (of_k) tSrP = tSrdS;
      add_rows(gradient, as_matrix<16, 16>(tSrP, 0, 0), rows.rows,
               step.queries(of_k ? params.q : params.grad_out, dim));
    }
  });
}

// A K/V head's blocks are neighbours, so that they find its operands in L2. Tiles of dK and dV
// alternate first, and those of dQ follow for each head of the GQA group.
template <class, BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward(const KeyTileParams& params, char* shared_memory) {
  constexpr int kWarps = kConfig.warps;
  const Problem& problem = params.problem;
  Work work = params.schedule.at(blockIdx.x);
  const int key_blocks = Walks::by_keys(problem, kWarps).blocks(kWarps);
  const bool of_keys = work.tile < key_blocks;
  const Walks walks =
      of_keys ? Walks::by_keys(problem, kWarps) : Walks::by_queries(problem, kWarps);
  const int warp = kWarps == 1 ? 0 : uniform(warp_index());
  const Walker<kWarps> walker{walks.walkers > 1 ? warp : -1};
  if (!of_keys) work.tile -= key_blocks;
  if (walker.is_alone()) work.tile = work.tile * kWarps + warp;
  if (kWarps > 1 && work.tile >= walks.tiles) return;
  if (of_keys) {
    differentiate_keys<kConfig>(params, {work.batch, work.head, work.tile / 2}, work.tile % 2 == 0,
                                walker, shared_memory);
  } else {
    work.head = work.head * problem.group + problem.group.divmod(work.tile);
    differentiate_queries<kConfig>(params, work, walker, shared_memory);
  }
}

}  // namespace cute_attn::fp64
