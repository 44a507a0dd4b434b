// Forward on wgmma. A block takes tiles of queries from the schedule until none is left.
//
// Two producer warps keep Q, K and V coming. Each consumer warpgroup owns 64 queries; in a step it
// starts Q K^T for one tile of keys and P V for the tile before, and computes the softmax while the
// second runs. The warpgroups take turns at starting, so one's softmax also hides behind the
// others' products.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "attention/walk.h"
#include "sm90/copy.cuh"
#include "sm90/gemm.cuh"
#include "sm90/staged_mask.cuh"

namespace cute_attn::sm90 {

template <class Element, ForwardConfig kConfig>
struct ForwardShared {
  static constexpr int kConsumerWarps = 4 * kConfig.consumers();
  using OutputRows = SwizzledTile<Element, kWarpRows, kConfig.dim_v>;

  SwizzledTile<Element, kConfig.queries, kConfig.dim> q[kConfig.q_stages()];
  SwizzledTile<Element, kConfig.keys, kConfig.dim> k[kConfig.stages];
  SwizzledTile<Element, kConfig.keys, kConfig.dim_v> v[kConfig.stages];
  array<OutputRows, kConfig.bridge ? kConsumerWarps : 0> out;
  StagedMask<Element, kConfig> mask;

  Ring<kConfig.q_stages()> q_ring;
  Ring<kConfig.stages> k_ring, v_ring;
  Barrier v_returned;  // Without a bridge: the output has left V's buffers.
  WorkQueue queue;

  CUTE_DEVICE void init() {
    q_ring.init(1, kConsumerWarps);
    k_ring.init(1, kConsumerWarps);
    v_ring.init(1, kConsumerWarps);
    v_returned.init(kConsumerWarps);
    queue.init(kConsumerWarps + 1);
  }
};

// A tile of queries, and the tiles of keys that it meets. Queries that see nothing still take one
// step, fully masked, which keeps the pipeline regular.
template <ForwardConfig kConfig, bool kGeneral>
struct QueryTile {
  Work work;
  Sequence sequence;
  Range queries;
  TileWalk walk;

  CUTE_DEVICE QueryTile(const ForwardParams& params, Work work)
      : work(work),
        sequence(params.problem.sequence(work.batch)),
        queries(tile_range(work.tile, kConfig.queries)),
        walk(TileWalk::along<kGeneral>(sequence.band.tiles_seen_by(queries, kConfig.keys),
                                       params.problem.mask, params.key_links, work.batch, work.head,
                                       work.tile)) {}

  CUTE_DEVICE Origin query_origin(int row = 0) const {
    return {work.batch, work.head, sequence.first_query + queries.begin + row};
  }
  CUTE_DEVICE Origin key_origin(int kv_head, Visit visit) const {
    return {work.batch, kv_head, sequence.first_key + visit.tile * kConfig.keys};
  }
  CUTE_DEVICE Site site(Visit visit) const {
    return {work.batch, work.head, queries.begin, visit.tile * kConfig.keys, visit.kind};
  }
};

// One thread: draws the work, and loads Q and K.
template <ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void produce_q_and_k(const ForwardParams& params, Shared& shared) {
  unsigned step = 0;
  for (int item = 0, index = blockIdx.x;; ++item) {
    const Work work = shared.queue.push(item, params.schedule, index);
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, kGeneral> tile(params, work);
    const int kv_head = params.problem.kv_head(work.head);
    auto load_q = [&] {
      load_item(shared.q, shared.q_ring, item, params.q_map, tile.query_origin());
    };

    // Without a bridge, Q's only buffer is busy for a step longer than K's next.
    if constexpr (kConfig.bridge) {
      load_q();
    } else {
      prefetch_to_l2(shared.q[0], params.q_map, tile.query_origin());
    }
    const unsigned first_step = step;
    CUTE_NO_UNROLL
    for (Visit visit = tile.walk.first_or_masked(); tile.walk.has(visit); ++step) {
      const Origin origin = tile.key_origin(kv_head, visit);
      const Site site = tile.site(visit);
      visit = tile.walk.before(visit.tile);
      // Drawing late balances the blocks best; the wait for K's buffer hides its latency.
      if (!tile.walk.has(visit)) index = WorkQueue::draw(params.schedule, index);
      const Mask& mask = params.problem.mask;
      const unsigned stage = shared.k_ring.stage(step);
      uint64_t* barrier = shared.k_ring.acquire(step).arrive_expecting(
          sizeof(shared.k[0]) + shared.mask.bytes(mask, site));
      load_async(shared.k[stage], params.k_map, origin, barrier);
      shared.mask.load(stage, mask, params.mask_map, site, barrier);
      if (!kConfig.bridge && step == first_step) load_q();
    }
  }
}

// One warp: loads V, whose buffers come free at other times than K's.
template <ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void produce_v(const ForwardParams& params, Shared& shared) {
  unsigned step = 0;
  for (int item = 0;; ++item) {
    const Work work = shared.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, kGeneral> tile(params, work);
    const int kv_head = params.problem.kv_head(work.head);
    Visit visit = tile.walk.first_or_masked();
    if constexpr (!kConfig.bridge) {
      if (elect_one_sync())
        prefetch_to_l2(shared.v[0], params.v_map, tile.key_origin(kv_head, visit));
      shared.v_returned.wait(item);
    }
    CUTE_NO_UNROLL
    for (; tile.walk.has(visit); visit = tile.walk.before(visit.tile), ++step) {
      if (elect_one_sync()) {
        load_item(shared.v, shared.v_ring, step, params.v_map, tile.key_origin(kv_head, visit));
      }
      __syncwarp();
    }
  }
}

// The rotation in which the consumer warpgroups start their products.
template <ForwardConfig kConfig>
class Turns {
 public:
  CUTE_DEVICE explicit Turns(unsigned warpgroup) : own_(warpgroup) {
    if (own_ == kConfig.consumers() - 1) pass();
  }
  CUTE_DEVICE void take() const { named_sync(1 + own_, 2 * kWarpgroupThreads); }
  CUTE_DEVICE void pass() const {
    const unsigned next = own_ == kConfig.consumers() - 1 ? 0 : own_ + 1;
    named_arrive(1 + next, 2 * kWarpgroupThreads);
  }

 private:
  unsigned own_;
};

template <class Element, ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void consume(const ForwardParams& params, Shared& shared, unsigned warp) {
  using Tile = QueryTile<kConfig, kGeneral>;
  using Rule = ScoreRule<Element, kGeneral, false>;
  using Softmax = OnlineSoftmax<2>;
  const Problem& problem = params.problem;
  const unsigned warpgroup = warp / 4;
  const Turns<kConfig> turns(warpgroup);

  Accumulator<kConfig.keys> tSrS;               // ((2, 2), 1, keys)
  Accumulator<kConfig.dim_v> tOrO;              // ((2, 2), 1, dim_v)
  Fragment<Element, 1, kConfig.keys / 8> tSrP;  // The weights of the step before.
  const Matrix scores = matrix(tSrS, warp);
  const Matrix output = matrix(tOrO, warp);
  set_zero(tOrO);

  unsigned item = 0;  // Counts tiles of queries.
  unsigned step = 0;  // Counts tiles of keys: a step uses that item of K, and the one before of V.
  Tile tile(params, shared.queue.pop(item));
  Visit visit{};
  Softmax softmax(Rule::softmax_scale(problem));

  auto rule_of_tile = [&] {
    const Range own = tile_range(tile.work.tile * kConfig.consumers() + warpgroup, kWarpgroupRows);
    const Band& band = tile.sequence.band;
    return Rule(problem, band, band.clipped(own), kConfig.keys);
  };
  auto start_output = [&] {
    shared.v_ring.wait(step - 1);
    start_multiply_add(tOrO, tSrP, operand(shared.v[shared.v_ring.stage(step - 1)].transposed()));
  };
  auto finish_output = [&] {
    finish<0>(tOrO);
    shared.v_ring.release(step - 1);
  };
  // Starts the scores of `visit`, with the output of the step before if there is one, turns the
  // scores into weights and moves `visit` on. Returns with the output still running.
  auto weigh = [&](auto with_output, const Rule& rule, auto rescale) {
    shared.k_ring.wait(step);
    turns.take();
    start_multiply(tSrS,
                   operand(shared.q[shared.q_ring.stage(item)].view(), warpgroup * kWarpgroupRows),
                   operand(shared.k[shared.k_ring.stage(step)].view()));
    if constexpr (with_output) start_output();
    turns.pass();
    if constexpr (!kConfig.bridge && !with_output) {
      await_stores();
      shared.v_returned.arrive_as_warp();
    }
    const Site site = tile.site(visit);
    visit = tile.walk.before(visit.tile);
    finish<with_output ? 1 : 0>(tSrS);
    if constexpr (!kConfig.stages_mask) shared.k_ring.release(step);
    if (!tile.walk.has(visit)) shared.q_ring.release(item);
    rule.apply(scores, site,
               shared.mask.template adder<false>(shared.k_ring.stage(step), problem.mask, warp));
    if constexpr (kConfig.stages_mask) shared.k_ring.release(step);
    softmax.update(scores, rescale);
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, site);
  };
  auto end_step = [&] {
    tSrP = rounded<Element>(tSrS);
    ++step;
  };
  auto begin_tile = [&](auto with_output) {
    visit = tile.walk.first_or_masked();
    softmax = Softmax(Rule::softmax_scale(problem));
    if (kGeneral && problem.sinks) softmax.add_sink(problem.sinks[tile.work.head]);
    shared.q_ring.wait(item);
    weigh(with_output, rule_of_tile(), [](const auto&) {});
  };
  auto write_output = [&](Work work, Softmax finished) {
    const Tile done(params, work);
    finished.normalize(output, kGeneral ? problem.dropout.gain : 1);
    if constexpr (kConfig.bridge) {
      await_stores();
      send_rows(tOrO, shared.out[warp], params.out_map, done.query_origin(warp * kWarpRows));
    } else {
      // Each warpgroup borrows the buffer that one of V's next items will take.
      static_assert(kConfig.consumers() <= kConfig.stages && kConfig.keys >= kWarpgroupRows);
      const unsigned borrowed = step + warpgroup;
      shared.v_ring.acquire(borrowed);
      auto* rows =
          reinterpret_cast<typename Shared::OutputRows*>(&shared.v[shared.v_ring.stage(borrowed)]);
      send_rows(tOrO, rows[warp % 4], params.out_map, done.query_origin(warp * kWarpRows));
    }
    if (params.lse) {
      const int64_t first = problem.flat_head(work.batch, work.head) * problem.queries;
      finished.store_lse(params.lse + first + done.query_origin().row, output,
                         done.sequence.band.rows - done.queries.begin);
    }
    __syncwarp();  // Or the compiler takes the whole loop for divergent.
    set_zero(tOrO);
  };

  begin_tile(false_type{});
  end_step();
  while (true) {
    const Rule rule = rule_of_tile();
    CUTE_NO_UNROLL
    while (tile.walk.has(visit)) {
      // The output can be rescaled only once it has stopped running.
      Softmax::Factors factors = {1, 1};
      bool rescale = false;
      weigh(true_type{}, rule, [&](const Softmax::Factors& needed) {
        rescale = true, factors[0] = needed[0], factors[1] = needed[1];
      });
      finish_output();
      if (rescale) output.scale_rows(factors);
      end_step();
    }

    const Work work = tile.work, next = shared.queue.pop(++item);
    const Softmax finished = softmax;
    if (kConfig.bridge && !WorkQueue::is_end(next)) {
      tile = Tile(params, next);
      begin_tile(true_type{});
      finish_output();
      end_step();
      write_output(work, finished);
      continue;
    }
    start_output();
    finish_output();
    write_output(work, finished);
    if (kConfig.bridge || WorkQueue::is_end(next)) break;
    tile = Tile(params, next);
    begin_tile(false_type{});
    end_step();
  }
  await_stores();
}

template <class Element, ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void forward(const ForwardParams& params, char* shared_memory) {
  using Shared = ForwardShared<Element, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.geometry().shared_bytes, "config.h counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  specialize<kConfig.consumers()>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        if (warp == 0 && elect_one_sync()) produce_q_and_k<kConfig, kGeneral>(params, shared);
        if (warp == 1) produce_v<kConfig, kGeneral>(params, shared);
      },
      [&](unsigned warp) { consume<Element, kConfig, kGeneral>(params, shared, warp); });
}

}  // namespace cute_attn::sm90
