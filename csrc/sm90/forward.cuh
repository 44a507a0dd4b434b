// Forward on wgmma. A block takes tiles of queries from the schedule until none is left.
//
// Producer warps keep Q, K and V coming. Each consumer warpgroup owns 64 queries; in a step it
// starts Q K^T for one tile of keys and P V for the tile before, and computes the softmax while the
// second runs. The warpgroups take ping_pong at starting, so one's softmax also hides behind the
// others' products. Without `overlaps_softmax`, a step is plainly Q K^T, softmax, P V. Queries that
// see nothing still take one step, fully masked, which keeps the pipeline regular.
#pragma once

#include "attention/dropout.cuh"
#include "attention/score.cuh"
#include "schedule/decode_epilogue.cuh"
#include "sm90/forward_loads.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

template <class Types, ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void consume(const ForwardParams& params, Shared& shared, unsigned warp) {
  using Tile = QueryTile<kConfig.geometry(), kGeneral>;
  using Rule = ScoreRule<typename Types::Query, kGeneral, false>;
  using Softmax = OnlineSoftmax<2>;
  const Problem& problem = params.problem;
  const unsigned warpgroup = warp / 4;
  const int first_row = warp * kWarpRows;
  const PingPong<kConfig.consumers()> ping_pong(warpgroup);

  Accumulator<kConfig.keys> tSrS;                                // ((2, 2), 1, keys)
  Accumulator<kConfig.dim_v> tOrO;                               // ((2, 2), 1, dim_v)
  Fragment<typename Types::KeyValue, 1, kConfig.keys / 8> tSrP;  // The weights of the step before.
  const Matrix scores = matrix(tSrS, warp);
  const Matrix output = matrix(tOrO, warp);
  set_zero(tOrO);

  unsigned item = 0;  // Counts tiles of queries.
  unsigned step = 0;  // Counts tiles of keys: a step uses that item of K, and the one before of V.
  Work work = shared.queue.pop(item);
  Tile tile(params, work, first_row);
  Visit visit{};
  Softmax softmax(Rule::softmax_scale(problem));

  auto rule_of_tile = [&] {
    const Range own =
        kConfig.decodes ? tile_range(warp, kWarpRows) : tile_range(warpgroup, kWarpgroupRows);
    return Rule(problem, tile.sequence.band, tile.queries(own), kConfig.keys);
  };
  auto await_keys = [&](auto& ring, unsigned index) {
    ring.wait(index);
    if constexpr (kConfig.decodes) cutlass::arch::fence_view_async_shared();
  };
  auto start_output = [&] {
    await_keys(shared.v_ring, step - 1);
    start_multiply_add(tOrO, tSrP, operand(shared.v[shared.v_ring.stage(step - 1)].transposed()));
  };
  auto finish_output = [&] {
    finish<0>(tOrO);
    shared.v_ring.release(step - 1);
  };
  // Starts the scores of `visit`, with the output of the step before if there is one, ping_pong the
  // scores into weights and moves `visit` on. Returns with the output still running.
  auto weigh = [&](auto with_output, const Rule& rule, auto rescale) {
    await_keys(shared.k_ring, step);
    if constexpr (kConfig.overlaps_softmax) ping_pong.take();
    start_multiply(tSrS,
                   operand(shared.q[shared.q_ring.stage(item)].view(), warpgroup * kWarpgroupRows),
                   operand(shared.k[shared.k_ring.stage(step)].view()));
    if constexpr (with_output) start_output();
    if constexpr (kConfig.overlaps_softmax) ping_pong.pass();
    if constexpr (kConfig.borrows_v() && !with_output) {
      await_stores();
      shared.v_returned.arrive_as_warp();
    }
    const TileCoord coord = tile.coord(visit);
    visit = tile.step_after(visit);
    finish<with_output ? 1 : 0>(tSrS);
    if constexpr (!kConfig.mask_in_shared) shared.k_ring.release(step);
    if (!tile.walk.has(visit)) shared.q_ring.release(item);
    rule.apply(scores, coord,
               shared.mask.template adder<false>(shared.k_ring.stage(step), problem.mask, warp));
    if constexpr (kConfig.mask_in_shared) shared.k_ring.release(step);
    softmax.update(scores, rescale);
    if constexpr (kGeneral) drop_weights(scores, problem.dropout, coord);
    pin(tSrS);  // Or the wait for the output moves up among the exponentials.
  };
  auto end_step = [&] {
    tSrP = rounded<typename Types::KeyValue>(tSrS);
    ++step;
  };
  auto begin_tile = [&](auto with_output) {
    visit = tile.first_step();
    softmax = Softmax(Rule::softmax_scale(problem));
    if (tile.has_sink(problem)) softmax.add_sink(problem.sinks[tile.head]);
    shared.q_ring.wait(item);
    weigh(with_output, rule_of_tile(), [](const auto&) {});
  };
  auto output_rows = [&]() -> typename Shared::OutputRows& {
    if constexpr (!kConfig.borrows_v()) {
      await_stores();
      return shared.out[warp];
    } else {
      // Each warpgroup borrows the buffer that one of V's next items will take.
      static_assert(kConfig.consumers() <= kConfig.stages && kConfig.keys >= kWarpgroupRows);
      const unsigned borrowed = step + warpgroup;
      shared.v_ring.acquire(borrowed);
      auto& buffer = shared.v[shared.v_ring.stage(borrowed)];
      return reinterpret_cast<typename Shared::OutputRows*>(&buffer)[warp % 4];
    }
  };
  auto write_output = [&](Work finished_work, Softmax finished) {
    const Tile done(params, finished_work, first_row);
    finished.normalize(output, kGeneral ? problem.dropout.gain : 1);
    if constexpr (kConfig.decodes) {
      decode_epilogue<typename Types::Output>(params, done, finished, output);
    } else {
      const Origin at = query_origin(done, first_row);
      if (kConfig.stores_contiguously && params.splits_sectors) {
        store_adjacent_rows_async(tOrO, output_rows(),
                                  params.out.row<typename Types::Output>(at.batch, at.head, at.row),
                                  min(done.live_rows() - first_row, kWarpRows), problem.dim_v);
      } else {
        store_rows_async(tOrO, output_rows(), params.out_map, at);
      }
      if (params.lse)
        finished.store_lse(params.lse + done.first_index(problem), output, done.live_rows());
    }
    __syncwarp();  // Or the compiler takes the whole loop for divergent.
    set_zero(tOrO);
  };

  if constexpr (!kConfig.overlaps_softmax) {
    auto add_output = [&] { end_step(), start_output(), finish_output(); };
    for (; !WorkQueue::is_end(work); work = shared.queue.pop(++item)) {
      tile = Tile(params, work, first_row);
      begin_tile(false_type{});
      set_zero(tOrO);
      add_output();
      const Rule rule = rule_of_tile();
      CUTE_NO_UNROLL
      while (tile.walk.has(visit)) {
        weigh(false_type{}, rule,
              [&](const Softmax::Factors& factors) { output.scale_rows(factors); });
        add_output();
      }
      write_output(work, softmax);
    }
    return await_stores();
  }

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
      end_step();  // Before the branch, so that the roundings mingle with the exponentials.
      if (rescale) output.scale_rows(factors);
    }

    const Work last = work;
    work = shared.queue.pop(++item);
    const Softmax finished = softmax;
    if (kConfig.overlaps_tiles && !WorkQueue::is_end(work)) {
      tile = Tile(params, work, first_row);
      begin_tile(true_type{});
      finish_output();
      end_step();
      write_output(last, finished);
      continue;
    }
    start_output();
    finish_output();
    write_output(last, finished);
    if (kConfig.overlaps_tiles || WorkQueue::is_end(work)) break;
    tile = Tile(params, work, first_row);
    begin_tile(false_type{});
    end_step();
  }
  await_stores();
}

template <class Types, ForwardConfig kConfig, bool kGeneral>
CUTE_DEVICE void forward(const ForwardParams& params, char* shared_memory) {
  using Shared = ForwardShared<Types, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.geometry().shared_bytes, "config.h counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (kConfig.decodes && warp_index() == 1 && lane_index() < 3) {
    prefetch_map(lane_index() == 0   ? params.k_map
                 : lane_index() == 1 ? params.v_map
                                     : params.q_map);
  }

  specialize<kConfig.consumers(), kConfig.producer_registers(kGeneral)>(
      [&] { shared.init(); },
      [&](unsigned warp) { produce_forward<kConfig, kGeneral>(params, shared, warp); },
      [&](unsigned warp) { consume<Types, kConfig, kGeneral>(params, shared, warp); });
}

}  // namespace cute_attn::sm90
