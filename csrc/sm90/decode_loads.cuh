// The loads of the decoding kernels on wgmma.
//
// Two producer warps fill each of two rings, half a tile each. They have TMA fetch a box from each
// page. They gather rows by cp.async instead where a tile is not all needed, where pages are no
// multiple of 16 rows, and from an FP8 cache, which they then widen. Consumers gather their own
// queries, because GQA packing differs from sequence to sequence.
#pragma once

#include "schedule/decode.cuh"
#include "sm90/copy.cuh"
#include "sm90/decode_loads.h"
#include "tile/fp8.cuh"

namespace cute_attn::sm90 {

constexpr int kDecodeConsumers = 2;
constexpr int kLoadingThreads = 64;  // So many arrive for each tile of keys.

// Passes a block's work tiles to all of its warps. One stays in its slot until the next but one is
// taken, so that an epilogue can read it there and need not hold it in registers.
class DecodeQueue {
 public:
  CUTE_DEVICE void init() { ring_.init(1, (1 + kDecodeConsumers) * kWarpgroupThreads); }

  // One thread calls this. Work is drawn as late as this, because that balances the blocks best.
  CUTE_DEVICE void push(const DecodeParams& params, int tile_keys, unsigned item, int& index) {
    if (WorkQueues* queues = params.list.queues) {
      index = item == 0 ? dealt_from(*queues) : -1;
      if (index < 0) index = draw_from(*queues);
    } else {
      const Schedule& schedule = params.schedule;
      index = item == 0 ? WorkQueue::first(schedule) : WorkQueue::draw(schedule, index);
      if (index >= schedule.size()) index = -1;
    }
    const DecodeWork work = index < 0 ? DecodeWork{-1} : params.work_at(index, tile_keys);
    Barrier& full = ring_.acquire(item);
    slots_[ring_.stage(item)] = work;
    full.arrive();
  }

  CUTE_DEVICE const DecodeWork& pop(unsigned item) {
    if (item >= 2) ring_.release_as_lanes(item - 2);
    ring_.wait(item);
    return slots_[ring_.stage(item)];
  }

 private:
  DecodeWork slots_[4];
  Ring<4> ring_;
};

CUTE_DEVICE bool is_end(const DecodeWork& work) { return uniform(work.is_end()); }

// The compiler must know that a walk's bounds are the same in all lanes; see `uniform`.
CUTE_DEVICE DecodeWork with_uniform_walk(DecodeWork work) {
  work.tiles = {uniform(work.tiles.begin), uniform(work.tiles.end)};
  return work;
}

// A producer warp runs this. Warp 0 also draws the work.
template <auto kConfig, bool kGeneral, class Buffer>
CUTE_DEVICE void load_side(const TmaDecodeParams& params, DecodeQueue& queue, Buffer* buffers,
                           Ring<kConfig.stages>& ring, unsigned warp) {
  constexpr int kRows = kConfig.keys / 2;
  const Problem& problem = params.problem;
  const Lengths& lengths = problem.key_lengths;
  const KeySide& side = params.sides[warp % 2];
  const int first_row = warp / 2 * kRows;
  auto fp8_rows = [&](unsigned step) {
    return Fp8Rows<32, kRows, Buffer>(buffers[ring.stage(step)], not_hoisted(lane_index()),
                                      first_row);
  };
  if (params.box_rows && elect_one_sync()) prefetch_map(side.map);

  int index = 0;
  for (unsigned item = 0, step = 0;; ++item) {
    if (warp == 0 && elect_one_sync()) queue.push(params, kConfig.keys, item, index);
    __syncwarp();
    const DecodeWork& work = queue.pop(item);
    if (is_end(work)) return;
    const DecodeTile<kConfig, kGeneral> tile(params, with_uniform_walk(work));
    const Span& keys = tile.work.keys;
    if (lengths.pages) {
      // Without this prefetch, the first step in each sector of the block table would wait for it.
      const int last = min(tile.walk.tiles().end * kConfig.keys, keys.length) - 1;
      const int page = lengths.page_size.quotient(max(last, 0)) - 8 * int(lane_index());
      prefetch_to_l1(lengths.pages + keys.entry * lengths.pages_stride + max(page, 0));
    }
    auto rows_of = [&]<class Stored>(Stored, Visit visit) {
      return [&, visit](int row) {
        return tile.template key_row<Stored>(problem, side.operand,
                                             visit.tile * kConfig.keys + row);
      };
    };

    Visit visit = tile.walk.first();
    if (problem.dtypes.has_fp8_cache()) {
      // A tile is widened while the next is on its way.
      CUTE_NO_UNROLL
      for (bool has_landing = false; has_landing || tile.walk.has(visit);) {
        const bool loads = tile.walk.has(visit);
        if (loads) {
          uint64_t starts[kRows / 32];
          CUTE_UNROLL
          for (int i = 0; i < kRows / 32; ++i)
            starts[i] = uint64_t(rows_of(uint8_t{}, visit)(first_row + 32 * i + lane_index()));
          ring.acquire(step + has_landing);
          fp8_rows(step + has_landing).load_async(side.columns, [&](int down, int row) {
            return reinterpret_cast<uint8_t*>(__shfl_sync(kWholeWarp, starts[down / 32], row % 32));
          });
          visit = tile.walk.before(visit.tile);
        }
        cp_async_fence();
        if (has_landing) {
          cp_async_wait<1>();
          fp8_rows(step).widen();
          ring.full(step++).arrive();
        }
        has_landing = loads;
      }
      continue;
    }

    const auto hint =
        work.is_read_once ? TMA::CacheHintSm90::EVICT_FIRST : TMA::CacheHintSm90::EVICT_NORMAL;
    CUTE_NO_UNROLL
    for (; tile.walk.has(visit); visit = tile.walk.before(visit.tile), ++step) {
      Buffer& buffer = buffers[ring.stage(step)];
      const int first_key = visit.tile * kConfig.keys + first_row;
      const Range needed = tile.needed_keys();
      if (params.box_rows && needed.begin <= first_key && first_key + kRows <= needed.end) {
        const int down = lane_index() * params.box_rows;
        const auto [entry, row] =
            lengths.place(keys.entry, keys.first_row + first_key + down % kRows);
        Barrier& full = ring.acquire(step);
        if (down < kRows) {
          uint64_t* barrier =
              full.arrive_expecting(sizeof(Buffer) / kConfig.keys * params.box_rows);
          load_async(buffer, side.map, {entry, tile.work.kv_head, row}, barrier, first_row + down,
                     hint);
        } else {
          full.arrive();
        }
      } else {
        Barrier& full = ring.acquire(step);
        gather_async<kRows>(buffer, first_row, side.columns,
                            rows_of(typename Buffer::Element{}, visit));
        full.arrive_after_copies();
      }
      __syncwarp();
    }
  }
}

// A consumer warp starts loading its rows of a tile of queries, from `first_column` of Q on.
template <class Tile, class Buffer>
CUTE_DEVICE void load_queries_async(const DecodeParams& params, const DecodeWork& work,
                                    Buffer& buffer, int first_row, int first_column = 0) {
  using Query = typename Buffer::Element;
  gather_async<kWarpRows>(buffer, first_row, params.problem.dim - first_column, [&](int row) {
    const Tile tile(params, work, row);
    return row < tile.live_rows() ? tile.template query_row<Query>(params.q, row) + first_column
                                  : nullptr;
  });
}

CUTE_DEVICE void await_queries() {
  cp_async_wait<0>();
  publish_to_async();
}

// The tile may have come by cp.async, which wgmma sees only after a fence.
template <int kStages>
CUTE_DEVICE void await_keys(Ring<kStages>& ring, unsigned step) {
  ring.wait(step);
  cutlass::arch::fence_view_async_shared();
}

}  // namespace cute_attn::sm90
