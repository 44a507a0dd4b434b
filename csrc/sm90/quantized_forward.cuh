// The 8-bit forward on wgmma. Q K^T is in int8, or in e4m3 if the caller's tensors are, and P V is
// in e4m3.
//
// The schedule is that of forward.cuh: P V runs one step behind, under the next softmax. Quantising
// pays only on long walks, so one work tile does not overlap the next, and the output leaves from
// registers. Shared memory has room for the promoted sums instead.
#pragma once

#include "attention/promotion.cuh"
#include "attention/score.cuh"
#include "sm90/gemm.cuh"
#include "sm90/quantized_loads.cuh"

namespace cute_attn::sm90 {

// A consumer warpgroup's part in one work tile.
template <class Output, QuantizedForwardConfig kConfig>
class QuantizedConsumer {
  static constexpr bool kInt8 = kConfig.is_int8();
  static constexpr int kThreads = kConfig.consumers() * kWarpgroupThreads;
  static constexpr int kStoredColumns = kQuad * kVector<Output>;
  using Shared = QuantizedShared<kConfig>;
  using Tile = QueryTile<kConfig, false>;
  using OutputMatrix = decltype(matrix(std::declval<Accumulator<kConfig.dim_v>&>(), 0));
  // It turns products into scores. Those of a caller's e4m3 tensors lack only a scale.
  using Scores =
      conditional_t<kInt8, Int8Scores<OutputMatrix, kConfig.kCentres, kConfig.queries>, float>;
  using Sums = conditional_t<kConfig.sums_in_shared, SharedSums<kThreads>, GlobalSums<kThreads>>;

 public:
  CUTE_DEVICE QuantizedConsumer(const QuantizedForwardParams& params, Shared& shared, unsigned warp,
                                Work work, unsigned item, unsigned& step)
      : params_(params), shared_(shared), warp_(warp), item_(item), step_(step), work_(work) {}

  CUTE_DEVICE void run(const PingPong<kConfig.consumers()>& ping_pong) {
    constexpr int kStepsToPromote = kConfig.keys_to_promote / kConfig.keys;
    PromotedOutput promoted(sums(), output());
    rule_.prefetch(tile_.sequence.batch, tile_.head, (visit_.tile + 1) * kConfig.keys);
    shared_.q_ring.wait(item_);
    compute_weights<false>(ping_pong, [](const auto&) {});
    end_step();
    set_zero(tOrO_);

    CUTE_NO_UNROLL
    for (int steps_left = kStepsToPromote; tile_.walk.has(visit_);) {
      // The output can be rescaled only once its product has stopped running.
      float factors[2] = {1, 1};
      bool rescales = false;
      compute_weights<true>(ping_pong, [&](const auto& needed) {
        rescales = true, factors[0] = needed[0], factors[1] = needed[1];
      });
      finish_output();
      end_step();
      if (rescales) promoted.scale_rows(factors);
      if (--steps_left == 0) promoted.promote(), steps_left = kStepsToPromote;
    }
    shared_.q_ring.release(item_);
    start_output();
    finish_output();
    promoted.finish();
    epilogue();
  }

 private:
  // Computes S = Q K^T for the current tile of keys, turns it into weights, and moves on to the
  // next tile. If kStartsOutput, it starts the P V of the step before and leaves that running.
  template <bool kStartsOutput, class Rescale>
  CUTE_DEVICE void compute_weights(const PingPong<kConfig.consumers()>& ping_pong,
                                   Rescale rescale) {
    const int tile = visit_.tile;
    const TileCoord coord = tile_.coord(visit_);
    const unsigned stage = shared_.k_ring.stage(step_);
    const auto q =
        operand(shared_.q[shared_.q_ring.stage(item_)].view(), warp_ / 4 * kWarpgroupRows);
    KeyScale key_scale;
    if constexpr (kInt8) key_scale = scores_.fetch(tile);
    shared_.k_ring.wait(step_);
    if constexpr (kInt8) {
      if (scores_.needs_centres(tile)) {
        Accumulator<kConfig.kCentres, uint32_t> products;
        start_multiply(products, q, operand(shared_.centres[stage].view()));
        finish<0>(products);
        scores_.keep_centres(tile, matrix(products, warp_));
      }
    }

    Accumulator<kConfig.keys, conditional_t<kInt8, uint32_t, float>> products;
    ping_pong.take();
    start_multiply(products, q, operand(shared_.k[stage].view()));
    if constexpr (kStartsOutput) start_output();
    ping_pong.pass();
    visit_ = tile_.step_after(visit_);
    const Matrix scores = matrix(tSrS_, warp_);
    const auto mask_tile = rule_.fetch(scores, coord, NoMaskTile{});
    finish<kStartsOutput ? 1 : 0>(products);
    shared_.k_ring.release(step_);

    tSrS_ = as_floats(products);
    const auto scales = [&] {
      if constexpr (kInt8) {
        return scores_.scales(tile, key_scale);
      } else {
        return scale_unless_positive(scores, scores_);
      }
    }();
    rule_.hide(scores, coord, mask_tile);
    softmax_.update(scores, scales, rescale);
    pin(tSrS_);  // Otherwise the wait for the output would move up among the exponentials.
  }

  // Rounds the weights into P. The product that read the last P must have finished.
  CUTE_DEVICE void end_step() {
    tSrP_ = as_fp8_operand(tSrS_);
    ++step_;
  }

  // Starts O += P V, for the step that ended last.
  CUTE_DEVICE void start_output() {
    const unsigned last = step_ - 1;
    shared_.v_ring.wait(last);
    start_multiply_add(tOrO_, tSrP_, operand(shared_.v[shared_.v_ring.stage(last)].view()));
  }

  CUTE_DEVICE void finish_output() {
    finish<0>(tOrO_);
    shared_.v_ring.release(step_ - 1);
  }

  CUTE_DEVICE void epilogue() {
    // Otherwise what only this needs would hold registers all through the walk.
    const Tile tile(params_,
                    {not_hoisted(work_.batch), not_hoisted(work_.head), not_hoisted(work_.tile)});
    const OutputMatrix out = matrix(tOrO_, not_hoisted(warp_));
    softmax_.normalize(out, kInt8 ? 1 / kLargestE4m3
                                  : params_.descales.value.at(tile.sequence.batch, tile.kv_head));
    if (params_.lse) {
      SplitLse* first = params_.lse + tile.first_index(params_.problem);
      if constexpr (kInt8) {
        store_lse(lses_with_mean(params_, tile, out, softmax_), first, out, tile.live_rows());
      } else {
        store_lse(softmax_, first, out, tile.live_rows());
      }
    }
    CUTE_UNROLL
    for (int first = 0; first < kConfig.dim_v; first += kStoredColumns)
      store_columns(tile, out, first);
    __syncwarp();  // Otherwise the compiler would take the whole loop for divergent.
  }

  // It takes a few columns at a time, because the channels of all would not fit the registers.
  CUTE_DEVICE void store_columns(const Tile& tile, const OutputMatrix& out, int first) {
    const Quantized& quantized = params_.quantized;
    Accumulator<kStoredColumns> values;
    const Matrix part = matrix(values, warp_);
    part.for_each([&](int r, int c) {
      part(r, c) = out(r, first / kQuad + c);
      if constexpr (kInt8) {
        const auto [mean, peak] =
            quantized.channels[quantized.first_channel(tile.sequence.batch, tile.kv_head) + first +
                               part.column(c)];
        // A row's weights add up to 1 and so bring back all of a mean, unless it saw no key.
        part(r, c) = softmax_.lse(r).rest == -kInfinity ? 0 : fmaf(part(r, c), peak, mean);
      }
    });
    const int column = first + lane_index() % kQuad * kVector<Output>;
    for_each_row_vector(rounded<Output>(values), [&](int r, int, uint4 vector) {
      const Origin at = query_origin(tile, out.row(r));
      Output* row = params_.out.template row<Output>(at.batch, at.head, at.row);
      if (out.row(r) < tile.live_rows() && column < params_.problem.dim_v)
        __stcg(reinterpret_cast<uint4*>(row + column), vector);
    });
  }

  CUTE_DEVICE Scores make_scores() {
    if constexpr (kInt8) {
      return {params_, tile_, output(), shared_.centre_products[0]};
    } else {
      const auto& [query, key, value] = params_.descales;
      const int batch = tile_.sequence.batch, head = tile_.kv_head;
      return params_.problem.scale * query.at(batch, head) * key.at(batch, head);
    }
  }

  CUTE_DEVICE Sums sums() const {
    if constexpr (kConfig.sums_in_shared) {
      return {shared_.sums.data()};
    } else {
      return {params_.sums};
    }
  }

  CUTE_DEVICE OutputMatrix output() { return matrix(tOrO_, warp_); }

  const QuantizedForwardParams& params_;
  Shared& shared_;
  const unsigned warp_;
  const unsigned item_;  // It counts work tiles, which are the items of Q's ring.
  unsigned& step_;       // It counts tiles of keys, which are the items of K's and V's rings.

  Accumulator<kConfig.keys> tSrS_;            // ((2, 2), 1, keys): the scores, then the weights.
  Fragment<e4m3, 1, kConfig.keys / 8> tSrP_;  // The last step's weights, as an operand.
  Accumulator<kConfig.dim_v> tOrO_;           // ((2, 2), 1, dim_v)

  const Work work_;
  const Tile tile_{params_, work_};
  const ScoreRule<Output, false, false, kConfig.mask> rule_{
      params_.problem, tile_.sequence.band, tile_.queries(tile_range(warp_ / 4, kWarpgroupRows)),
      kConfig.keys};
  Scores scores_ = make_scores();
  Visit visit_ = tile_.first_step();
  OnlineSoftmax<2, false, kInt8 ? WeightType::fp8 : WeightType::exact_fp8> softmax_;
};

template <class Types, QuantizedForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void quantized_forward(const QuantizedForwardParams& params, char* shared_memory) {
  static_assert(!kGeneral, "it has no option but a bool mask");
  using Shared = QuantizedShared<kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  specialize<kConfig.consumers(), kConfig.producer_registers()>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        if (warp == 1) return produce_values(params, shared);
        if (warp == 0 && elect_one_sync()) produce_factors(params, shared);
      },
      [&](unsigned warp) {
        const PingPong<kConfig.consumers()> ping_pong(warp / 4);
        unsigned item = 0, step = 0;
        // Every block has a work tile, and a branch around the first would make the walk divergent.
        Work work = shared.queue.pop(item);
        do {
          QuantizedConsumer<typename Types::Output, kConfig>(params, shared, warp, work, item, step)
              .run(ping_pong);
          work = shared.queue.pop(++item);
        } while (!WorkQueue::is_end(work));
      });
}

}  // namespace cute_attn::sm90
