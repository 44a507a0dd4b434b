// Forward on wgmma for head dims over 256, where keys are few.
//
// No output of such a head fits the registers, but the weights of all keys do. A consumer computes
// those first, for half of the keys at a time, and then the output, 128 columns at a time. Q, K and
// V all pass through one ring.
#pragma once

#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "sm90/copy.cuh"
#include "sm90/held_product.cuh"
#include "sm90/wide_forward.h"
#include "tile/widen.cuh"

namespace cute_attn::sm90 {

template <class Element, WideForwardConfig kConfig>
struct WideForwardShared {
  static constexpr int kConsumerWarps = 8;
  using Rows = SwizzledTile<Element, kConfig.queries, kConfig.depth>;
  using Keys = SwizzledTile<Element, kConfig.score_keys, kConfig.depth>;
  using Values = SwizzledTile<Element, kConfig.depth, kConfig.columns>;

  union Stage {
    Rows rows;  // These are of Q, or half of those of Keys.
    Values values;
  };

  // A step of S takes three items. K's two must lie side by side, so they avoid the ring's end.
  struct ScoreItems {
    unsigned q, k;
  };
  CUTE_DEVICE ScoreItems score_items(unsigned first) const {
    const bool keys_lead = ring.stage(first) == kConfig.stages - 2;
    return {keys_lead ? first + 2 : first, keys_lead ? first : first + 1};
  }

  CUTE_DEVICE Stage& operator[](unsigned item) { return stages[ring.stage(item)]; }
  CUTE_DEVICE void init() { ring.init(1, kConsumerWarps), queue.init(kConsumerWarps); }

  Stage stages[kConfig.stages];
  SwizzledTile<Element, kWarpRows, kConfig.columns> store_buffer[kConsumerWarps];
  Ring<kConfig.stages> ring;
  WorkQueue queue;
};

// Returns the end of the keys that a work tile takes. It takes one even if it sees none.
template <auto kConfig>
CUTE_DEVICE int keys_of(const QueryTile<kConfig, false>& tile) {
  return max(tile.sequence.band.seen_by(tile.queries({0, kConfig.queries})).end, 1);
}

// A whole warp runs this, which lets its values live in uniform registers.
template <class Element, WideForwardConfig kConfig>
CUTE_DEVICE void produce(const WideForwardParams& params,
                         WideForwardShared<Element, kConfig>& shared) {
  using Hint = TMA::CacheHintSm90;
  constexpr int kDepth = kConfig.depth;
  const Problem& problem = params.problem;
  auto load = [&](unsigned item, auto& buffer, const TensorMap& map, Origin at,
                  Hint hint = Hint::EVICT_NORMAL) {
    Barrier& full = shared.ring.acquire(item);
    if (elect_one_sync())
      load_async(buffer, map, at, full.arrive_expecting(sizeof(buffer)), 0, hint);
    __syncwarp();
  };
  const int64_t start = clock64() + int64_t{params.clocks_apart} * blockIdx.x;
  while (clock64() < start) __nanosleep(200);
  unsigned count = 0;
  for (int item = 0, index = blockIdx.x;; ++item) {
    const Work work = WorkQueue::work_at<false>(params.schedule, index);
    if (elect_one_sync()) shared.queue.push(item, work);
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, false> tile(params, work);
    const int keys = keys_of(tile);
    CUTE_NO_UNROLL
    for (int key = 0; key < keys; key += kConfig.score_keys) {
      // L2 should keep Q for a second half of the keys. That would find more if it went backwards,
      // but the backward must get the same sums, or a huge score's probability could overflow.
      const Hint hint = key > 0                     ? Hint::EVICT_FIRST
                        : keys > kConfig.score_keys ? Hint::EVICT_LAST
                                                    : Hint::EVICT_NORMAL;
      CUTE_NO_UNROLL
      for (int column = 0; column < problem.dim; column += kDepth, count += 3) {
        const auto [q, k] = shared.score_items(count);
        load(q, shared[q].rows, params.q_map, {work.batch, tile.head, tile.first_query, column},
             hint);
        CUTE_UNROLL
        for (int i = 0; i < 2; ++i) {
          load(k + i, shared[k + i].rows, params.k_map,
               {work.batch, tile.kv_head, key + i * kConfig.queries, column});
        }
      }
    }
    if (lane_index() == 0) index = WorkQueue::draw(params.schedule, index);
    CUTE_NO_UNROLL
    for (int column = 0; column < problem.dim_v; column += kConfig.columns) {
      CUTE_NO_UNROLL
      for (int key = 0; key < keys; key += kDepth, ++count)
        load(count, shared[count].values, params.v_map, {work.batch, tile.kv_head, key, column});
    }
    index = uniform(index);
  }
}

template <class Element, WideForwardConfig kConfig>
class WideForwardConsumer {
  using Shared = WideForwardShared<Element, kConfig>;
  using Tile = QueryTile<kConfig, false>;
  using Weights = Fragment<Element, 1, kConfig.depth / 8>;
  static constexpr int kStepsOfAHalf = kConfig.score_keys / kConfig.depth;

  // It stands for the output where the softmax normalises that.
  struct RowFactors {
    float (&factors)[2];
    CUTE_DEVICE void scale_rows(const float (&by)[2]) const {
      factors[0] = by[0], factors[1] = by[1];
    }
  };

 public:
  CUTE_DEVICE WideForwardConsumer(const WideForwardParams& params, Shared& shared, unsigned warp)
      : params_(params), shared_(shared), warp_(warp), ping_pong_(warp / 4) {}

  CUTE_DEVICE void run() {
    for (unsigned item = 0;; ++item) {
      const Work work = shared_.queue.pop(item);
      if (WorkQueue::is_end(work)) break;
      const Tile tile(params_, work);
      const int keys = keys_of(tile);
      Weights tSrP[2 * kStepsOfAHalf] = {};
      OnlineSoftmax<2> softmax;
      compute_weights<0>(tile, softmax, tSrP);
      if (keys > kConfig.score_keys) compute_weights<1>(tile, softmax, tSrP);
      float factors[2];
      softmax.normalize(RowFactors{factors}, 1);

      Accumulator<kConfig.columns> tOrO;
      if (params_.lse) {
        store_lse(softmax, params_.lse + tile.first_index(params_.problem), matrix(tOrO, warp_),
                  tile.live_rows());
      }
      __syncwarp();
      auto values = [&](unsigned stage) {
        return operand(shared_.stages[stage].values.transposed());
      };
      CUTE_NO_UNROLL
      for (int column = 0; column < params_.problem.dim_v; column += kConfig.columns) {
        multiply_in_turn(tOrO, tSrP, values, ceil_div(keys, kConfig.depth), shared_.ring, count_,
                         ping_pong_);
        matrix(tOrO, warp_).scale_rows(factors);
        await_stores();
        store_rows_async(
            tOrO, shared_.store_buffer[not_hoisted(warp_)], params_.out_map,
            {work.batch, tile.head, tile.first_query + int(warp_) * kWarpRows, column});
      }
    }
    await_stores();
  }

 private:
  template <int kHalf>
  CUTE_DEVICE void compute_weights(const Tile& tile, OnlineSoftmax<2>& softmax,
                                   Weights (&tSrP)[2 * kStepsOfAHalf]) {
    Accumulator<kConfig.score_keys> tSrS;
    compute_scores(tSrS);
    const Matrix scores = matrix(tSrS, warp_);
    const ScoreRule<Element, false, false> rule(params_.problem, tile.sequence.band,
                                                tile.queries(tile_range(warp_ / 4, kWarpgroupRows)),
                                                kConfig.score_keys);
    const TileCoord coord{tile.sequence.batch, tile.head, tile.first_query,
                          kHalf * kConfig.score_keys, TileKind::open};
    // The first half's weights can be rescaled only once the scores have left their registers.
    float factors[2] = {1, 1};
    softmax.update(scores, rule.apply(scores, coord),
                   [&](const auto& needed) { RowFactors{factors}.scale_rows(needed); });
    const auto weights = rounded<Element>(tSrS);
    CUTE_UNROLL
    for (int step = 0; step < kStepsOfAHalf; ++step)
      tSrP[kHalf * kStepsOfAHalf + step] = reinterpret_cast<const Weights*>(weights.data())[step];
    if (kHalf > 0 && any_lane(factors[0] != 1 || factors[1] != 1)) {
      CUTE_UNROLL
      for (int step = 0; step < kStepsOfAHalf; ++step) rescale(tSrP[step], factors);
    }
  }

  template <class Scores>
  CUTE_DEVICE void compute_scores(Scores& tSrS) {
    auto& ring = shared_.ring;
    auto start_step = [&](auto accumulates) {
      const auto [q, k] = shared_.score_items(count_);
      for (int i = 0; i < 3; ++i) ring.wait(count_++);
      start_multiply_add<accumulates>(
          tSrS, operand(shared_[q].rows.view(), warp_ / 4 * kWarpgroupRows),
          operand(reinterpret_cast<typename Shared::Keys&>(shared_[k]).view()));
    };
    auto release_step = [&](unsigned end) {
      for (int i = 3; i > 0; --i) ring.release(end - i);
    };
    start_step(false_type{});
    CUTE_NO_UNROLL
    for (int column = kConfig.depth; column < params_.problem.dim; column += kConfig.depth) {
      start_step(true_type{});
      warpgroup_wait<1>();
      release_step(count_ - 3);
    }
    finish<0>(tSrS);
    release_step(count_);
  }

  CUTE_DEVICE static void rescale(Weights& weights, const float (&factors)[2]) {
    Accumulator<kConfig.depth> values;
    for_each_widened(
        weights, [&](int r, int index, float value) { values.data()[index] = value * factors[r]; });
    weights = rounded<Element>(values);
  }

  const WideForwardParams& params_;
  Shared& shared_;
  const unsigned warp_;
  const PingPong<2> ping_pong_;
  unsigned count_ = 0;  // It counts the ring's items.
};

template <class Types, WideForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void wide_forward(const WideForwardParams& params, char* shared_memory) {
  using Element = Uniform<Types>;
  using Shared = WideForwardShared<Element, kConfig>;
  static_assert(!kGeneral && sizeof(Shared) <= kConfig.spec().shared_bytes,
                "it is plain, and the spec counts its bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  specialize<2, 40>([&] { shared.init(); },
                    [&](unsigned warp) {
                      if (warp == 0) produce(params, shared);
                    },
                    [&](unsigned warp) __attribute__((always_inline)) {
                      WideForwardConsumer<Element, kConfig>(params, shared, warp).run();
                    });
}

}  // namespace cute_attn::sm90
