// Backward on wgmma, for head dims over 128, where one warpgroup cannot hold both dK and dV.
//
// The value warpgroup computes S and P, and owns dV. The key warpgroup computes dP and dS, and owns
// dK. P and dS pass through shared memory, and both warpgroups take columns of dQ. dV and dK are
// held transposed, (dim, keys), so that the keys are wgmma's N and need not be a multiple of 64:
// every further key makes dQ's additions, which bound this kernel, rarer. backward_deferred.cuh
// does without them, where it has the room.
#pragma once

#include "attention/gradient.cuh"
#include "schedule/accumulate.cuh"
#include "sm90/atoms.cuh"
#include "sm90/backward_loads.cuh"
#include "sm90/backward_wide.h"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

template <class Element, WideBackwardConfig kConfig>
struct WideBackwardShared {
  // The epilogue stores dK and dV through the buffers of K and V.
  BackwardTiles<Element, kConfig> tiles;
  SwizzledTile<Element, kConfig.keys, kConfig.queries> grad_scores;
  // The weights, which dV needs, and in a general variant the factors, which dS needs.
  SwizzledTile<Element, kConfig.keys, kConfig.queries> probabilities[kConfig.score_tiles() - 1];
  array<Atom, kConfig.dq_through_shared ? 4 * kConfig.dim / 8 : 0> store_buffer;
  BackwardRings<Element, kConfig> rings;
  Ring<1> probabilities_ring, grad_scores_ring;

  CUTE_DEVICE void init() {
    rings.init();
    probabilities_ring.init(kWarpgroupThreads, 32 * kBackwardConsumerWarps);
    grad_scores_ring.init(kWarpgroupThreads, kBackwardConsumerWarps);
  }
};

// dK or dV of a tile of keys, as blocks of (64 dims, keys).
template <int kDim, int kKeys>
struct TransposedGradient {
  static constexpr int kBlocks = kDim / kWarpgroupRows;
  Accumulator<kKeys> blocks[kBlocks];

  template <class Visit>
  CUTE_DEVICE void for_each(Visit visit) {
    CUTE_UNROLL
    for (int i = 0; i < kBlocks; ++i) visit(blocks[i], i * kWarpgroupRows);
  }

  // Adds rows^T weights, for rows (queries, dim) and weights (keys, queries).
  template <class Rows, class Weights>
  CUTE_DEVICE void add(Rows& rows, Weights& weights) {
    for_each([&](auto& block, int first) {
      start_multiply_add(block, operand(rows.transposed(), first), operand(weights.view()));
    });
    warpgroup_wait<0>();
    for_each([](auto& block, int) { pin(block); });
  }

  // Adds the gradient to rows of accumulators that are kWidth wide.
  template <int kWidth>
  CUTE_DEVICE void add_to(float scale, float* rows, unsigned warp) {
    for_each([&](auto& block, int first) {
      matrix(block, 0).scale(scale);
      accumulate<kWidth, kVectorRun>(rows + Workspace::atom_offset(0, first, 0),
                                     matrix(block, warp % 4).transposed());
    });
  }

  // Stores the gradient through a tile that the whole warpgroup may overwrite.
  template <class Tile>
  CUTE_DEVICE void send(float scale, Tile& tile, const TensorMap& map, Origin at, unsigned warp) {
    for_each([&](auto& block, int first) {
      matrix(block, 0).scale(scale);
      store_rows(rounded<typename Tile::Element>(block), tile.transposed(),
                 first + warp % 4 * kWarpRows);
    });
    publish_to_async();
    named_sync(2 + warp / 4, kWarpgroupThreads);
    if (warp % 4 == 0 && elect_one_sync()) store_async(tile, map, at);
    await_stores();
  }
};

// Computes some columns of dQ, and adds a warp's rows of them to their rows of the workspace.
template <Range kColumns, class Element, WideBackwardConfig kConfig>
CUTE_DEVICE void add_grad_q(WideBackwardShared<Element, kConfig>& shared, int first_row,
                            float* rows) {
  constexpr int kWidth = 64;
  if constexpr (kConfig.dq_through_shared) await_stores();
  CUTE_NO_UNROLL
  for (int first = kColumns.begin; first < kColumns.end; first += kWidth) {
    Accumulator<kWidth> tQrdQ;
    start_multiply(tQrdQ, operand(shared.grad_scores.transposed()),
                   operand(shared.tiles.k[0].transposed(), first));
    finish<0>(tQrdQ);
    float* target = rows + Workspace::atom_offset(0, first, kConfig.dim);
    if constexpr (kConfig.dq_through_shared) {
      const int atom = Workspace::atom_offset(first_row, first, kConfig.dim) / Workspace::kAtomSize;
      reduce_add_async(tQrdQ, &shared.store_buffer[atom], target);
    } else {
      add_directly(tQrdQ, target);
    }
  }
}

template <bool kOwnsValues, bool kGeneral, class Element, WideBackwardConfig kConfig>
CUTE_DEVICE void consume(const WideBackwardParams& params,
                         WideBackwardShared<Element, kConfig>& shared, unsigned warp) {
  constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  static_assert(kGeneral == kConfig.passes_weights, "general variants need the third tile");
  const Problem& problem = params.problem;
  const int first_row = warp % 4 * kWarpRows;
  auto& [tiles, sdS, probabilities, store_buffer, rings, p_ring, ds_ring] = shared;
  auto &sP = probabilities[0], &sFactors = probabilities[kGeneral];
  auto put = [&](const auto& values, auto& tile) {
    store_rows(rounded<Element>(values), tile.transposed(), first_row);
  };
  auto hand_over = [&](Ring<1>& ring, unsigned count, auto write) {
    Barrier& full = ring.acquire(count);
    write();
    publish_to_async();
    full.arrive();
    ring.wait(count);
  };

  unsigned count = 0;  // It counts steps, over all work tiles.
  for (unsigned item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) break;
    const KeyTile<kConfig, kGeneral> tile(params, work);
    TransposedGradient<kOwnsValues ? kConfig.dim_v : kConfig.dim, kKeys> gradient;
    gradient.for_each([](auto& block, int) { set_zero(block); });
    rings.v.wait(item);
    rings.k.wait(item);

    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step);
         step = tile.walk.after(step), ++count) {
      auto& sQ = tiles.q[rings.q.stage(count)];
      auto& sdO = tiles.grad_out[rings.grad_out.stage(count)];
      const auto& stats = rings.stats[rings.q.stage(count)];
      Accumulator<kKeys> tSrS;  // ((2, 2), 1, keys): S and then P, or dP and then dS.
      const Matrix scores = matrix(tSrS, warp % 4);
      const TileCoord coord = tile.coord(step);
      rings.q.wait(count);

      if constexpr (kOwnsValues) {
        start_multiply(tSrS, operand(sQ.view()), operand(tiles.k[0].view()));
        const ScoreRule<Element, kGeneral, false> rule(
            problem, tile.sequence.band, tile_range(step.visit.tile, kQueries), kKeys);
        finish<0>(tSrS);
        Accumulator<kKeys> tSrFactors;
        weights_and_factors(problem, rule, coord, stats, scores, matrix(tSrFactors, warp % 4));
        hand_over(p_ring, count, [&] {
          put(tSrS, sP);
          if constexpr (kGeneral) put(tSrFactors, sFactors);
        });
        rings.q.release_as_lanes(count);  // The hand-over has fenced the loads of the statistics.
        rings.grad_out.wait(count);
        gradient.add(sdO, sP);
        rings.grad_out.release(count);
        p_ring.release_as_lanes(count);
        ds_ring.wait(count);
      } else {
        rings.grad_out.wait(count);
        start_multiply(tSrS, operand(sdO.view()), operand(tiles.v[0].view()));
        finish<0>(tSrS);
        rings.grad_out.release(count);
        p_ring.wait(count);
        if (kGeneral && problem.dropout.seed) {
          Tensor tSrP = load_rows(sP.transposed(), first_row);
          drop_gradients(problem.dropout, matrix(tSrP, warp % 4), scores);
        }
        Tensor tSrFactors = load_rows(sFactors.transposed(), first_row);
        apply_factors(stats, matrix(tSrFactors, warp % 4), scores);
        p_ring.release_as_lanes(count);
        hand_over(ds_ring, count, [&] { put(tSrS, sdS); });
        gradient.add(sQ, sdS);
        rings.q.release_as_lanes(count);
      }

      float* rows = tile.grad_q_rows(params.workspace, coord, first_row);
      constexpr Range kOwnColumns =
          kOwnsValues ? Range{0, kConfig.dq_split} : Range{kConfig.dq_split, kConfig.dim};
      DqSemaphore<kGeneral> semaphore(params, tile, coord, warp);
      semaphore.acquire();
      add_grad_q<kOwnColumns>(shared, first_row, rows);
      if (semaphore.is_active()) await_landing(), semaphore.release();
      ds_ring.release(count);
    }

    named_sync(1, 2 * kWarpgroupThreads);  // Nobody reads K or V any more.
    const float scale = !kOwnsValues ? problem.scale : kGeneral ? problem.dropout.gain : 1;
    if (tile.is_split(params)) {
      gradient.template add_to<kConfig.dim + kConfig.dim_v>(
          scale, tile.grad_k_rows(params) + (kOwnsValues ? tile.kGradVOffset : 0), warp);
    } else if constexpr (kOwnsValues) {
      gradient.send(scale, tiles.v[0], params.grad_v_map, key_origin(tile), warp);
    } else {
      gradient.send(scale, tiles.k[0], params.grad_k_map, key_origin(tile), warp);
    }
    rings.v.release(item);
    rings.k.release(item);
    end_tile<0>(params, rings, work, item, warp);
  }
}

template <class Types, WideBackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward_wide(const WideBackwardParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  using Shared = WideBackwardShared<Element, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  specialize<2>(
      [&] { shared.init(); },
      [&](unsigned warp) { produce_backward<kGeneral>(params, shared.tiles, shared.rings, warp); },
      [&](unsigned warp) {
        if (warp < 4) {
          consume<true, kGeneral>(params, shared, warp);
        } else {
          consume<false, kGeneral>(params, shared, warp);
        }
      });
}

}  // namespace cute_attn::sm90
