// Forward on wgmma. A block takes tiles of queries from the schedule until none is left.
//
// Two producer warps keep Q, K and V coming. Each consumer warpgroup owns 64 queries; in a step it
// starts Q K^T for one tile of keys and P V for the tile before, and computes the softmax while the
// second runs. The warpgroups take turns at starting, so one's softmax also hides behind the
// others' products.
#pragma once

#include "attention/score.cuh"
#include "attention/softmax.cuh"
#include "sm90/copy.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

template <class Element, ForwardConfig kConfig>
struct ForwardShared {
  static constexpr int kConsumerWarps = 4 * kConfig.consumers();
  using OutputRows = SwizzledTile<Element, kWarpRows, kConfig.dim_v>;

  SwizzledTile<Element, kConfig.queries, kConfig.dim> q[kConfig.q_stages()];
  SwizzledTile<Element, kConfig.keys, kConfig.dim> k[kConfig.stages];
  SwizzledTile<Element, kConfig.keys, kConfig.dim_v> v[kConfig.stages];
  [[no_unique_address]] array<OutputRows, kConfig.bridge ? kConsumerWarps : 0> out;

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

// A tile of queries, and the tiles of keys that it meets.
template <ForwardConfig kConfig>
struct QueryTile {
  Work work;
  Sequence sequence;
  Range queries, key_tiles;

  CUTE_DEVICE QueryTile(const Problem& problem, Work work)
      : work(work),
        sequence(problem.sequence(work.batch)),
        queries(tile_range(work.tile, kConfig.queries)),
        key_tiles(sequence.band.tiles_seen_by(queries, kConfig.keys)) {
    // Queries that see nothing still take one step, fully masked, which keeps the pipeline regular.
    key_tiles.end = greater(key_tiles.end, 1);
  }

  CUTE_DEVICE Origin query_origin(int row = 0) const {
    return {work.batch, work.head, sequence.first_query + queries.begin + row};
  }
  CUTE_DEVICE Origin key_origin(int kv_head, int tile) const {
    return {work.batch, kv_head, sequence.first_key + tile * kConfig.keys};
  }
};

// One thread: draws the work, and loads Q and K.
template <ForwardConfig kConfig, class Shared>
CUTE_DEVICE void produce_q_and_k(const ForwardParams& params, Shared& shared) {
  unsigned k_item = 0;
  for (int item = 0, index = blockIdx.x;; ++item) {
    const Work work = shared.queue.push(item, params.schedule, index);
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig> tile(params.problem, work);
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
    CUTE_NO_UNROLL
    for (int i = tile.key_tiles.begin; i < tile.key_tiles.end; ++i) {
      // Drawing late balances the blocks best; the wait for K's buffer hides its latency.
      if (i == tile.key_tiles.end - 1) index = WorkQueue::draw(params.schedule, index);
      load_item(shared.k, shared.k_ring, k_item++, params.k_map, tile.key_origin(kv_head, i));
      if (!kConfig.bridge && i == tile.key_tiles.begin) load_q();
    }
  }
}

// One warp: loads V, whose buffers come free at other times than K's.
template <ForwardConfig kConfig, class Shared>
CUTE_DEVICE void produce_v(const ForwardParams& params, Shared& shared) {
  unsigned v_item = 0;
  for (int item = 0;; ++item) {
    const Work work = shared.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig> tile(params.problem, work);
    const int kv_head = params.problem.kv_head(work.head);
    if (elect_one_sync()) {
      if constexpr (!kConfig.bridge) {
        prefetch_to_l2(shared.v[0], params.v_map, tile.key_origin(kv_head, tile.key_tiles.begin));
        shared.v_returned.wait(item);
      }
      CUTE_NO_UNROLL
      for (int i = 0; i < tile.key_tiles.size(); ++i) {
        load_item(shared.v, shared.v_ring, v_item + i, params.v_map,
                  tile.key_origin(kv_head, tile.key_tiles.begin + i));
      }
    }
    v_item += tile.key_tiles.size();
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

template <class Element, ForwardConfig kConfig, class Shared>
CUTE_DEVICE void consume(const ForwardParams& params, Shared& shared, unsigned warp) {
  using Tile = QueryTile<kConfig>;
  using Softmax = OnlineSoftmax<2>;
  const Problem& problem = params.problem;
  const unsigned warpgroup = warp / 4;
  const Turns<kConfig> turns(warpgroup);

  Accumulator<kConfig.keys> tSrS;               // ((2, 2), 1, keys)
  Accumulator<kConfig.dim_v> tOrO;              // ((2, 2), 1, dim_v)
  Fragment<Element, 1, kConfig.keys / 8> tSrP;  // The weights of the step before.
  Fragment<Element, 1, kConfig.dim / 8> tSrQ;   // If q_in_registers.
  const Matrix scores = matrix(tSrS, warp);
  const Matrix output = matrix(tOrO, warp);
  set_zero(tOrO);

  unsigned item = 0;  // Counts tiles of queries.
  unsigned step = 0;  // Counts tiles of keys: a step uses that item of K, and the one before of V.
  Tile tile(problem, shared.queue.pop(item));
  Softmax softmax(ScoreRule::softmax_scale(problem));

  auto rule_of_tile = [&] {
    const Range own = tile_range(tile.work.tile * kConfig.consumers() + warpgroup, kWarpgroupRows);
    const Band& band = tile.sequence.band;
    return ScoreRule(problem, band, tile.queries.begin, band.clipped(own), kConfig.keys);
  };
  auto await_queries = [&] {
    shared.q_ring.wait(item);
    if constexpr (kConfig.q_in_registers) {
      tSrQ = load_rows(shared.q[0].view(), warp * kWarpRows);
      shared.q_ring.release(item);
    }
  };
  auto start_scores = [&] {
    const auto k = operand(shared.k[shared.k_ring.stage(step)].view());
    if constexpr (kConfig.q_in_registers) {
      start_multiply(tSrS, tSrQ, k);
    } else {
      auto& sQ = shared.q[shared.q_ring.stage(item)];
      start_multiply(tSrS, operand(sQ.view(), warpgroup * kWarpgroupRows), k);
    }
  };
  auto start_output = [&] {
    shared.v_ring.wait(step - 1);
    start_multiply_add(tOrO, tSrP, operand(shared.v[shared.v_ring.stage(step - 1)].transposed()));
  };
  auto finish_output = [&] {
    finish<0>(tOrO);
    shared.v_ring.release(step - 1);
  };
  // Starts this step's scores, with the output of the step before if there is one, and turns the
  // scores into weights. Returns with the output still running.
  auto weigh = [&](auto with_output, const ScoreRule& rule, int key_tile, auto rescale) {
    shared.k_ring.wait(step);
    turns.take();
    start_scores();
    if constexpr (with_output) start_output();
    turns.pass();
    if constexpr (!kConfig.bridge && !with_output) {
      await_stores();
      shared.v_returned.arrive_as_warp();
    }
    finish<with_output ? 1 : 0>(tSrS);
    shared.k_ring.release(step);
    if (!kConfig.q_in_registers && key_tile == tile.key_tiles.end - 1) shared.q_ring.release(item);
    rule.apply(scores, key_tile);
    softmax.update(scores, rescale);
    pin(tSrS);
  };
  auto end_step = [&] {
    tSrP = rounded<Element>(tSrS);
    ++step;
  };
  auto begin_tile = [&](auto with_output) {
    softmax = Softmax(ScoreRule::softmax_scale(problem));
    await_queries();
    weigh(with_output, rule_of_tile(), tile.key_tiles.begin, [](const auto&) {});
  };
  auto write_output = [&](Work work, Softmax finished) {
    const Tile done(problem, work);
    finished.normalize(output);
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
    __syncwarp();
    set_zero(tOrO);
  };

  begin_tile(false_type{});
  end_step();
  while (true) {
    const ScoreRule rule = rule_of_tile();
    CUTE_NO_UNROLL
    for (int key_tile = tile.key_tiles.begin + 1; key_tile < tile.key_tiles.end; ++key_tile) {
      // The output can be rescaled only once it has stopped running.
      Softmax::Factors factors = {1, 1};
      bool rescale = false;
      weigh(true_type{}, rule, key_tile, [&](const Softmax::Factors& needed) {
        rescale = true, factors[0] = needed[0], factors[1] = needed[1];
      });
      finish_output();
      if (rescale) output.scale_rows(factors);
      end_step();
    }

    const Work work = tile.work, next = shared.queue.pop(++item);
    const Softmax finished = softmax;
    if (kConfig.bridge && !WorkQueue::is_end(next)) {
      tile = Tile(problem, next);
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
    tile = Tile(problem, next);
    begin_tile(false_type{});
    end_step();
  }
  await_stores();
}

template <class Element, ForwardConfig kConfig>
CUTE_DEVICE void forward(const ForwardParams& params, char* shared_memory) {
  using Shared = ForwardShared<Element, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.geometry().shared_bytes, "config.h counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  specialize<kConfig.consumers()>(
      [&] { shared.init(); },
      [&](unsigned warp) {
        if (warp == 0 && elect_one_sync()) produce_q_and_k<kConfig>(params, shared);
        if (warp == 1) produce_v<kConfig>(params, shared);
      },
      [&](unsigned warp) { consume<Element, kConfig>(params, shared, warp); });
}

}  // namespace cute_attn::sm90
