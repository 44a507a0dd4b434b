// The tunable shape of the mma.sync kernels. dispatch/variants.def holds the chosen values.
#pragma once

#include "schedule/params.h"
#include "unfused/params.h"

namespace cute_attn::sm80 {

struct ForwardConfig {
  using Params = ForwardParams;
  static constexpr Pass pass = Pass::forward;

  int dim, dim_v = dim;
  int queries, keys;
  int warps;
  // So many are of_row along the queries. Those beside them repeat their scores, and share the
  // columns of an output that is too wide for one warp's registers.
  int query_warps = warps;
  bool q_in_registers = false;
  int blocks_per_sm = 1;  // Caps the registers so that this many fit.
  bool decodes = false;

  constexpr Geometry geometry() const {
    const int elements = queries * dim + keys * (dim + dim_v);
    return {.dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = elements * kHalfBytes,
            .decodes = decodes};
  }
};

struct ShortForwardConfig {
  using Params = ForwardParams;
  static constexpr Pass pass = Pass::forward;
  static constexpr int queries = 64, warps = 4;

  int dim;
  int keys;
  int blocks_per_sm;

  constexpr Geometry geometry() const {
    const int elements = 2 * 2 * (queries + keys) * dim;
    return {.dim = dim,
            .dim_v = dim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = elements * kHalfBytes,
            .all_keys = true};
  }
};

// A warp's own rows, and those that it meets in a step: one for each lane.
constexpr int kFp64Rows = GqaPacking::kWarpRows, kFp64Columns = 32;

template <class Params_, Pass kPass>
struct Fp64Config {
  using Params = Params_;
  static constexpr Pass pass = kPass;

  int dim;
  int slice = dim;  // Columns of a result that one walk computes.
  int blocks_per_sm;

  constexpr Geometry geometry() const {
    // The backward's strips run both ways, and two of them share a tile's statistics and skip_list.
    return {.dim = dim,
            .dim_v = dim,
            .queries = kPass == Pass::backward ? kFp64Columns : kFp64Rows,
            .keys = kFp64Columns,
            .threads = 32,
            .shared_bytes = 0,
            .parts = unfused::kFp32Parts,
            .slice = slice,
            .decodes = kPass == Pass::forward};
  }
};

using Fp64ForwardConfig = Fp64Config<ForwardParams, Pass::forward>;
using Fp64BackwardConfig = Fp64Config<BackwardParams, Pass::backward>;
using Fp64MaskGradientConfig = Fp64Config<MaskGradientParams, Pass::mask_gradient>;

struct BackwardConfig {
  using Params = BackwardParams;
  static constexpr Pass pass = Pass::backward;

  int dim, dim_v = dim;
  int queries, keys;
  int warps;
  // How many warps are of_row along the rows of each product; the rest share its columns.
  int score_warps;        // S and dP, (keys, queries)
  int kv_warps;           // dK and dV, (keys, dim)
  int q_warps;            // dQ, (queries, dim)
  int stages = 2;         // Of Q and dO.
  bool all_keys = false;  // One tile holds them, so dQ is complete at once and needs no workspace.
  int blocks_per_sm = 1;

  // A warp that owns whole keys throughout feeds P and dS to dV and dK from its registers.
  constexpr bool warps_own_keys() const { return score_warps == warps && kv_warps == warps; }

  constexpr Geometry geometry() const {
    const int score_tiles = warps_own_keys() ? 1 : 2;
    const int elements = (keys + stages * queries) * (dim + dim_v) + score_tiles * keys * queries;
    const int stats_bytes = stages * queries * kStatsPerQuery * int{sizeof(float)};
    return {.dim = dim,
            .dim_v = dim_v,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = elements * kHalfBytes + stats_bytes,
            .all_keys = all_keys};
  }
};

struct MaskGradientConfig {
  using Params = MaskGradientParams;
  static constexpr Pass pass = Pass::mask_gradient;
  static constexpr int kAnyDim = 1 << 16;

  int queries, keys;
  int slice;  // Columns of the head dim in a stage.
  int stages;
  int warps, query_warps;
  int blocks_per_sm = 1;

  constexpr Geometry geometry() const {
    const int stage =
        (queries + keys) * slice * kHalfBytes + queries * kStatsPerQuery * int{sizeof(float)};
    return {.dim = kAnyDim,
            .dim_v = kAnyDim,
            .queries = queries,
            .keys = keys,
            .threads = 32 * warps,
            .shared_bytes = stages * stage,
            .slice = slice};
  }
};

// It stands in for the mask's gradient, and leaves the backward nothing to do.
struct ShortBackwardConfig {
  using Params = MaskGradientParams;
  static constexpr Pass pass = Pass::mask_gradient;
  static constexpr int length = 64, warps = 4;

  int dim;
  int blocks_per_sm;

  constexpr Geometry geometry() const {
    const int elements = (2 * 4 + 3) * length * dim + 2 * length * length;
    const int stats_bytes = 2 * length * kStatsPerQuery * int{sizeof(float)};
    return {.dim = dim,
            .dim_v = dim,
            .queries = length,
            .keys = length,
            .threads = 32 * warps,
            .shared_bytes = elements * kHalfBytes + stats_bytes,
            .all_keys = true};
  }
};

template <Pass kPass>
struct UnfusedConfig {
  using Params = unfused::Params;
  static constexpr Pass pass = kPass;
  static constexpr int warps = 8, depth = 32;  // Of a stage.

  unfused::Config shape;
  int blocks_per_sm = 1;

  constexpr Geometry geometry() const {
    const int stage = shape.parts * (shape.queries + shape.widest()) * depth * kHalfBytes;
    return shape.geometry(32 * warps, shape.stages * stage);
  }
};

// By the kernels' names, for variants.def.
using forward_config = ForwardConfig;
using short_forward_config = ShortForwardConfig;
using fp64_forward_config = Fp64ForwardConfig;
using fp64_backward_config = Fp64BackwardConfig;
using fp64_mask_gradient_config = Fp64MaskGradientConfig;
using backward_config = BackwardConfig;
using unfused_forward_config = UnfusedConfig<Pass::forward>;
using unfused_backward_config = UnfusedConfig<Pass::backward>;
using short_backward_config = ShortBackwardConfig;
using mask_gradient_config = MaskGradientConfig;

}  // namespace cute_attn::sm80
