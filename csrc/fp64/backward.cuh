// The backward that goes with forward.cuh.
//
// A warp owns 16 rows of a slice of one of the three gradients. Each computes the scores that it
// needs: eight products in place of five, but no scratch and no atomics. Where a few walks are far
// longer than the others, all warps of a block divide each of those. Only where that still leaves
// the card idle do several blocks add to dK and dV.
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

// Calls sum(gradient) for the slice of these rows that starts at column `first`, and
// write(gradient) in the warp that then has the result.
template <int kSlice, int kWarps, class Sum, class Write>
CUTE_DEVICE void compute_slice(RowsByLane rows, int first, float scale, Walker<kWarps> walker,
                               char* shared_memory, Sum sum, Write write) {
  if (first >= rows.columns) return;
  OutputTile<kSlice> gradient{first};
  sum(gradient);
  if (!walker.is_alone()) {
    walker.gather(gradient, shared_memory);
    if (walker.rank > 0) return;
  }
  gradient.scale_row(0, scale), gradient.scale_row(1, scale);
  write(gradient);
}

template <class Gradient>
CUTE_DEVICE void store_slice(const Gradient& gradient, RowsByLane rows) {
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    float* row = const_cast<float*>(rows.of_lane(gradient.row(r)).own);
    CUTE_UNROLL
    for (int c = 0; c < gradient.kColumns; c += 4) {
      if (!row || gradient.column(c) >= rows.columns) continue;
      *reinterpret_cast<float4*>(row + gradient.column(c)) =
          make_float4(gradient(r, c), gradient(r, c + 1), gradient(r, c + 2), gradient(r, c + 3));
    }
  }
}

// Adds a slice to a row of atoms of a Workspace.
template <class Gradient>
CUTE_DEVICE void add_slice(const Gradient& gradient, float* atoms) {
  CUTE_UNROLL
  for (int i = 0; i < 2 * Gradient::kColumns; ++i) {
    const int r = i % 2, c = i / 2;
    atomicAdd(atoms + Workspace::offset_of(gradient.row(r), gradient.column(c), 0, 1),
              float(gradient(r, c)));
  }
}

template <BackwardConfig kConfig>
CUTE_DEVICE void differentiate_queries(const KeyTileParams& params, Work work, int first,
                                       Walker<kConfig.warps> walker, char* shared_memory) {
  const Problem& problem = params.problem;
  const Range queries = tile_range(work.tile, kTileRows);
  const TileWalk walk = TileWalk::along<true>(
      problem.longest_band().tiles_seen_by(queries, kTileColumns), problem.mask,
      params.key_skip_list, work.batch, work.head, tile_of(queries.begin, kTileColumns));
  GradientStep<false> step{params, {work.batch, work.head, queries.begin}};
  const RowsByLane rows = step.queries(params.grad_q, problem.dim);
  auto sum = [&](auto& gradient) {
    for (Visit visit = walk.first(); walk.has(visit); visit = walk.before(visit.tile)) {
      if (!walker.takes(visit.tile)) continue;
      step.coord.first_key = visit.tile * kTileColumns, step.coord.kind = visit.kind;
      ScoreTile tSrP, tSrdS;
      step.differentiate(tSrP, tSrdS, /*with_grads=*/true);
      add_rows(gradient, as_matrix<16, 16>(tSrdS, 0, 0), rows.rows,
               step.keys(params.k, problem.dim));
    }
  };
  compute_slice<kConfig.slice>(rows, first, problem.scale, walker, shared_memory, sum,
                               [&](const auto& gradient) { store_slice(gradient, rows); });
}

// Computes dK if `of_k`, and otherwise dV.
template <BackwardConfig kConfig>
CUTE_DEVICE void differentiate_keys(const KeyTileParams& params, Work work, int split, int first,
                                    bool of_k, Walker<kConfig.warps> walker, char* shared_memory) {
  const Problem& problem = params.problem;
  const Range keys = tile_range(work.tile, kTileRows);
  const QueryWalk<true, QueryOrder::heads_inside> walk(
      problem.mask, params.query_skip_list,
      {work.batch, work.head, tile_of(keys.begin, kTileColumns)}, problem.group,
      params.splits.of(problem.longest_band().transposed().tiles_seen_by(keys, kTileColumns),
                       split));
  GradientStep<true> step{params, {work.batch, work.head * problem.group, 0, keys.begin}};
  const int dim = of_k ? problem.dim : problem.dim_v;
  const RowsByLane rows = step.keys(of_k ? params.grad_k : params.grad_v, dim);
  const float scale = of_k ? problem.scale : problem.dropout.gain;
  auto sum = [&](auto& gradient) {
    for (auto at = walk.first(); walk.has(at); at = walk.after(at)) {
      if (!walker.takes(at.visit.tile * problem.group + at.head)) continue;
      step.coord = {work.batch, at.head, at.visit.tile * kTileColumns, keys.begin, at.visit.kind};
      ScoreTile tSrP, tSrdS;
      step.differentiate(tSrP, tSrdS, /*with_grads=*/of_k);
      if (of_k) tSrP = tSrdS;
      add_rows(gradient, as_matrix<16, 16>(tSrP, 0, 0), rows.rows,
               step.queries(of_k ? params.q : params.grad_out, dim));
    }
  };
  auto write = [&](const auto& gradient) {
    const Workspace& sums = params.key_workspace;
    if (kConfig.warps == 1 || !sums.grad_q) return store_slice(gradient, rows);
    const int64_t first_tile =
        sums.first_tile(problem.sequence<false>(work.batch).transposed(), work.head);
    add_slice(gradient, sums.grad_q_rows(first_tile + sums.copy_offset(split), keys.begin) +
                            Workspace::atom_offset(0, of_k ? 0 : kConfig.dim, 0));
  };
  compute_slice<kConfig.slice>(rows, first, scale, walker, shared_memory, sum, write);
}

// A K/V head's blocks are neighbours, so that they find its operands in L2. Tiles of dK and dV
// alternate first, and those of dQ follow for each head of the GQA group.
template <class, BackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward(const KeyTileParams& params, char* shared_memory) {
  constexpr int kWarps = kConfig.warps;
  const Problem& problem = params.problem;
  Work work = params.schedule.at(blockIdx.x);
  const unsigned slices = kConfig.slices(problem);
  const int first = work.tile % slices * kConfig.slice;
  work.tile /= slices;
  const int key_blocks = Walks::by_keys(problem, kWarps).blocks(kWarps) * params.splits.count();
  const bool of_keys = work.tile < key_blocks;
  const Walks walks =
      of_keys ? Walks::by_keys(problem, kWarps) : Walks::by_queries(problem, kWarps);
  const int warp = kWarps == 1 ? 0 : uniform(warp_index());
  const Walker<kWarps> walker{walks.walkers > 1 ? warp : -1};
  if (!of_keys) work.tile -= key_blocks;
  const int split = of_keys ? params.splits.of_queries.divmod(work.tile) : 0;
  if (walker.is_alone()) work.tile = work.tile * kWarps + warp;
  if (kWarps > 1 && work.tile >= walks.tiles) return;
  if (of_keys) {
    differentiate_keys<kConfig>(params, {work.batch, work.head, work.tile / 2}, split, first,
                                work.tile % 2 == 0, walker, shared_memory);
  } else {
    work.head = work.head * problem.group + problem.group.divmod(work.tile);
    differentiate_queries<kConfig>(params, work, first, walker, shared_memory);
  }
}

}  // namespace cute_attn::fp64
