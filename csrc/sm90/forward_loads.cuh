// The forward's buffers, and the producer warps that fill them.
#pragma once

#include "sm90/forward.h"
#include "sm90/mask_tiles.cuh"

namespace cute_attn::sm90 {

template <class Types, ForwardConfig kConfig>
struct ForwardShared {
  static constexpr int kConsumerWarps = 4 * kConfig.consumers();
  using Query = typename Types::Query;
  using KeyValue = typename Types::KeyValue;
  using OutputRows = SwizzledTile<typename Types::Output, kWarpRows, kConfig.dim_v>;

  SwizzledTile<Query, kConfig.queries, kConfig.dim> q[kConfig.q_stages];
  SwizzledTile<KeyValue, kConfig.keys, kConfig.dim> k[kConfig.stages];
  SwizzledTile<KeyValue, kConfig.keys, kConfig.dim_v> v[kConfig.stages];
  array<OutputRows, kConfig.has_output_buffer() ? kConsumerWarps : 0> out;
  MaskTiles<Query, kConfig> mask;

  Ring<kConfig.q_stages> q_ring;
  Ring<kConfig.stages> k_ring, v_ring;
  Barrier v_returned;  // Without `overlaps_tiles`, it signals that the output has left V's buffers.
  WorkQueue queue;

  CUTE_DEVICE void init() {
    q_ring.init(1, kConsumerWarps);
    k_ring.init(kConfig.decodes ? 32 : 1, kConsumerWarps);
    v_ring.init(kConfig.decodes ? 32 : 1, kConsumerWarps);
    v_returned.init(kConsumerWarps);
    queue.init(kConsumerWarps + (kConfig.decodes ? 2 : 1));
  }
};

template <class Tile>
CUTE_DEVICE Origin query_origin(const Tile& tile, int row = 0) {
  return origin_in(tile.sequence.queries, tile.head, tile.first_query + row);
}

template <class Tile>
CUTE_DEVICE Origin key_origin(const Tile& tile, Visit visit) {
  return origin_in(tile.sequence.keys, tile.kv_head, tile.coord(visit).first_key);
}

// One thread draws the work tiles, and loads Q and K.
template <ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void produce_q_and_k(const ForwardParams& params, Shared& shared) {
  unsigned step = 0;
  for (int item = 0, index = WorkQueue::first(params.schedule);; ++item) {
    const Work work = shared.queue.push(
        item, WorkQueue::work_at<QueryTile<kConfig, kGeneral>::kRagged>(params.schedule, index));
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, kGeneral> tile(params, work);
    auto load_q = [&] {
      load_item(shared.q, shared.q_ring, item, params.q_map, query_origin(tile));
    };

    // Without `overlaps_tiles`, Q has one buffer, which comes free a step later than K's next.
    if constexpr (kConfig.overlaps_tiles) load_q();
    const unsigned first_step = step;
    CUTE_NO_UNROLL
    for (Visit visit = tile.first_step(); tile.walk.has(visit); ++step) {
      const Origin origin = key_origin(tile, visit);
      const TileCoord coord = tile.coord(visit);
      visit = tile.step_after(visit);
      // Drawing late balances the blocks best; the wait for K's buffer hides its latency.
      if (!tile.walk.has(visit)) index = WorkQueue::draw(params.schedule, index);
      const Mask& mask = params.problem.mask;
      const unsigned stage = shared.k_ring.stage(step);
      uint64_t* barrier = shared.k_ring.acquire(step).arrive_expecting(
          sizeof(shared.k[0]) + shared.mask.bytes(mask, coord));
      load_async(shared.k[stage], params.k_map, origin, barrier);
      shared.mask.load(stage, mask, params.mask_map, coord, barrier);
      if (!kConfig.overlaps_tiles && step == first_step) load_q();
    }
  }
}

// One warp loads V, because its buffers come free at other times than K's.
template <ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void produce_v(const ForwardParams& params, Shared& shared) {
  unsigned step = 0;
  for (int item = 0;; ++item) {
    const Work work = shared.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, kGeneral> tile(params, work);
    Visit visit = tile.first_step();
    if constexpr (!kConfig.overlaps_tiles) shared.v_returned.wait(item);
    CUTE_NO_UNROLL
    for (; tile.walk.has(visit); visit = tile.step_after(visit), ++step) {
      if (elect_one_sync()) {
        load_item(shared.v, shared.v_ring, step, params.v_map, key_origin(tile, visit));
      }
      __syncwarp();
    }
  }
}

// In a decoding variant, one thread draws the work tiles and loads Q, whose box has several heads.
template <ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void produce_packed_q(const ForwardParams& params, Shared& shared) {
  for (int item = 0, index = WorkQueue::first(params.schedule);;
       ++item, index = WorkQueue::draw(params.schedule, index)) {
    const Work work = shared.queue.push(item, WorkQueue::work_at<false>(params.schedule, index));
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, kGeneral> tile(params, work);
    load_item(shared.q, shared.q_ring, item, params.q_map, query_origin(tile));
  }
}

// In a decoding variant, one warp loads K and another V. Each lane has TMA fetch one box from
// whatever page it is on. Rows are gathered by cp.async where a page is no multiple of 16 rows, and
// in the tile where a cache's contents end.
template <ForwardConfig kConfig, bool kGeneral, bool kValues, class Shared>
CUTE_DEVICE void produce_from_cache(const ForwardParams& params, Shared& shared) {
  const Problem& problem = params.problem;
  const Lengths& lengths = problem.key_lengths;
  const TensorMap& map = kValues ? params.v_map : params.k_map;
  auto& buffers = kValues ? shared.v : shared.k;
  auto& ring = kValues ? shared.v_ring : shared.k_ring;
  const int box_rows = rows_of_key_box(lengths, kConfig.keys), first_row = lane_index() * box_rows;
  const bool has_boxes = !lengths.pages || lengths.page_size % kWarpRows == 0;
  const bool is_read_once = params.gqa.packs == 1 && problem.queries <= kConfig.queries;
  const auto hint =
      is_read_once ? TMA::CacheHintSm90::EVICT_FIRST : TMA::CacheHintSm90::EVICT_NORMAL;
  unsigned step = 0;
  for (int item = 0;; ++item) {
    const Work work = shared.queue.pop(item);
    if (WorkQueue::is_end(work)) return;
    const QueryTile<kConfig, kGeneral> tile(params, work);
    const int keys = tile.sequence.band.columns;
    if (lengths.pages) {
      // Without this prefetch, the first step in each sector of the block table would wait for it.
      const int last = min(tile.walk.tiles().end * kConfig.keys, keys) - 1;
      const int page = lengths.page_size.quotient(max(last, 0)) - 8 * int(lane_index());
      prefetch_to_l1(lengths.pages + work.batch * lengths.pages_stride + max(page, 0));
    }
    CUTE_NO_UNROLL
    for (Visit visit = tile.first_step(); tile.walk.has(visit);
         visit = tile.step_after(visit), ++step) {
      const Range rows = tile_range(visit.tile, kConfig.keys);
      if (has_boxes && rows.end <= keys) {
        const auto [entry, row] = lengths.place(work.batch, rows.begin + first_row % kConfig.keys);
        Barrier& full = ring.acquire(step);
        if (first_row < kConfig.keys) {
          uint64_t* barrier = full.arrive_expecting(sizeof(buffers[0]) / kConfig.keys * box_rows);
          load_async(buffers[ring.stage(step)], map, {entry, tile.kv_head, row}, barrier, first_row,
                     hint);
        } else {
          full.arrive();
        }
      } else {
        gather_item(buffers, ring, step, kValues ? problem.dim_v : problem.dim, [&](int row) {
          return tile.template key_row<typename Shared::KeyValue>(
              problem, kValues ? params.v : params.k, rows.begin + row);
        });
      }
      __syncwarp();
    }
  }
}

template <ForwardConfig kConfig, bool kGeneral, class Shared>
CUTE_DEVICE void produce_forward(const ForwardParams& params, Shared& shared, unsigned warp) {
  if constexpr (kConfig.decodes) {
    if (warp == 0 && elect_one_sync()) produce_packed_q<kConfig, kGeneral>(params, shared);
    if (warp == 1) produce_from_cache<kConfig, kGeneral, true>(params, shared);
    if (warp == 2) produce_from_cache<kConfig, kGeneral, false>(params, shared);
  } else {
    if (warp == 0 && elect_one_sync()) produce_q_and_k<kConfig, kGeneral>(params, shared);
    if (warp == 1) produce_v<kConfig, kGeneral>(params, shared);
  }
}

}  // namespace cute_attn::sm90
