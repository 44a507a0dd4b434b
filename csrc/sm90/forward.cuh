// Forward on wgmma. Blocks are persistent, and take tiles of queries from the schedule.
//
// Producer warps keep Q, K and V coming (forward_loads.cuh). Each consumer warpgroup owns 64
// queries, and runs one of the schedules at the top of ForwardConsumer. Queries that see nothing
// still take one step, fully masked, which keeps the pipeline regular.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "attention/segment_sum.cuh"
#include "sm90/forward_loads.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

template <class Types, ForwardConfig kConfig, bool kGeneral>
class ForwardConsumer {
  using Shared = ForwardShared<Types, kConfig>;
  using Tile = QueryTile<kConfig, kGeneral>;
  using Rule = ScoreRule<typename Types::Query, kGeneral, false, kConfig.mask, kConfig.transform>;
  using Softmax = OnlineSoftmax<2, kConfig.invariant>;
  using Weight = typename Types::KeyValue;
  using Output = typename Types::Output;
  static constexpr bool kDrops = kGeneral || kConfig.dropout;
  static constexpr int kThreads = kConfig.consumers() * kWarpgroupThreads;
  using Sums =
      conditional_t<kConfig.segment_sums_in_shared, SharedSums<kThreads>, GlobalSums<kThreads>>;

 public:
  CUTE_DEVICE ForwardConsumer(const ForwardParams& params, Shared& shared, unsigned warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        ping_pong_(warpgroup_),
        work_(shared.queue.pop(0)),
        tile_(params, work_),
        segments_(segment_sums(params, shared)) {
    set_zero(tOrO_);
  }

  // The formula as it stands: S = Q K^T, P = softmax(S), O += P V. This needs the fewest registers,
  // and where there are four consumers, the others' products hide a softmax.
  CUTE_DEVICE void run_in_sequence() {
    static_assert(!kConfig.invariant, "only the other schedule has segments");
    for (; !WorkQueue::is_end(work_); work_ = shared_.queue.pop(++item_)) {
      tile_ = Tile(params_, work_);
      const Rule rule = start_work_tile();
      // A first step of its own is 3% faster where steps are few. Beside a bias it would spill.
      if constexpr (!kConfig.mask_in_shared) {
        compute_weights<false>(rule, [](const auto&) {});
        set_zero(tOrO_);
        end_step();
        start_output();
        finish_output();
      }
      CUTE_NO_UNROLL
      while (tile_.walk.has(visit_)) {
        compute_weights<false>(rule, [&](const auto& factors) { output().scale_rows(factors); });
        end_step();
        start_output();
        finish_output();
      }
      epilogue(work_, softmax_);
    }
  }

  // P V runs one step behind, under the softmax of the next tile of keys. With `overlaps_tiles`,
  // that holds from one work tile to the next as well.
  CUTE_DEVICE void run_overlapped() {
    compute_first_weights<false>();
    end_step();
    while (true) {
      const Rule rule = score_rule();
      CUTE_NO_UNROLL
      while (tile_.walk.has(visit_) && !(kConfig.invariant && visit_.tile < segment_begin_)) {
        // The output can be rescaled only once its product has stopped running.
        float factors[2] = {1, 1};
        bool rescales = false;
        compute_weights<true>(rule, [&](const auto& needed) {
          rescales = true, factors[0] = needed[0], factors[1] = needed[1];
        });
        finish_output();
        end_step();  // This precedes the branch, so that its roundings mingle with the exp2s.
        if (rescales) output().scale_rows(factors);
      }

      if constexpr (kConfig.invariant) {
        if (tile_.walk.has(visit_)) {
          const Softmax closed = softmax_;
          open_segment();
          compute_weights<true>(rule, [](const auto&) {});
          finish_output();
          end_step();
          segments_.add(closed, output(), gain(), [&](int) { return tile_.sink(params_.problem); });
          continue;
        }
      }

      // The last P V of this work tile has not started yet.
      const Work last_work = work_;
      work_ = shared_.queue.pop(++item_);
      const Softmax last_softmax = softmax_;
      if (kConfig.overlaps_tiles && !WorkQueue::is_end(work_)) {
        tile_ = Tile(params_, work_);
        compute_first_weights<true>();
        finish_output();
        end_step();
        epilogue(last_work, last_softmax);
        continue;
      }
      start_output();
      finish_output();
      epilogue(last_work, last_softmax);
      if (kConfig.overlaps_tiles || WorkQueue::is_end(work_)) break;
      tile_ = Tile(params_, work_);
      compute_first_weights<false>();
      end_step();
    }
  }

 private:
  CUTE_DEVICE Rule start_work_tile() {
    const Problem& problem = params_.problem;
    visit_ = tile_.first_step();
    open_segment();
    if (!kConfig.invariant && (kConfig.sinks || (kGeneral && problem.sinks)))
      softmax_.add_sink([&](int) { return tile_.sink(problem); });
    const Rule rule = score_rule();
    rule.prefetch(work_.batch, tile_.head, (visit_.tile + 1) * kConfig.keys);
    shared_.q_ring.wait(item_);
    return rule;
  }

  // There is no output yet that a new maximum could rescale.
  template <bool kStartsOutput>
  CUTE_DEVICE void compute_first_weights() {
    compute_weights<kStartsOutput>(start_work_tile(), [](const auto&) {});
  }

  // Without batch invariance, all of a work tile is one segment.
  CUTE_DEVICE void open_segment() {
    softmax_ = Softmax();
    segment_begin_ = first_tile_of_segment(visit_.tile, kConfig.keys);
  }

  // Computes S = Q K^T for the current tile of keys, turns it into weights, and moves on to the
  // next tile. If kStartsOutput, it starts the P V of the step before and leaves that running.
  template <bool kStartsOutput, class Rescale>
  CUTE_DEVICE void compute_weights(const Rule& rule, Rescale rescale) {
    const Problem& problem = params_.problem;
    auto& q_ring = shared_.q_ring;
    auto& k_ring = shared_.k_ring;

    k_ring.wait(step_);
    if constexpr (kConfig.overlaps_softmax) ping_pong_.take();
    // Beside a wide output and its segments, registers have no room for Q's descriptors.
    const unsigned own =
        kConfig.invariant && kConfig.dim_v > 128 ? uniform(not_hoisted(warpgroup_)) : warpgroup_;
    start_multiply(tSrS_, operand(shared_.q[q_ring.stage(item_)].view(), own * kWarpgroupRows),
                   operand(shared_.k[k_ring.stage(step_)].view()));
    if constexpr (kStartsOutput) start_output();
    if constexpr (kConfig.overlaps_softmax) ping_pong_.pass();
    if constexpr (!kConfig.overlaps_tiles && !kStartsOutput) {
      await_stores();
      shared_.v_returned.arrive_as_warp();
    }
    const TileCoord coord = tile_.coord(visit_);
    visit_ = tile_.step_after(visit_);
    const auto mask_tile = rule.fetch(
        scores(), coord,
        shared_.mask.template adder<false, kGeneral>(k_ring.stage(step_), problem.mask, warp_));

    finish<kStartsOutput ? 1 : 0>(tSrS_);
    if constexpr (!kConfig.mask_in_shared) k_ring.release(step_);
    if (!tile_.walk.has(visit_)) q_ring.release(item_);
    const float scale = rule.apply(scores(), coord, mask_tile);
    if constexpr (kConfig.mask_in_shared) k_ring.release(step_);

    softmax_.update(scores(), scale, rescale);
    if constexpr (kDrops) drop_weights(scores(), problem.dropout, coord);
    pin(tSrS_);  // Otherwise the wait for the output would move up among the exponentials.
  }

  // Rounds the weights into P. The product that read the last P must have finished.
  CUTE_DEVICE void end_step() {
    tSrP_ = rounded<Weight>(tSrS_);
    ++step_;
  }

  // Starts O += P V, for the step that ended last.
  CUTE_DEVICE void start_output() {
    shared_.v_ring.wait(step_ - 1);
    start_multiply_add(tOrO_, tSrP_,
                       operand(shared_.v[shared_.v_ring.stage(step_ - 1)].transposed()));
  }

  CUTE_DEVICE void finish_output() {
    finish<0>(tOrO_);
    shared_.v_ring.release(step_ - 1);
  }

  // Normalises and stores the output and the LSE of a work tile, and clears the accumulator.
  CUTE_DEVICE void epilogue(Work work, Softmax softmax) {
    const Problem& problem = params_.problem;
    const Tile tile(params_, work);
    auto store = [&](const auto& lses) {
      const Origin at = query_origin(tile, first_row_);
      if (kConfig.stores_contiguously && params_.splits_sectors) {
        store_adjacent_rows_async(tOrO_, acquire_store_buffer(),
                                  params_.out.row<Output>(at.batch, at.head, at.row),
                                  min(tile.live_rows() - first_row_, kWarpRows), problem.dim_v);
      } else {
        store_rows_async(tOrO_, acquire_store_buffer(), params_.out_map, at);
      }
      if (params_.lse)
        store_lse(lses, params_.lse + tile.first_index(problem), output(), tile.live_rows());
    };
    if constexpr (kConfig.invariant) {
      store(segments_.finish(softmax, output(), gain(), problem.sinks,
                             [&](int) { return tile.sink(problem); }));
    } else {
      softmax.normalize(output(), gain());
      store(softmax);
    }
    __syncwarp();  // Otherwise the compiler would take the whole loop for divergent.
    set_zero(tOrO_);
  }

  CUTE_DEVICE typename Shared::OutputRows& acquire_store_buffer() {
    if constexpr (!kConfig.overlaps_tiles) {
      // Each warpgroup borrows the buffer that one of V's next items will take.
      static_assert(kConfig.consumers() <= kConfig.stages &&
                    4 * sizeof(typename Shared::OutputRows) <= sizeof(shared_.v[0]));
      const unsigned borrowed = step_ + warpgroup_;
      shared_.v_ring.acquire(borrowed);
      auto& buffer = shared_.v[shared_.v_ring.stage(borrowed)];
      return reinterpret_cast<typename Shared::OutputRows*>(&buffer)[warp_ % 4];
    } else {
      await_stores();
      return shared_.out[warp_];
    }
  }

  CUTE_DEVICE static Sums segment_sums(const ForwardParams& params, Shared& shared) {
    if constexpr (kConfig.segment_sums_in_shared) {
      return {shared.segment_sums.data()};
    } else {
      return {params.segment_sums};
    }
  }

  CUTE_DEVICE Rule score_rule() const {
    const Range own_rows = tile_range(warpgroup_, kWarpgroupRows);
    return Rule(params_.problem, tile_.sequence.band, tile_.queries(own_rows), kConfig.keys);
  }

  CUTE_DEVICE float gain() const { return kDrops ? params_.problem.dropout.gain : 1; }
  CUTE_DEVICE auto scores() { return matrix(tSrS_, warp_); }
  CUTE_DEVICE auto output() { return matrix(tOrO_, warp_); }

  const ForwardParams& params_;
  Shared& shared_;
  const unsigned warp_, warpgroup_ = warp_ / 4;
  const int first_row_ = warp_ * kWarpRows;
  const PingPong<kConfig.consumers()> ping_pong_;

  Accumulator<kConfig.keys> tSrS_;              // ((2, 2), 1, keys): the scores, then the weights.
  Fragment<Weight, 1, kConfig.keys / 8> tSrP_;  // ((2, 2), 1, keys): the last step's weights.
  Accumulator<kConfig.dim_v> tOrO_;             // ((2, 2), 1, dim_v)

  unsigned item_ = 0;  // It counts work tiles, which are the items of Q's ring.
  unsigned step_ = 0;  // It counts tiles of keys, which are the items of K's and V's rings.
  Work work_;
  Tile tile_;
  Visit visit_ = {};
  Softmax softmax_;
  int segment_begin_;  // This is the first tile of keys in the softmax's segment.
  SegmentSum<Sums> segments_;
};

template <class Types, ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void forward(const ForwardParams& params, char* shared_memory) {
  using Shared = ForwardShared<Types, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.spec().shared_bytes, "the spec counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  specialize<kConfig.consumers(), kConfig.producer_registers()>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        if (warp == 1) return produce_v<kConfig, kGeneral>(params, shared);
        if (warp == 0 && elect_one_sync()) produce_q_and_k<kConfig, kGeneral>(params, shared);
      },
      [&](unsigned warp) {
        ForwardConsumer<Types, kConfig, kGeneral> consumer(params, shared, warp);
        if constexpr (kConfig.overlaps_softmax) {
          consumer.run_overlapped();
        } else {
          consumer.run_in_sequence();
        }
        await_stores();
      });
}

}  // namespace cute_attn::sm90
