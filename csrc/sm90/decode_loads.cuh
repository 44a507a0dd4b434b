// The loads of the decoding kernels on wgmma.
//
// Two producer warps fill each of two rings, half a tile each. They have TMA fetch a box from each
// page, and gather rows by cp.async instead where a tile is not all needed or pages are no multiple
// of 16 rows. Once an FP8 cache has landed, they widen it or transpose its V. Consumers gather
// their own queries, because GQA packing differs from sequence to sequence.
#pragma once

#include "schedule/decode.cuh"
#include "sm90/copy.cuh"
#include "sm90/decode_loads.h"
#include "sm90/fp8_tiles.cuh"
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

// The compiler must know that all lanes take the same branches in a walk; see `uniform`.
CUTE_DEVICE DecodeWork as_uniform(DecodeWork work) {
  for (int* field : {&work.tiles.begin, &work.tiles.end, &work.queries.length, &work.keys.length,
                     &work.first_query, &work.log_rows}) {
    *field = uniform(*field);
  }
  return work;
}

// What the loads need in shared memory beside their rings.
struct DecodeLoads {
  DecodeQueue queue;
  Barrier landed[4][2];  // Each producer warp waits for its boxes of FP8 on two, in turn.

  CUTE_DEVICE void init() {
    queue.init();
    for (auto& of_warp : landed) of_warp[0].init(1), of_warp[1].init(1);
  }
};

// One producer warp's half of each tile in a ring.
template <auto kConfig, bool kGeneral, class Buffer>
class SideLoader {
  using Tile = DecodeTile<kConfig, kGeneral>;
  static constexpr int kRows = kConfig.keys / 2;
  static constexpr int kElementBytes = sizeof(typename Buffer::Element);
  static constexpr bool kCanWiden = kElementBytes == kHalfBytes;
  static constexpr bool kTransposes = requires { &Buffer::by_channel; };

 public:
  CUTE_DEVICE SideLoader(const TmaDecodeParams& params, Buffer* buffers, Ring<kConfig.stages>& ring,
                         Barrier* landed, unsigned warp)
      : params_(params),
        buffers_(buffers),
        ring_(ring),
        landed_(landed),
        side_(params.sides[warp % 2]),
        first_row_(warp / 2 * kRows) {
    if (params.box_rows && elect_one_sync()) prefetch_map(side_.map);
  }

  CUTE_DEVICE void load(const Tile& tile, bool is_read_once) {
    prefetch_block_table(tile);
    // A tile that needs this warp again is handed over once the next is on its way, unless that
    // one's buffer may come free only when this one is needed.
    constexpr bool kRunsAhead = kConfig.stages > 2;
    bool is_landing = false;
    CUTE_NO_UNROLL
    for (Visit visit = tile.first_step(); tile.walk.has(visit) || is_landing;) {
      const unsigned landing = step_ - 1;
      bool lands = false;
      if (tile.walk.has(visit) && (kRunsAhead || !is_landing)) {
        const int first = visit.tile * kConfig.keys + first_row_;
        const Range needed = tile.needed_keys();
        const bool gathers =
            !params_.box_rows || first < needed.begin || needed.end < first + kRows;
        gathers ? gather(tile, first - first_row_) : load_boxes(tile, first, is_read_once);
        lands = gathers || converts();
        visit = tile.walk.after(visit), ++step_;
      }
      cp_async_fence();
      if (is_landing) hand_over(landing);
      is_landing = lands;
    }
  }

 private:
  // Without this, the first step in each sector of the block table would wait for it.
  CUTE_DEVICE void prefetch_block_table(const Tile& tile) const {
    const Lengths& lengths = params_.problem.key_lengths;
    if (!lengths.pages) return;
    const Span& keys = tile.work.keys;
    const int last = min(tile.walk.tiles().end * kConfig.keys, keys.length) - 1;
    const int page = lengths.page_size.quotient(max(last, 0)) - 8 * int(lane_index());
    prefetch_to_l1(lengths.pages + keys.entry * lengths.pages_stride + max(page, 0));
  }

  CUTE_DEVICE void load_boxes(const Tile& tile, int first_key, bool is_read_once) {
    const Span& keys = tile.work.keys;
    const int down = lane_index() * params_.box_rows;
    const auto [entry, row] =
        params_.problem.key_lengths.place(keys.entry, keys.first_row + first_key + down % kRows);
    const Origin at{entry, tile.work.kv_head, row};
    const auto hint =
        is_read_once ? TMA::CacheHintSm90::EVICT_FIRST : TMA::CacheHintSm90::EVICT_NORMAL;
    Barrier& full = ring_.acquire(step_);
    if (converts()) {
      constexpr int kRowBytes = round_up(Buffer::kColumns, Buffer::kPanelBytes);
      if (down == 0) landed(step_).arrive_expecting(kRows * kRowBytes);
      __syncwarp();
      if (down < kRows)
        load_async<kElementBytes>(buffer(step_), side_.map, at, landed(step_).address(),
                                  first_row_ + down, hint);
    } else if (down < kRows) {
      const int bytes = sizeof(Buffer) / kConfig.keys * params_.box_rows;
      load_async(buffer(step_), side_.map, at, full.arrive_expecting(bytes), first_row_ + down,
                 hint);
    } else {
      full.arrive();
    }
    __syncwarp();
  }

  // `first_key` is that of the whole tile.
  CUTE_DEVICE void gather(const Tile& tile, int first_key) {
    auto row_of = [&]<class Stored>(Stored, int row) {
      return tile.template key_row<Stored>(params_.problem, side_.operand, first_key + row);
    };
    if constexpr (kCanWiden) {
      if (converts()) return gather_narrow([&](int row) { return row_of(uint8_t{}, row); });
    }
    ring_.acquire(step_);
    if constexpr (kTransposes) landed(step_).arrive_as_warp();
    gather_async<kRows>(buffer(step_), first_row_, side_.columns,
                        [&](int row) { return row_of(typename Buffer::Element{}, row); });
  }

  template <class Find>
  CUTE_DEVICE void gather_narrow(Find find) {
    uint64_t starts[kRows / 32];
    CUTE_UNROLL
    for (int i = 0; i < kRows / 32; ++i)
      starts[i] = uint64_t(find(first_row_ + 32 * i + lane_index()));
    ring_.acquire(step_);
    landed(step_).arrive_as_warp();
    fp8_rows(step_).load_async(side_.columns, [&](int down, int row) {
      return reinterpret_cast<uint8_t*>(__shfl_sync(kWholeWarp, starts[down / 32], row % 32));
    });
  }

  // The fence that wgmma needs after cp.async would cost a consumer far more than it does here.
  CUTE_DEVICE void hand_over(unsigned step) {
    cp_async_wait<1>();
    if (converts()) {
      landed(step).wait(step / 2);
      if constexpr (kCanWiden) fp8_rows(step).widen();
      if constexpr (kTransposes) buffer(step).template transpose<kRows>(first_row_);
    }
    publish_to_async();
    ring_.full(step).arrive();
  }

  CUTE_DEVICE bool converts() const {
    return kCanWiden ? params_.problem.dtypes.has_fp8_cache() : kTransposes;
  }
  CUTE_DEVICE Barrier& landed(unsigned step) const { return landed_[step % 2]; }
  CUTE_DEVICE Buffer& buffer(unsigned step) const { return buffers_[ring_.stage(step)]; }
  CUTE_DEVICE auto fp8_rows(unsigned step) const {
    return Fp8Rows<32, kRows, Buffer>(buffer(step), not_hoisted(lane_index()), first_row_);
  }

  const TmaDecodeParams& params_;
  Buffer* buffers_;
  Ring<kConfig.stages>& ring_;
  Barrier* landed_;
  const KeySide& side_;
  const int first_row_;
  unsigned step_ = 0;
};

// A producer warp runs this. Warp 0 also draws the work.
template <auto kConfig, bool kGeneral, class Buffer>
CUTE_DEVICE void load_side(const TmaDecodeParams& params, DecodeLoads& loads, Buffer* buffers,
                           Ring<kConfig.stages>& ring, unsigned warp) {
  SideLoader<kConfig, kGeneral, Buffer> loader(params, buffers, ring, loads.landed[warp], warp);
  DecodeQueue& queue = loads.queue;
  int index = 0;
  for (unsigned item = 0;; ++item) {
    if (warp == 0 && elect_one_sync()) queue.push(params, kConfig.keys, item, index);
    __syncwarp();
    const DecodeWork& work = queue.pop(item);
    if (is_end(work)) return;
    loader.load({params, as_uniform(work)}, uniform(work.is_read_once));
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

}  // namespace cute_attn::sm90
