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
  using Factor = conditional_t<kConfig.is_fp8(), e4m3, typename Types::KeyValue>;
  using Keys = SwizzledTile<Factor, kConfig.keys, kConfig.dim>;
  using Values = conditional_t<kConfig.is_fp8(), Fp8Values<kConfig.keys, kConfig.dim>, Keys>;

  SwizzledTile<typename Types::Query, kConfig.queries, kConfig.dim> q;
  Keys k[kConfig.stages];
  Values v[kConfig.stages];
  DecodeLoads loads;
  Ring<kConfig.stages> k_ring, v_ring;

  CUTE_DEVICE void init() {
    k_ring.init(kLoadingThreads, 4 * kDecodeConsumers);
    v_ring.init(kLoadingThreads, 4 * kDecodeConsumers);
    loads.init();
  }
};

template <class Types, DecodeConfig kConfig, bool kGeneral>
class DecodeConsumer {
  using Shared = DecodeShared<Types, kConfig>;
  using Tile = DecodeTile<kConfig, kGeneral>;
  using Rule = DecodeRule<typename Types::Query, kConfig, kGeneral>;
  using Softmax = DecodeSoftmax<kConfig, kGeneral, kDecodeConsumers * kWarpgroupThreads>;
  using Weight = typename Shared::Factor;
  static constexpr bool kFp8 = kConfig.is_fp8();

 public:
  CUTE_DEVICE DecodeConsumer(const DecodeParams& params, Shared& shared, unsigned warp)
      : params_(params), shared_(shared), warp_(warp), ping_pong_(warpgroup_) {}

  CUTE_DEVICE void run() {
    take_next_work();
    while (!is_end(*next_)) {
      const DecodeWork& work = *next_;
      const Tile tile(params_, as_uniform(work), first_row_);
      takes_turns_ = has_rows(work, 1);
      if (warpgroup_ == 0 || takes_turns_) {
        attend(work, tile);
      } else {
        sit_out(tile);
      }
    }
  }

 private:
  CUTE_DEVICE void attend(const DecodeWork& work, const Tile& tile) {
    const Rule rule(params_.problem, tile, first_row_);
    rule.prefetch(tile.work.batch, tile.head, tile.walk.tiles().end * kConfig.keys);
    Softmax softmax(params_, tile, output());
    set_zero(tOrO_);
    Visit visit = tile.first_step();
    await_queries();
    if constexpr (kFp8) tSrQ_ = load_as_fp8(shared_.q, first_row_);

    compute_weights<false>(rule, tile.coord(visit), softmax, [](const auto&) {});
    end_step();
    while (true) {
      const int segment_begin = max(softmax.segment_begin(visit), tile.walk.tiles().begin);
      CUTE_NO_UNROLL
      while (visit = tile.walk.after(visit), visit.tile >= segment_begin) {
        // The output can be rescaled only once its product has stopped running.
        float factors[2] = {1, 1};
        bool rescales = false;
        compute_weights<true>(rule, tile.coord(visit), softmax, [&](const auto& needed) {
          rescales = true, factors[0] = needed[0], factors[1] = needed[1];
        });
        finish_output();
        end_step();
        if (rescales) output().scale_rows(factors);
      }
      if (!tile.walk.has(visit)) break;
      const auto closed = softmax.restart();
      compute_weights<true>(rule, tile.coord(visit), softmax, [](const auto&) {});
      finish_output();
      end_step();
      softmax.add_segment(closed, Tile(params_, work, first_row_), output());
    }
    start_output();
    take_next_work();
    finish_output();
    const auto lses = softmax.finish(Tile(params_, work, first_row_), output());
    store_decoded<typename Types::Output, Tile>(params_, work, lses, tOrO_, output());
    __syncwarp();
  }

  CUTE_DEVICE void sit_out(const Tile& tile) {
    CUTE_NO_UNROLL
    for (Visit visit = tile.first_step(); tile.walk.has(visit);
         visit = tile.walk.after(visit), ++step_) {
      shared_.k_ring.wait(step_), shared_.k_ring.release(step_);
      shared_.v_ring.wait(step_), shared_.v_ring.release(step_);
    }
    take_next_work();
  }

  // This warp's rows of Q must be free.
  CUTE_DEVICE void take_next_work() {
    next_ = &shared_.loads.queue.pop(item_++);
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
    shared_.k_ring.wait(step_);
    if (takes_turns_) ping_pong_.take();
    // Beside all the options, registers have no room for Q's descriptors.
    const unsigned own = kGeneral ? uniform(not_hoisted(warpgroup_)) : warpgroup_;
    auto& keys = shared_.k[shared_.k_ring.stage(step_)];
    if constexpr (kFp8) {
      start_multiply(tSrS_, tSrQ_, operand(keys.view()));
    } else {
      start_multiply(tSrS_, operand(shared_.q.view(), own * kWarpgroupRows), operand(keys.view()));
    }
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
    if constexpr (kFp8) {
      tSrP_ = as_fp8_operand(tSrS_);
    } else {
      tSrP_ = rounded<Weight>(tSrS_);
    }
    ++step_;
  }

  // Starts O += P V, for the step that ended last.
  CUTE_DEVICE void start_output() {
    shared_.v_ring.wait(step_ - 1);
    auto& values = shared_.v[shared_.v_ring.stage(step_ - 1)];
    if constexpr (kFp8) {
      start_multiply_add(tOrO_, tSrP_, operand(values.by_channel.view()));
    } else {
      start_multiply_add(tOrO_, tSrP_, operand(values.transposed()));
    }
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
  Fragment<e4m3, 1, kConfig.dim / 8> tSrQ_;     // Only FP8 products take Q from registers.

  unsigned item_ = 0, step_ = 0;  // They count work tiles, and tiles of keys.
  const DecodeWork* next_;
  bool takes_turns_;  // Both consumers have rows.
};

template <class Types, DecodeConfig kConfig, bool kGeneral>
CUTE_DEVICE void decode(const TmaDecodeParams& params, char* shared_memory) {
  using Shared = DecodeShared<Types, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  // A general consumer needs the registers more than a producer does, and an FP8 one less.
  specialize<kDecodeConsumers, kGeneral           ? 40
                               : kConfig.is_fp8() ? 72
                                                  : 56>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        auto load = [&](auto* buffers) {
          load_side<kConfig, kGeneral>(params, shared.loads, buffers,
                                       warp % 2 ? shared.v_ring : shared.k_ring, warp);
        };
        if constexpr (kConfig.is_fp8()) {
          warp % 2 ? load(shared.v) : load(shared.k);
        } else {
          load(warp % 2 ? shared.v : shared.k);
        }
      },
      // The compiler would not inline a general consumer, and ptxas serialises wgmma in a callee.
      [&](unsigned warp) __attribute__((always_inline)) {
        DecodeConsumer<Types, kConfig, kGeneral>(params, shared, warp).run();
      });
}

}  // namespace cute_attn::sm90
