// The 8-bit forward on wgmma. Q K^T is in int8, or in e4m3 if the caller's tensors are, and P V is
// in e4m3.
//
// As in forward.cuh, P V runs one step behind. But the products are too short to hide a softmax, so
// the pace is set by each warp's own chain of instructions, and a step has as few as it can: one
// ring, no ping-pong, and all that is needed only now and then in an outer loop.
#pragma once

#include "attention/score.cuh"
#include "sm90/gemm.cuh"
#include "sm90/quantized_loads.cuh"

namespace cute_attn::sm90 {

// A consumer warpgroup's part in one work tile.
template <class Types, QuantizedForwardConfig kConfig>
class QuantizedConsumer {
  static constexpr bool kInt8 = kConfig.is_int8();
  // A step waits for the next one's operands while its own products run, if there are buffers
  // enough.
  static constexpr bool kWaitsAhead = kConfig.stages > 3;
  using Query = typename Types::Query;
  using Output = typename Types::Output;
  using Shared = QuantizedShared<Output, kConfig>;
  using Tile = QueryTile<kConfig, false>;
  using OutputMatrix = decltype(matrix(std::declval<Accumulator<kConfig.dim_v>&>(), 0));
  // It turns products into scores. Those of a caller's e4m3 tensors lack only a scale.
  using Scores = conditional_t<kInt8, Int8Scores<2, kConfig.kGroup>, float>;

 public:
  CUTE_DEVICE QuantizedConsumer(const QuantizedForwardParams& params, Shared& shared, unsigned warp,
                                WorkPart part, unsigned& step)
      : params_(params),
        shared_(shared),
        warp_(warp),
        step_(step),
        work_(part.work),
        takes_part_(part.consumers >> warp / 4 & 1) {}

  CUTE_DEVICE void run() {
    rule_.prefetch(tile_.sequence.batch, tile_.head, (visit_.tile + 1) * kConfig.keys);
    await_stores();
    PromotedOutput promoted(shared_.outputs[warp_].sums, output());
    set_zero(tOrO_), set_zero(tSrP_);
    // This warpgroup's rows see no tile from here on.
    const int unseen =
        takes_part_ ? tile_.sequence.band.tiles_seen_by(own_queries(), kConfig.keys).end : 0;
    // The warpgroups promote in turn, so that the others keep the SM busy.
    constexpr int kStepsToPromote = kConfig.keys_to_promote / kConfig.keys;
    unsigned due = step_ + kStepsToPromote - warp_ / 4 * (kStepsToPromote / kConfig.consumers());
    int first = INT32_MAX;  // This is the first tile that the walk has in its current group.
    shared_.ring.wait(step_);
    CUTE_NO_UNROLL
    do {
      if (visit_.tile < first) first = enter_group();
      if (visit_.tile >= unseen) {
        skip_step(), ++due;
        continue;
      }
      if (step_ == due) promoted.promote(), due += kStepsToPromote;
      CUTE_NO_UNROLL
      do take_step(promoted);
      while (visit_.tile >= first && step_ != due);
    } while (tile_.walk.has(visit_));
    if constexpr (kInt8) prefetch_channels();
    shared_.ring.wait(step_);
    start_output();
    finish_step();
    promoted.finish();
    if (takes_part_) epilogue();
    __syncwarp();  // Otherwise the compiler would take the whole loop for divergent.
  }

 private:
  // Returns the group's first tile that the walk may have. e4m3 has no need of groups.
  CUTE_DEVICE int enter_group() {
    if constexpr (kInt8) {
      Accumulator<kConfig.kGroup, uint32_t> products;
      const auto fetched = scores_.fetch(visit_.tile, matrix(products, warp_));
      if constexpr (!kWaitsAhead) shared_.ring.wait(step_);
      start_multiply(products, queries(), operand(shared_.centres[stage()].view()));
      finish<0>(products);
      scores_.enter(fetched, matrix(products, warp_), Int8Bias<kConfig.keys>::kValue);
    }
    return max(kInt8 ? first_of_group<kConfig.kGroup>(visit_.tile) : 0, tile_.walk.tiles().begin);
  }

  CUTE_DEVICE void take_step(PromotedOutput<OutputMatrix>& promoted) {
    Accumulator<kConfig.keys> tSrS;  // ((2, 2), 1, keys): the scores, then the weights.
    auto products = start_products(tSrS);
    start_output();
    if constexpr (kWaitsAhead) shared_.ring.wait(step_ + 1);

    const TileCoord coord = tile_.coord(visit_);
    const auto scales = this->scales();
    const bool is_open = rule_.is_open(visit_.tile, visit_.kind);
    visit_ = tile_.step_after(visit_);
    const Matrix scores = matrix(tSrS, warp_);
    const auto mask_tile = rule_.fetch(scores, coord, NoMaskTile{});
    finish<1>(products);
    tSrS = with_same_bits<float>(products);
    if (!is_open) rule_.hide(scores, coord, mask_tile);

    softmax_.update_and(scores, scales, [&](const auto&... factors) {
      pin(tSrS);
      finish<0>(tOrO_);
      (promoted.scale_rows(factors), ...);
      tSrP_ = as_fp8_operand(tSrS);
      // Otherwise the compiler would merge the two branches again.
      pin_operand(tSrP_);
      if constexpr (sizeof...(factors) > 0) pin(tOrO_);
    });
    shared_.ring.release(step_++);
  }

  // Starts Q K^T in the registers of the scores.
  CUTE_DEVICE auto start_products(Accumulator<kConfig.keys>& tSrS) {
    if constexpr (kInt8)
      start_multiply(tSrS, operand(shared_.bias[0].view()), operand(shared_.bias[0].view()));
    if constexpr (!kWaitsAhead) shared_.ring.wait(step_);
    Accumulator<kConfig.keys, conditional_t<kInt8, uint32_t, float>> products;
    if constexpr (kInt8) finish<0>(tSrS), products = with_same_bits<uint32_t>(tSrS);
    start_multiply_add<kInt8>(products, queries(), operand(shared_.k[stage()].view()));
    return products;
  }

  CUTE_DEVICE void skip_step() {
    visit_ = tile_.step_after(visit_);
    shared_.ring.release(step_++);
    shared_.ring.wait(step_);
  }

  CUTE_DEVICE void prefetch_channels() const {
    constexpr int kInALine = 128 / sizeof(ValueChannel);
    const int batch = not_hoisted(work_.batch),
              head = params_.problem.kv_head(not_hoisted(work_.head));
    prefetch_to_l1(params_.quantized.channels + params_.quantized.first_channel(batch, head) +
                   lane_index() * kInALine % kConfig.dim_v);
  }

  CUTE_DEVICE auto scales() const {
    if constexpr (kInt8) {
      return scores_.scales(visit_.tile);
    } else {
      return scores_;
    }
  }

  // Starts O += P V, for the weights of the step before.
  CUTE_DEVICE void start_output() {
    start_multiply_add(tOrO_, tSrP_, operand(shared_.v[stage()].view()));
  }

  CUTE_DEVICE void finish_step() {
    finish<0>(tOrO_);
    shared_.ring.release(step_++);
  }

  CUTE_DEVICE void epilogue() {
    // Otherwise what only this needs would hold registers all through the walk.
    const Tile tile(params_,
                    {not_hoisted(work_.batch), not_hoisted(work_.head), not_hoisted(work_.tile)});
    const OutputMatrix out = matrix(tOrO_, not_hoisted(warp_));
    const int batch = tile.sequence.batch;
    softmax_.normalize(out,
                       kInt8 ? 1 / kLargestE4m3 : params_.descales.value.at(batch, tile.kv_head));
    if constexpr (kInt8) {
      const Quantized& quantized = params_.quantized;
      const auto* pairs = reinterpret_cast<const float4*>(
          quantized.channels + quantized.first_channel(batch, tile.kv_head) + out.column(0));
      out.for_each([&](int r, int c) {
        const float4 pair = __ldg(pairs + out.column_offset(c) / 2);
        const auto [mean, peak] =
            c % 2 ? ValueChannel{pair.z, pair.w} : ValueChannel{pair.x, pair.y};
        // A row's weights add up to 1 and so bring back all of a mean, unless it saw no key.
        out(r, c) = softmax_.lse(r).rest == -kInfinity ? 0 : fmaf(out(r, c), peak, mean);
      });
    }
    store_rows_async(tOrO_, shared_.outputs[warp_].out, params_.out_map,
                     query_origin(tile, warp_ * kWarpRows));
    if (params_.lse) {
      SplitLse* first = params_.lse + tile.first_index(params_.problem);
      if constexpr (kInt8) {
        store_lse(lses_with_mean<Query, kConfig.dim>(params_, tile, out, softmax_), first, out,
                  tile.live_rows());
      } else {
        store_lse(softmax_, first, out, tile.live_rows());
      }
    }
  }

  CUTE_DEVICE Scores load_queries() {
    const auto& [query, key, value] = params_.descales;
    const int batch = tile_.sequence.batch, head = tile_.kv_head;
    // The softmax needs a positive scale, so e4m3 queries take its sign.
    const float descale = kInt8 ? 1 : query.at(batch, head) * key.at(batch, head);
    const auto scales =
        load_quantized_queries<Query>(params_, tile_, output(), shared_.q, descale < 0);
    publish_to_async();
    if constexpr (kInt8) {
      return {params_, tile_, scales, shared_.scales[warp_]};
    } else {
      return max_or_nan(params_.problem.scale * fabsf(descale), kLeastScale);
    }
  }

  CUTE_DEVICE auto queries() const { return operand(shared_.q.view(), warp_ / 4 * kWarpgroupRows); }
  CUTE_DEVICE Range own_queries() const {
    return tile_.queries(tile_range(warp_ / 4, kWarpgroupRows));
  }
  CUTE_DEVICE unsigned stage() const { return shared_.ring.stage(step_); }
  CUTE_DEVICE OutputMatrix output() { return matrix(tOrO_, warp_); }

  const QuantizedForwardParams& params_;
  Shared& shared_;
  const unsigned warp_;
  unsigned& step_;  // It counts the ring's items.

  Fragment<e4m3, 1, kConfig.keys / 8> tSrP_;  // The last step's weights, as an operand.
  Accumulator<kConfig.dim_v> tOrO_;           // ((2, 2), 1, dim_v)

  const Work work_;
  const bool takes_part_;
  const Tile tile_{params_, work_};
  const ScoreRule<Output, false, false, kConfig.mask> rule_{params_.problem, tile_.sequence.band,
                                                            own_queries(), kConfig.keys};
  Scores scores_ = load_queries();
  Visit visit_ = tile_.first_step();
  QuantizedSoftmax<2, kInt8 ? kFp8Weights : kExactFp8Weights> softmax_;
};

template <class Types, QuantizedForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void quantized_forward(const QuantizedForwardParams& params, char* shared_memory) {
  static_assert(!kGeneral, "it has no option but a bool mask");
  using Shared = QuantizedShared<typename Types::Output, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  if constexpr (kConfig.is_int8()) shared.bias[0].fill();
  specialize<kConfig.consumers(), kConfig.producer_registers()>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        if (warp == 0 && elect_one_sync())
          produce_quantized<typename Types::Query, kConfig>(params, shared);
      },
      [&](unsigned warp) {
        unsigned item = 0, step = 0;
        // Every block has a work tile, and a branch around the first would make the walk divergent.
        Work work = shared.queue.pop(item);
        do {
          QuantizedConsumer<Types, kConfig>(params, shared, warp, WorkPart::of(work), step).run();
          work = shared.queue.pop(++item);
        } while (!WorkQueue::is_end(work));
        await_stores();
      });
}

}  // namespace cute_attn::sm90
