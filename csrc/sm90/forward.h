// The config and the parameters of forward.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/query_tile.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

struct ForwardParams : QueryTileParams {
  TensorMap q_map, k_map, v_map, out_map, mask_map;
  bool splits_sectors;  // The output's rows are adjacent, and every other starts inside a sector.
};

// A tile of keys comes in boxes that do not cross a page, as far as boxes of 16 rows allow.
CUTE_ATTN_HOST_DEVICE constexpr int rows_of_key_box(const Lengths& lengths, int tile_keys) {
  const int grain = lengths.page_size & -lengths.page_size;
  return lengths.pages ? min(max(grain, kWarpRows), tile_keys) : tile_keys;
}

struct ForwardConfig {
  using Params = ForwardParams;

  int dim, dim_v = dim;
  int queries, keys;  // Each 64 queries have a consumer warpgroup.
  int stages = 2;     // K and V have so many buffers each.
  // The last P V of one work tile runs under the first softmax of the next. This takes a buffer for
  // the output and a second one for Q. Without it, the output leaves through V's buffers.
  bool overlaps_tiles = true;
  int q_stages = overlaps_tiles ? 2 : 1;  // A third pays where a work tile has only a step or two.
  bool mask_in_shared = false;            // A tile of an additive mask travels with K.
  // A consumer computes a softmax during its own P V. With four consumers, the others' products
  // hide it well enough, and P's registers can be saved.
  bool overlaps_softmax = true;
  bool stores_contiguously = false;  // It can write adjacent rows of the output as one piece.
  bool packed = false;               // It takes packed sequences even as a plain variant.
  bool key_mask = false;             // It takes a key mask even as a plain variant.
  bool decodes = false;              // It has GQA packing and split-KV, and reads caches.
  // It takes sinks even as a plain variant, which costs each work tile a little.
  bool sinks = decodes;

  constexpr int consumers() const { return queries / kWarpgroupRows; }
  constexpr int producer_registers(bool general) const {
    if (decodes) return general ? 40 : 56;  // A gather holds its rows' addresses.
    return consumers() >= 3 || key_mask ? 32 : 24;
  }
  constexpr bool has_output_buffer() const { return overlaps_tiles && !decodes; }
  constexpr bool borrows_v() const { return !overlaps_tiles && !decodes; }

  constexpr KernelSpec spec() const {
    const int elements = queries * (q_stages * dim + (has_output_buffer() ? dim_v : 0)) +
                         stages * keys * (dim + dim_v + (mask_in_shared ? queries : 0));
    return {.pass = Pass::forward,
            .family = Family::sm90,
            .dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = (consumers() + 1) * kWarpgroupThreads,
            .shared_bytes = elements * kHalfBytes + kBarrierBytes,
            .hopeless_width = decodes ? 4 : 2,
            .key_mask = key_mask};
  }

  bool serves(const Job& job) const;
  double cost(const Job& job) const;
  Summary launches(const Job& job, Plan& plan) const;
  Features features() const {
    return {{"decodes", decodes}, {"packed", packed}, {"sinks", sinks}, {"key_mask", key_mask}};
  }
};

}  // namespace cute_attn::sm90
