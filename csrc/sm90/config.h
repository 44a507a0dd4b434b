// The tunable shape of the wgmma kernels. dispatch/variants.def holds the chosen values.
#pragma once

#include "schedule/params.h"
#include "unfused/params.h"

namespace cute_attn::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;  // The M of every wgmma.
constexpr int kWarpRows = 16;       // A warp's share of those, and the height of a TMA store.
constexpr int kBackwardConsumerWarps = 8;
constexpr int kBarrierBytes = 512;  // All the barriers, and the work queue.

// A CUtensorMap over (dim, row, head, batch, a constant), whose box is one panel of a SwizzledTile.
struct alignas(64) TensorMap {
  char opaque[128];
};

// A tile of keys comes in boxes that do not cross a page, as far as boxes of 16 rows allow.
CUTE_ATTN_HOST_DEVICE constexpr int rows_of_key_box(const Lengths& lengths, int tile_keys) {
  const int grain = lengths.page_size & -lengths.page_size;
  return lengths.pages ? min(max(grain, kWarpRows), tile_keys) : tile_keys;
}

struct ForwardParams : cute_attn::ForwardParams {
  TensorMap q_map, k_map, v_map, out_map, mask_map;
  bool splits_sectors;  // The output's rows are adjacent, and every other starts inside a sector.
};

struct BackwardParams : cute_attn::BackwardParams {
  TensorMap q_map, k_map, v_map, out_map, grad_out_map, grad_q_map, grad_k_map, grad_v_map,
      mask_map;
};

struct UnfusedParams : unfused::Params {
  TensorMap input_maps[4];  // Boxes of 64 x 64.
  TensorMap output_maps[2];
};

struct ForwardConfig {
  using Params = ForwardParams;
  static constexpr Pass pass = Pass::forward;
  static constexpr int blocks_per_sm = 1;

  int dim, dim_v = dim;
  int queries, keys;  // Each 64 queries have a consumer warpgroup.
  int stages = 2;     // Of K and of V.
  // The last P V of one tile of queries runs under the first softmax of the next. This takes a
  // buffer for the output and a second one for Q; without it the output leaves through V's.
  bool overlaps_tiles = true;
  int q_stages = overlaps_tiles ? 2 : 1;  // A third pays where a tile takes only a step or two.
  bool mask_in_shared = false;            // A tile of an additive mask travels with K.
  // A consumer computes a softmax during its own P V. With four, the others' products hide it well
  // enough, and P's registers can be saved.
  bool overlaps_softmax = true;
  bool stores_contiguously = false, packed = false, decodes = false;  // See Geometry.

  constexpr int consumers() const { return queries / kWarpgroupRows; }
  constexpr int producer_registers(bool general) const {
    if (decodes) return general ? 40 : 56;  // A gather holds its rows' addresses.
    return consumers() >= 3 ? 32 : 24;
  }
  constexpr bool has_output_buffer() const { return overlaps_tiles && !decodes; }
  constexpr bool borrows_v() const { return !overlaps_tiles && !decodes; }

  constexpr Geometry geometry() const {
    const int elements = queries * (q_stages * dim + (has_output_buffer() ? dim_v : 0)) +
                         stages * keys * (dim + dim_v + (mask_in_shared ? queries : 0));
    return {.dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = (consumers() + 1) * kWarpgroupThreads,
            .shared_bytes = elements * kHalfBytes + kBarrierBytes,
            .packed = packed,
            .decodes = decodes,
            .stores_contiguously = stores_contiguously,
            .stores_through_keys = borrows_v()};
  }
};

// Each of two consumer warpgroups owns 64 keys.
struct BackwardConfig {
  using Params = BackwardParams;
  static constexpr Pass pass = Pass::backward;
  static constexpr int blocks_per_sm = 1;
  static constexpr int keys = 2 * kWarpgroupRows;
  static constexpr int queries = kWarpgroupRows;
  static constexpr bool grad_out_with_q = true;  // One barrier serves both.

  int dim, dim_v = dim;
  int stages = 2;     // Of Q and of dO.
  int kv_stages = 1;  // With two, the next tile of keys arrives while this one is in use.
  bool kv_in_registers = false;
  bool mask_in_shared = false;               // A tile of an additive mask travels with Q.
  int dq_warps = 0;                          // 4 for a warpgroup that computes dQ.
  bool packed = false, whole_heads = false;  // See Geometry.

  constexpr int grad_out_stages() const { return stages; }

  constexpr Geometry geometry() const {
    const int elements = (kv_stages * keys + stages * queries) * (dim + dim_v) +
                         (2 + (mask_in_shared ? stages : 0)) * keys * queries;
    const int floats = (keys + dq_warps * kWarpRows) * dim + stages * queries * kStatsPerQuery;
    return {.dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads + 32 * dq_warps,
            .shared_bytes = elements * kHalfBytes + floats * int{sizeof(float)} + kBarrierBytes,
            .packed = packed,
            .whole_heads = whole_heads,
            .can_fuse_pre_post = !whole_heads};
  }
};

// One consumer warpgroup owns dV, the other dK.
struct WideBackwardConfig {
  using Params = BackwardParams;
  static constexpr Pass pass = Pass::backward;
  static constexpr int blocks_per_sm = 1;
  static constexpr int queries = kWarpgroupRows;
  static constexpr int stages = 2;  // Of Q.
  static constexpr int kv_stages = 1;
  static constexpr int dq_split = 64;  // The owner of dV computes the columns of dQ before this.
  static constexpr bool grad_out_with_q = false, mask_in_shared = false, packed = false,
                        whole_heads = false;

  int dim, dim_v = dim;
  int keys;
  int do_stages = 2;
  bool dq_through_shared =
      false;  // dQ leaves through shared memory and TMA, or straight from registers.

  bool passes_weights = false;  // A third tile of scores, which softcap and dropout need.

  constexpr int grad_out_stages() const { return do_stages; }
  constexpr int score_tiles() const { return passes_weights ? 3 : 2; }

  constexpr Geometry geometry() const {
    const int elements = keys * (dim + dim_v + score_tiles() * queries) +
                         queries * (stages * dim + do_stages * dim_v);
    const int floats = queries * (stages * kStatsPerQuery + (dq_through_shared ? dim : 0));
    return {.dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes = elements * kHalfBytes + floats * int{sizeof(float)} + kBarrierBytes,
            .can_fuse_pre_post = true,
            .stores_through_keys = true};
  }
};

// One consumer warpgroup owns dV, the other dK, and dQ is left to a second launch.
struct DeferredBackwardConfig {
  using Params = BackwardParams;
  static constexpr Pass pass = Pass::backward;
  static constexpr int blocks_per_sm = 1;
  static constexpr int queries = kWarpgroupRows, keys = kWarpgroupRows;
  static constexpr int kv_stages = 1;
  static constexpr bool grad_out_with_q = false, mask_in_shared = false, packed = false,
                        whole_heads = false;

  int dim, dim_v = dim;
  int stages;  // Of Q and of dO.
  bool kv_in_registers = false;

  constexpr int grad_out_stages() const { return stages; }

  constexpr Geometry geometry() const {
    const int elements = (keys + stages * queries) * (dim + dim_v) + 3 * keys * queries;
    const int floats = stages * queries * kStatsPerQuery;
    return {.dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 3 * kWarpgroupThreads,
            .shared_bytes = elements * kHalfBytes + floats * int{sizeof(float)} + kBarrierBytes,
            .defers = true};
  }
};

template <Pass kPass>
struct UnfusedConfig {
  using Params = UnfusedParams;
  static constexpr Pass pass = kPass;
  static constexpr int blocks_per_sm = 1;
  static constexpr int depth = 64;  // Of a stage.
  // What the stages leave of this holds tiles on their way out.
  static constexpr int buffer_bytes = 224 << 10;

  unfused::Config shape;
  // Scores are short products with much to store, so they may trade stages for that room.
  int score_stages = shape.stages;

  constexpr Geometry geometry() const {
    return shape.geometry(3 * kWarpgroupThreads, buffer_bytes + kBarrierBytes);
  }
};

// By the kernels' names, for variants.def.
using forward_config = ForwardConfig;
using backward_config = BackwardConfig;
using unfused_forward_config = UnfusedConfig<Pass::forward>;
using unfused_backward_config = UnfusedConfig<Pass::backward>;
using backward_deferred_config = DeferredBackwardConfig;
using backward_wide_config = WideBackwardConfig;

}  // namespace cute_attn::sm90
