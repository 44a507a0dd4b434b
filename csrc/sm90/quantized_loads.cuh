// The 8-bit forward's buffers, and the producer that fills them.
#pragma once

#include "attention/promotion.cuh"
#include "schedule/int8_scores.cuh"
#include "sm90/forward_loads.cuh"
#include "sm90/quantized_forward.h"

namespace cute_attn::sm90 {

// An integer that is added to the bits of kValue gives the bits of their sum as a float. So if int8
// products start from that value, they need no conversion, which would be a fifth of the softmax.
// One product of this tile with itself fills the accumulators, at no cost in instructions.
template <int kRows>
struct Int8Bias : SwizzledTile<bf16, kRows, 16> {
  static constexpr float kValue = 0x1.8p23f;  // A product stays within 2^22 up to head dim 256.

  // The whole block calls this. Each half of a row has the same values, so the swizzle is no
  // matter.
  CUTE_DEVICE void fill() {
    constexpr float kHalfRow[kVector<bf16>] = {2048, 1024, 1024};
    static_assert(2 * (2048 * 2048 + 2 * 1024 * 1024) == kValue,
                  "it is the sum of a row's squares");
    if (threadIdx.x < 2 * kRows) {
      CUTE_UNROLL
      for (int i = 0; i < kVector<bf16>; ++i)
        this->data[threadIdx.x * kVector<bf16> + i] = bf16(kHalfRow[i]);
    }
    publish_to_async();
  }
};

// A block's part of a work tile; see TailSplit. It travels through the queue as a Work.
struct WorkPart {
  static constexpr int kTileBits = 24;

  Work work;
  unsigned consumers;  // It has a bit for each that takes part.

  CUTE_DEVICE static WorkPart of(Work packed) {
    return {{packed.batch, packed.head, packed.tile & (1 << kTileBits) - 1},
            unsigned(packed.tile) >> kTileBits};
  }
  CUTE_DEVICE Work packed() const {
    return {work.batch, work.head, work.tile | int(consumers << kTileBits)};
  }
};

template <QuantizedForwardConfig kConfig>
CUTE_DEVICE WorkPart part_at(const QuantizedForwardParams& params, int index) {
  const TailSplit& tail = params.tail;
  unsigned consumers = (1 << kConfig.consumers()) - 1;
  if (int in_tail = index - tail.whole; in_tail >= 0) {
    const int part = tail.parts.divmod(in_tail);
    index = tail.whole + in_tail;
    consumers &= part + 1 < tail.parts ? 1 << part : ~0u << part;
  }
  return {WorkQueue::work_at<QueryTile<kConfig, false>::kListed>(params.schedule, index),
          consumers};
}

template <class Output, QuantizedForwardConfig kConfig>
struct QuantizedShared {
  static constexpr int kConsumerWarps = 4 * kConfig.consumers();
  using Factor = conditional_t<kConfig.is_int8(), int8_t, e4m3>;

  // A step multiplies by its own K, and by the V of the step before.
  SwizzledTile<Factor, kConfig.keys, kConfig.dim> k[kConfig.stages];
  SwizzledTile<e4m3, kConfig.dim_v, kConfig.keys> v[kConfig.stages];

  // Each consumer warp has its own part of these.
  SwizzledTile<Factor, kConfig.queries, kConfig.dim> q;
  union {
    PromotedSums<kConfig.dim_v> sums;
    SwizzledTile<Output, kWarpRows, kConfig.dim_v> out;
  } outputs[kConsumerWarps];

  // The centres of a group travel with the K of its first step.
  array<SwizzledTile<int8_t, kConfig.kGroup, kConfig.dim>, kConfig.is_int8() ? kConfig.stages : 0>
      centres;
  array<Int8Bias<kConfig.keys>, kConfig.is_int8()> bias;
  array<GroupScales<kConfig.kGroup, 1>, kConfig.is_int8() ? kConsumerWarps : 0> scales;

  Ring<kConfig.stages> ring;
  WorkQueue queue;

  CUTE_DEVICE void init() { ring.init(1, kConsumerWarps), queue.init(kConsumerWarps); }
};

// One thread draws the work tiles, and loads K and V. V's tiles lie in scratch just as they must in
// shared memory.
template <class Query, QuantizedForwardConfig kConfig, class Shared>
CUTE_DEVICE void produce_quantized(const QuantizedForwardParams& params, Shared& shared) {
  using Tile = QueryTile<kConfig, false>;
  constexpr int kKeyBytes = sizeof(shared.k[0]), kValueBytes = sizeof(shared.v[0]);
  unsigned step = 0;
  for (int item = 0, index = WorkQueue::first(params.schedule);; ++item) {
    const WorkPart part = part_at<kConfig>(params, index);
    if (WorkQueue::is_end(shared.queue.push(item, part.packed()))) return;
    const Tile tile(params, part.work);
    prefetch_to_l2(SwizzledTile<Query, 8, kConfig.dim>{}, params.q_map, query_origin(tile));
    const int first_tile = params.first_key_tile(tile);
    Visit visit = tile.first_step();
    // The first step multiplies zeros by V, so any that is finite will do. The last has no K.
    int last = visit.tile, group = -1;
    CUTE_NO_UNROLL
    for (bool has_keys = true; has_keys; ++step) {
      has_keys = tile.walk.has(visit);
      const int own_group = first_of_group<kConfig.kGroup>(visit.tile);
      const bool has_centres = kConfig.is_int8() && has_keys && own_group != group;
      const unsigned stage = shared.ring.stage(step);
      uint64_t* barrier = shared.ring.acquire(step).arrive_expecting(
          kValueBytes + has_keys * kKeyBytes + has_centres * kConfig.kGroup * kConfig.dim);
      if constexpr (kConfig.is_int8()) {
        if (has_centres)
          load_async(shared.centres[stage], params.centre_map, {0, 0, first_tile + own_group},
                     barrier);
      }
      if (has_keys) load_async(shared.k[stage], params.k_map, key_origin(tile, visit), barrier);
      SM90_BULK_COPY_G2S::copy(params.quantized.value_tile(first_tile + last), barrier,
                               &shared.v[stage], kValueBytes);
      last = visit.tile, group = own_group;
      if (has_keys) visit = tile.step_after(visit);
    }
    index = WorkQueue::draw(params.schedule, index, params.tail.size);
  }
}

}  // namespace cute_attn::sm90
