// Forward over DecodeWork for multi-head latent attention (MLA), where V is K's first columns.
//
// A tile of keys is read once, and serves as both. The output is too wide for one warpgroup, so two
// take half of its columns each. The leader also computes the scores, and hands the weights over.
// The low and the high columns of a tile have a ring each, so that each is refilled as soon as its
// own P V is over: shared memory has room for two stages only.
#pragma once

#include "attention/dropout.cuh"
#include "sm90/decode_epilogue.cuh"
#include "sm90/decode_loads.cuh"
#include "sm90/gemm.cuh"
#include "sm90/latent_decode.h"

namespace cute_attn::sm90 {

template <class Types, LatentDecodeConfig kConfig>
struct LatentShared {
  template <int kRows>
  using Low = SwizzledTile<Uniform<Types>, kRows, kConfig.half>;
  template <int kRows>
  using High = SwizzledTile<Uniform<Types>, kRows, kConfig.dim - kConfig.half>;

  Low<kConfig.queries> q_low;
  High<kConfig.queries> q_high;
  Low<kConfig.keys> low[kConfig.stages];
  High<kConfig.keys> high[kConfig.stages];

  // Each of the leader's threads hands these to the same thread of the follower.
  uint4 weights[kConfig.keys / 16][kWarpgroupThreads];
  alignas(16) OnlineSoftmax<2, true> softmaxes[kWarpgroupThreads];
  float2 factors[kWarpgroupThreads / kQuad];

  DecodeLoads loads;
  Ring<kConfig.stages> low_ring, high_ring;
  Ring<1> hand_over;

  CUTE_DEVICE void init() {
    low_ring.init(kLoadingThreads, 4 * kDecodeConsumers);
    high_ring.init(kLoadingThreads, 4);
    hand_over.init(kWarpgroupThreads, kWarpgroupThreads);
    loads.init();
  }
};

template <class Types, LatentDecodeConfig kConfig, bool kGeneral, bool kLeads>
class LatentConsumer {
  using Element = Uniform<Types>;
  using Shared = LatentShared<Types, kConfig>;
  using Tile = DecodeTile<kConfig, kGeneral>;
  using Rule = DecodeRule<Element, kConfig, kGeneral>;
  static constexpr int kThreads = kDecodeConsumers * kWarpgroupThreads;
  using Softmax = DecodeSoftmax<kConfig, kGeneral, kThreads>;
  using Running = typename Softmax::Running;
  using Weights = Fragment<Element, 1, kConfig.keys / 8>;
  static constexpr int kFirstColumn = kLeads ? kConfig.half : 0;
  static constexpr int kScoresStarted = 1;  // This is a named barrier.

 public:
  // `warp` counts within the warpgroup.
  CUTE_DEVICE LatentConsumer(const DecodeParams& params, Shared& shared, unsigned warp)
      : params_(params), shared_(shared), warp_(warp) {}

  CUTE_DEVICE void run() {
    const DecodeWork* next = &take_work(0);
    for (unsigned item = 1; !is_end(*next); ++item) {
      const DecodeWork& work = *next;
      const Tile tile(params_, as_uniform(work), first_row_);
      const Rule rule(params_.problem, tile, first_row_);
      Softmax softmax(params_, tile, output());
      set_zero(tOrO_);
      if constexpr (kLeads) await_queries();
      // If the follower lags, its P V fills the leader's next softmax. Its buffer is refilled
      // later then, which pays only where most tiles of keys come from L2, and where no merge of
      // segments stalls both consumers in turn.
      const bool lags =
          !params_.problem.batch_invariant &&
          int64_t{tile.sequence.band.rows} * params_.problem.group > 2 * kConfig.queries;

      CUTE_NO_UNROLL
      for (Visit visit = tile.first_step(), last = visit; tile.walk.has(visit);
           last = visit, visit = tile.walk.after(visit), ++step_) {
        if (visit.tile < softmax.segment_begin(last))
          softmax.add_segment(softmax.restart(), Tile(params_, work, first_row_), output());
        if constexpr (kLeads) {
          const bool is_awaited = lags && visit.tile != last.tile;
          add_values(compute_weights(rule, tile.coord(visit), softmax.running, is_awaited),
                     shared_.high, shared_.high_ring);
        } else {
          const Weights weights = receive_weights(softmax.running);
          if (lags && tile.walk.has(tile.walk.after(visit))) named_sync(kScoresStarted, kThreads);
          add_values(weights, shared_.low, shared_.low_ring);
        }
      }

      next = &take_work(item);
      const auto lses = softmax.finish(Tile(params_, work, first_row_), output());
      store_decoded<Element, Tile>(params_, work, lses, tOrO_, output(), kFirstColumn);
      __syncwarp();
    }
  }

 private:
  CUTE_DEVICE const DecodeWork& take_work(unsigned item) {
    const DecodeWork& work = shared_.loads.queue.pop(item);
    if (kLeads && !is_end(work)) {
      load_queries_async<Tile>(params_, work, shared_.q_low, first_row_);
      load_queries_async<Tile>(params_, work, shared_.q_high, first_row_, kConfig.half);
    }
    return work;
  }

  CUTE_DEVICE Weights compute_weights(const Rule& rule, const TileCoord& coord, Running& softmax,
                                      bool is_awaited) {
    const unsigned stage = shared_.low_ring.stage(step_);
    Accumulator<kConfig.keys> tSrS;
    shared_.high_ring.wait(step_);
    start_multiply(tSrS, operand(shared_.q_high.view()), operand(shared_.high[stage].view()));
    shared_.low_ring.wait(step_);
    start_multiply_add(tSrS, operand(shared_.q_low.view()), operand(shared_.low[stage].view()));
    if (is_awaited) named_arrive(kScoresStarted, kThreads);
    finish<0>(tSrS);
    shared_.low_ring.release(step_);

    const Matrix scores = matrix(tSrS, warp_);
    float factors[2] = {1, 1};
    softmax.update(scores, rule.apply(scores, coord), [&](const auto& needed) {
      factors[0] = needed[0], factors[1] = needed[1];
      output().scale_rows(needed);
    });
    if constexpr (kGeneral) drop_weights(scores, params_.problem.dropout, coord);
    const Weights weights = rounded<Element>(tSrS);

    Barrier& full = shared_.hand_over.acquire(step_);
    CUTE_UNROLL
    for (int i = 0; i < kConfig.keys / 16; ++i) {
      const uint32_t* words = registers(weights) + 4 * i;
      shared_.weights[i][thread_] = {words[0], words[1], words[2], words[3]};
    }
    shared_.softmaxes[thread_] = softmax;
    if (thread_ % kQuad == 0) shared_.factors[thread_ / kQuad] = {factors[0], factors[1]};
    full.arrive();
    return weights;
  }

  CUTE_DEVICE Weights receive_weights(Running& softmax) {
    shared_.low_ring.wait(step_);
    shared_.hand_over.wait(step_);
    Weights weights;
    CUTE_UNROLL
    for (int i = 0; i < kConfig.keys / 16; ++i) {
      const uint4 words = shared_.weights[i][thread_];
      memcpy(weights.data() + 8 * i, &words, sizeof(words));
    }
    softmax = shared_.softmaxes[thread_];
    const float2 factors = shared_.factors[thread_ / kQuad];
    shared_.hand_over.release_as_lanes(step_);
    if (any_lane(factors.x != 1 || factors.y != 1)) output().scale_rows({factors.x, factors.y});
    return weights;
  }

  template <class Buffers>
  CUTE_DEVICE void add_values(const Weights& weights, Buffers& buffers,
                              Ring<kConfig.stages>& ring) {
    start_multiply_add(tOrO_, weights, operand(buffers[ring.stage(step_)].transposed()));
    finish<0>(tOrO_);
    ring.release(step_);
  }

  CUTE_DEVICE auto output() {
    return as_matrix<kWarpgroupRows, 16>(tOrO_, first_row_, kFirstColumn);
  }

  const DecodeParams& params_;
  Shared& shared_;
  const unsigned warp_, thread_ = threadIdx.x % kWarpgroupThreads;
  const int first_row_ = warp_ * kWarpRows;

  Accumulator<kConfig.half> tOrO_;  // ((2, 2), 1, half of dim_v)
  unsigned step_ = 0;
};

template <class Types, LatentDecodeConfig kConfig, bool kGeneral>
CUTE_DEVICE void latent_decode(const TmaDecodeParams& params, char* shared_memory) {
  using Shared = LatentShared<Types, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  specialize<kDecodeConsumers, 56>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        if (warp % 2 == 0) {
          load_side<kConfig, kGeneral>(params, shared.loads, shared.high, shared.high_ring, warp);
        } else {
          load_side<kConfig, kGeneral>(params, shared.loads, shared.low, shared.low_ring, warp);
        }
      },
      [&](unsigned warp) {
        if (warp < 4) {
          LatentConsumer<Types, kConfig, kGeneral, true>(params, shared, warp).run();
        } else {
          LatentConsumer<Types, kConfig, kGeneral, false>(params, shared, warp - 4).run();
        }
      });
}

}  // namespace cute_attn::sm90
