// Backward on wgmma, for wide heads or few keys, that leaves dQ to a second launch. A block takes
// tiles of 64 keys from the schedule and walks the queries that see them.
//
// The two consumer warpgroups mirror each other, and each works on its scores during the other's
// product. Scores are transposed, so they feed the second product from registers:
//
//   value warpgroup   S = K Q^T     P, which it passes on      dV += P dO
//   key warpgroup     dP = V dO^T   dS, which it also stores   dK += dS Q
#pragma once

#include "attention/gradient.cuh"
#include "sm90/atoms.cuh"
#include "sm90/backward_loads.cuh"
#include "sm90/deferred_grad_q.cuh"

namespace cute_attn::sm90 {

template <class Element, DeferredBackwardConfig kConfig>
struct DeferredBackwardShared {
  using Scores = Fragment<Element, 1, kConfig.queries / 8>;
  static constexpr int kVectors = sizeof(Scores) / sizeof(uint4);

  BackwardTiles<Element, kConfig> tiles;
  // dS waits here until TMA has read it.
  SwizzledTile<Element, kWarpRows, kConfig.queries> grad_scores[4];
  // P keeps its register layout, and has the scores' derivative in it.
  uint4 probabilities[2][kVectors][kWarpgroupThreads];
  BackwardRings<Element, kConfig> rings;
  Ring<2> probabilities_ring;

  CUTE_DEVICE void init() {
    rings.init();
    probabilities_ring.init(kWarpgroupThreads, kWarpgroupThreads);
  }

  CUTE_DEVICE void pass_on(const Scores& values, unsigned count) {
    Barrier& full = probabilities_ring.acquire(count);
    CUTE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      own(count, i) = reinterpret_cast<const uint4*>(values.data())[i];
    }
    full.arrive();
  }

  CUTE_DEVICE Scores take_over(unsigned count) {
    Scores values;
    probabilities_ring.wait(count);
    CUTE_UNROLL
    for (int i = 0; i < kVectors; ++i) reinterpret_cast<uint4*>(values.data())[i] = own(count, i);
    probabilities_ring.release_as_lanes(count);
    return values;
  }

  CUTE_DEVICE void send(const Scores& values, unsigned warp, Element* global) {
    await_stores();
    store_rows(values, grad_scores[warp].view(), 0);
    publish_to_async();
    if (elect_one_sync()) store_async(&grad_scores[warp], global, sizeof(grad_scores[warp]));
  }

 private:
  CUTE_DEVICE uint4& own(unsigned count, int vector) {
    return probabilities[probabilities_ring.stage(count)][vector][threadIdx.x % kWarpgroupThreads];
  }
};

template <bool kOwnsValues, class Element, DeferredBackwardConfig kConfig>
CUTE_DEVICE void consume(const DeferredBackwardParams& params,
                         DeferredBackwardShared<Element, kConfig>& shared, unsigned warp) {
  const Problem& problem = params.problem;
  const int first_row = warp * kWarpRows;
  auto& tiles = shared.tiles;
  auto& rings = shared.rings;

  unsigned count = 0;  // It counts steps, over all work tiles.
  for (unsigned item = 0;; ++item) {
    const Work work = rings.queue.pop(item);
    if (WorkQueue::is_end(work)) break;
    const KeyTile<kConfig, false> tile(params, work);
    const ScoreRule<Element, false, true, PlainMask::none, kConfig.transform> rule(
        problem, tile.sequence.band, tile.keys, kConfig.queries);
    Accumulator<kOwnsValues ? kConfig.dim_v : kConfig.dim> gradient;
    set_zero(gradient);

    auto release_keys = [&] { rings.v.release(item), rings.k.release(item); };
    rings.v.wait(item), rings.k.wait(item);
    const auto k = left_operand<(kConfig.kv_in_registers && kOwnsValues)>(tiles.k[0], warp);
    const auto v = left_operand<(kConfig.kv_in_registers && !kOwnsValues)>(tiles.v[0], warp);
    // An arrival can overtake ldmatrix, and TMA would then overwrite what is still being read.
    if (kConfig.kv_in_registers) publish_to_async(), release_keys();

    CUTE_NO_UNROLL
    for (auto step = tile.walk.first(); tile.walk.has(step);
         step = tile.walk.after(step), ++count) {
      const unsigned stage = rings.q.stage(count);
      auto& sQ = tiles.q[stage];
      auto& sdO = tiles.grad_out[stage];
      Accumulator<kConfig.queries> tSrS;  // ((2, 2), 1, queries): S and then P, or dP and then dS.
      const Matrix scores = matrix(tSrS, warp);

      if constexpr (kOwnsValues) {
        rings.q.wait(count);
        start_multiply(tSrS, k, operand(sQ.view()));
        finish<0>(tSrS);
        Accumulator<kConfig.queries> factors;
        weights_and_factors(problem, rule, tile.coord(step), rings.stats[stage], scores,
                            matrix(factors, warp));
        const Tensor p = rounded<Element>(tSrS);
        shared.pass_on(rule.kChains ? rounded<Element>(factors) : p, count);
        rings.q.release_as_lanes(count);

        rings.grad_out.wait(count);
        start_multiply_add(gradient, p, operand(sdO.transposed()));
        finish<0>(gradient);
        rings.grad_out.release(count);
      } else {
        rings.grad_out.wait(count);
        start_multiply(tSrS, v, operand(sdO.view()));
        rings.q.wait(count);
        finish<0>(tSrS);
        rings.grad_out.release(count);
        Tensor p = shared.take_over(count);
        apply_factors(rings.stats[stage], matrix(p, warp).transposed(), scores.transposed());
        const Tensor ds = rounded<Element>(tSrS);

        start_multiply_add(gradient, ds, operand(sQ.transposed()));
        Element* target = deferred_tile<Element, kConfig>(params, tile.coord(step));
        shared.send(ds, warp, target + first_row * kConfig.queries);
        finish<0>(gradient);
        rings.q.release_as_lanes(count);
      }
    }
    if (!kConfig.kv_in_registers) release_keys();

    const WarpTile own{tile.sequence.keys, tile.kv_head, tile.keys.begin + first_row};
    if (tile.is_split(params)) {
      if constexpr (!kOwnsValues) matrix(gradient, warp).scale(problem.scale);
      add_directly(gradient,
                   tile.grad_k_rows(params, first_row) + (kOwnsValues ? tile.kGradVOffset : 0));
    } else if constexpr (kOwnsValues) {
      store_warp_tile<Element>(gradient, 1, params.grad_v, own, {0, problem.dim_v});
    } else {
      store_warp_tile<Element>(gradient, problem.scale, params.grad_k, own, {0, problem.dim});
    }
    __syncwarp();
  }
  await_stores();
}

template <class Types, DeferredBackwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void backward_deferred(const DeferredBackwardParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  using Shared = DeferredBackwardShared<Element, kConfig>;
  static_assert(!kGeneral, "the second launch knows no mask");
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  if (params.deferred.is_complete) return deferred_grad_q<Element, kConfig>(params, shared_memory);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  specialize<2>(
      [&] { shared.init(); },
      [&](unsigned warp) { produce_backward<false>(params, shared.tiles, shared.rings, warp); },
      [&](unsigned warp) {
        if (warp < 4) {
          consume<true>(params, shared, warp);
        } else {
          consume<false>(params, shared, warp - 4);
        }
      });
}

}  // namespace cute_attn::sm90
