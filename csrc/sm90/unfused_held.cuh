// The engine of an unfused forward's scores, for head dims whose queries fit the registers.
//
// Only K then passes through shared memory, and the ring holds more than a whole tile of it. So the
// two consumers can play ping-pong, and each one's softmax runs under the other's product.
#pragma once

#include "sm90/copy.cuh"
#include "sm90/held_product.cuh"
#include "sm90/unfused.h"
#include "unfused/engine.cuh"

namespace cute_attn::sm90 {

// An item of the ring is 64 of the depth of a tile of Q or of K.
template <class Element_, auto kConfig>
struct HeldShared {
  using Element = Element_;
  static constexpr int kDepth = kConfig.depth, kRows = kConfig.tiling.keys, kConsumerWarps = 8;
  static constexpr int kSteps = kConfig.tiling.dim / kDepth;
  static_assert(kRows == kConfig.tiling.queries, "a stage takes Q or K");
  using Stage = SwizzledTile<Element, kRows, kDepth>;

  Stage stages[kConfig.score_stages];
  SwizzledTile<Element, kWarpRows, kRows> store_buffer[kConsumerWarps];
  Ring<kConfig.score_stages> ring;

  CUTE_DEVICE void init() { ring.init(1, kConsumerWarps); }
};

template <class Shared>
struct HeldProducer : unfused::EngineDefaults {
  static constexpr bool kComputes = false;

  const UnfusedParams& params;
  Shared& shared;
  unsigned count = 0;

  CUTE_DEVICE void hold_queries(unfused::Position at, int depth) { load(0, at, depth); }

  template <int kColumns>
  CUTE_DEVICE int zeros() const {
    return 0;
  }

  template <bool, bool>
  CUTE_DEVICE void multiply(int, int, unfused::Position, unfused::Position keys, int depth, float) {
    load(1, keys, depth);
  }

 private:
  CUTE_DEVICE void load(int input, unfused::Position first, int depth) {
    const auto at = params.inputs[input].index(first);
    CUTE_NO_UNROLL
    for (int k = 0; k < depth; k += Shared::kDepth, ++count) {
      load_item(shared.stages, shared.ring, count, params.input_maps[input],
                {at.batch, at.head, at.row, k});
    }
  }
};

template <class Shared>
struct HeldConsumer : unfused::EngineDefaults {
  static constexpr int kDepth = Shared::kDepth;

  const UnfusedParams& params;
  Shared& shared;
  unsigned warp;
  const PingPong<2>& ping_pong;
  unsigned count = 0;
  Fragment<typename Shared::Element, 1, kDepth / 8> tSrQ[Shared::kSteps];

  CUTE_DEVICE void hold_queries(unfused::Position, int depth) {
    const int steps = ceil_div(depth, kDepth);
    CUTE_UNROLL
    for (int step = 0; step < Shared::kSteps; ++step) {
      tSrQ[step] = {};
      if (step < steps) tSrQ[step] = load_rows(await_stage(count + step).view(), warp * kWarpRows);
    }
    publish_to_async();  // The releases could otherwise overtake the loads.
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step) shared.ring.release(count++);
  }

  // The product overwrites it.
  template <int kColumns>
  CUTE_DEVICE Accumulator<kColumns> zeros() const {
    return {};
  }

  template <class Sum>
  CUTE_DEVICE auto matrix(Sum& sum) const {
    return sm90::matrix(sum, warp);
  }

  template <bool, bool, class Sum>
  CUTE_DEVICE void multiply(Sum& sum, int, unfused::Position, unfused::Position, int depth, float) {
    auto keys = [&](unsigned stage) { return operand(shared.stages[stage].view()); };
    multiply_in_turn(sum, tSrQ, keys, ceil_div(depth, kDepth), shared.ring, count, ping_pong);
  }

  template <class Tensor>
  CUTE_DEVICE void store(const Tensor& fragment, int, const unfused::Source&,
                         unfused::Source::Index at) {
    await_stores();
    store_rounded_rows_async(fragment, shared.store_buffer[warp], params.output_maps[0],
                             {at.batch, at.head, at.row + int(warp) * kWarpRows, at.column});
  }

  CUTE_DEVICE void drain() const { await_stores(); }

 private:
  CUTE_DEVICE auto& await_stage(unsigned item) const {
    shared.ring.wait(item);
    return shared.stages[shared.ring.stage(item)];
  }
};

}  // namespace cute_attn::sm90
