// Forward over DecodeWork on wgmma: prefill chunks, drafts and single tokens in one launch.
//
// A step is that of forward.cuh, and under batch invariance it gives the same bits. Where a work
// tile has rows for one consumer only, the other sits it out and leaves it the tensor cores.
#pragma once

#include "attention/dropout.cuh"
#include "sm90/decode.h"
#include "sm90/decode_epilogue.cuh"
#include "sm90/decode_loads.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

template <class Types, DecodeConfig kConfig>
struct DecodeShared {
  using Keys = SwizzledTile<typename Types::KeyValue, kConfig.keys, kConfig.dim>;

  SwizzledTile<typename Types::Query, kConfig.queries, kConfig.dim> q;
  Keys k[kConfig.stages], v[kConfig.stages];
  DecodeQueue queue;
  Ring<kConfig.stages> k_ring, v_ring;

  CUTE_DEVICE void init() {
    k_ring.init(kLoadingThreads, 4 * kDecodeConsumers);
    v_ring.init(kLoadingThreads, 4 * kDecodeConsumers);
    queue.init();
  }
};

template <class Types, DecodeConfig kConfig, bool kGeneral>
class DecodeConsumer {
  using Shared = DecodeShared<Types, kConfig>;
  using Tile = DecodeTile<kConfig, kGeneral>;
  using Rule = DecodeRule<typename Types::Query, kConfig, kGeneral>;
  using Softmax = DecodeSoftmax<kConfig, kGeneral>;
  using Weight = typename Types::KeyValue;

 public:
  CUTE_DEVICE DecodeConsumer(const DecodeParams& params, Shared& shared, unsigned warp)
      : params_(params), shared_(shared), warp_(warp), ping_pong_(warpgroup_) {}

  CUTE_DEVICE void run(float4* spilled) {
    take_next_work();
    while (!is_end(*next_)) {
      const DecodeWork& work = *next_;
      const Tile tile(params_, with_uniform_walk(work), first_row_);
      takes_turns_ = has_rows(work, 1);
      if (warpgroup_ == 0 || takes_turns_) {
        attend(work, tile, spilled);
      } else {
        sit_out(tile.walk);
      }
    }
  }

 private:
  CUTE_DEVICE void attend(const DecodeWork& work, const Tile& tile, float4* spilled) {
    const Rule rule(params_.problem, tile, first_row_);
    rule.prefetch(tile.work.batch, tile.head, tile.walk.tiles().end * kConfig.keys);
    Softmax softmax(params_.problem, tile, output(), spilled);
    set_zero(tOrO_);
    Visit visit = tile.walk.first();
    const bool has_keys = tile.walk.has(visit);
    await_queries();

    if (has_keys) {
      compute_weights<false>(rule, tile.coord(visit), softmax, [](const auto&) {});
      end_step();
      CUTE_NO_UNROLL
      for (Visit next; next = tile.walk.before(visit.tile), tile.walk.has(next); visit = next) {
        const bool opens_chunk = softmax.opens_chunk(visit, next);
        typename Softmax::Running closed;
        if (opens_chunk) closed = softmax.restart();
        // The output can be rescaled only once its product has stopped running.
        float factors[2] = {1, 1};
        bool rescales = false;
        compute_weights<true>(rule, tile.coord(next), softmax, [&](const auto& needed) {
          rescales = true, factors[0] = needed[0], factors[1] = needed[1];
        });
        finish_output();
        end_step();
        if (opens_chunk) {
          softmax.add_chunk(closed, Tile(params_, work, first_row_), output());
        } else if (rescales) {
          output().scale_rows(factors);
        }
      }
      start_output();
      take_next_work();
      finish_output();
    } else {
      take_next_work();
    }
    const auto lses = softmax.finish(Tile(params_, work, first_row_), output());
    store_decoded<typename Types::Output, Tile>(params_, work, lses, tOrO_, output());
    __syncwarp();
  }

  CUTE_DEVICE void sit_out(const TileWalk& walk) {
    CUTE_NO_UNROLL
    for (Visit visit = walk.first(); walk.has(visit); visit = walk.before(visit.tile), ++step_) {
      shared_.k_ring.wait(step_), shared_.k_ring.release(step_);
      shared_.v_ring.wait(step_), shared_.v_ring.release(step_);
    }
    take_next_work();
  }

  // This warp's rows of Q must be free.
  CUTE_DEVICE void take_next_work() {
    next_ = &shared_.queue.pop(item_++);
    if (!is_end(*next_) && has_rows(*next_, warpgroup_))
      load_queries_async<Tile>(params_, *next_, shared_.q, first_row_);
  }

  CUTE_DEVICE bool has_rows(const DecodeWork& work, int warpgroup) const {
    const int row = warpgroup * kWarpgroupRows;
    return uniform(row < Tile(params_, work, row).live_rows());
  }

  // Computes S = Q K^T, and turns it into weights. If kStartsOutput, it starts the P V of the step
  // before and leaves that running.
  template <bool kStartsOutput, class Rescale>
  CUTE_DEVICE void compute_weights(const Rule& rule, const TileCoord& coord, Softmax& softmax,
                                   Rescale rescale) {
    await_keys(shared_.k_ring, step_);
    if (takes_turns_) ping_pong_.take();
    start_multiply(tSrS_, operand(shared_.q.view(), warpgroup_ * kWarpgroupRows),
                   operand(shared_.k[shared_.k_ring.stage(step_)].view()));
    if constexpr (kStartsOutput) start_output();
    if (takes_turns_) ping_pong_.pass();
    finish<kStartsOutput ? 1 : 0>(tSrS_);
    shared_.k_ring.release(step_);

    const Matrix scores = matrix(tSrS_, warp_);
    softmax.running.update(scores, rule.apply(scores, coord), rescale);
    if constexpr (kGeneral) drop_weights(scores, params_.problem.dropout, coord);
    pin(tSrS_);  // Otherwise the wait for the output would move up among the exponentials.
  }

  CUTE_DEVICE void end_step() {
    tSrP_ = rounded<Weight>(tSrS_);
    ++step_;
  }

  // Starts O += P V, for the step that ended last.
  CUTE_DEVICE void start_output() {
    await_keys(shared_.v_ring, step_ - 1);
    start_multiply_add(tOrO_, tSrP_,
                       operand(shared_.v[shared_.v_ring.stage(step_ - 1)].transposed()));
  }

  CUTE_DEVICE void finish_output() {
    finish<0>(tOrO_);
    shared_.v_ring.release(step_ - 1);
  }

  CUTE_DEVICE auto output() { return matrix(tOrO_, warp_); }

  const DecodeParams& params_;
  Shared& shared_;
  const unsigned warp_, warpgroup_ = warp_ / 4;
  const int first_row_ = warp_ * kWarpRows;
  const PingPong<kDecodeConsumers> ping_pong_;

  Accumulator<kConfig.keys> tSrS_;              // ((2, 2), 1, keys): the scores, then the weights.
  Fragment<Weight, 1, kConfig.keys / 8> tSrP_;  // ((2, 2), 1, keys): the last step's weights.
  Accumulator<kConfig.dim> tOrO_;               // ((2, 2), 1, dim)

  unsigned item_ = 0, step_ = 0;  // They count work tiles, and tiles of keys.
  const DecodeWork* next_;
  bool takes_turns_;  // Both consumers have rows.
};

template <class Types, DecodeConfig kConfig, bool kGeneral>
CUTE_DEVICE void decode(const TmaDecodeParams& params, char* shared_memory) {
  using Shared = DecodeShared<Types, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  specialize<kDecodeConsumers, 56>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        load_side<kConfig, kGeneral>(params, shared.queue, warp % 2 ? shared.v : shared.k,
                                     warp % 2 ? shared.v_ring : shared.k_ring, warp);
      },
      [&](unsigned warp) {
        SpilledOutput<Accumulator<kConfig.dim>> spilled;
        DecodeConsumer<Types, kConfig, kGeneral>(params, shared, warp).run(spilled.data());
      });
}

}  // namespace cute_attn::sm90
