// Where a warp's 16 rows of one tile's term of dQ go.
#pragma once

#include "sm90/backward_loads.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

// To the workspace, as an addition that TMA carries out.
template <auto kConfig, bool kGeneral>
class AddedGradQ {
 public:
  // Before the term is ready.
  CUTE_DEVICE void prepare(const BackwardParams& params, const KeyTile<kConfig, kGeneral>& tile,
                           const Site& site, int first_row) {
    turnstile_ = {params,          tile.sequence, site,
                  kConfig.queries, kConfig.keys,  first_row / kWarpRows};
  }

  template <class Tensor, class Staging>
  CUTE_DEVICE void send(const BackwardParams& params, const KeyTile<kConfig, kGeneral>& tile,
                        const Site& site, int first_row, Tensor& term, Staging& staging) {
    const int64_t first_tile = tile.workspace_tile(params, site.head);
    await_stores();
    send_addition(term, staging.atoms,
                  params.workspace.grad_q_strip(first_tile, site.first_query + first_row));
  }

  // Waits for the addition to land, if another block is waiting for that. Best a step later.
  CUTE_DEVICE void conclude() {
    leave_after_additions(turnstile_);
    turnstile_ = {};
  }

 private:
  Turnstile<kGeneral> turnstile_;
};

// Where a block takes all of a head's keys: from tile to tile through scratch of its own, and
// from the last one into the gradient. Each thread reads only what it wrote.
template <auto kConfig>
class CarriedGradQ {
 public:
  CUTE_DEVICE void prepare(const BackwardParams& params, const KeyTile<kConfig, false>& tile,
                           const Site& site, int first_row) {
    const Range queries{site.first_query, site.first_query + kConfig.queries};
    const Range seen = tile.sequence.band.tiles_seen_by(queries, kConfig.keys);
    is_first_ = tile.work.tile == seen.begin, is_last_ = tile.work.tile == seen.end - 1;
    const int member = site.head - tile.work.head * params.problem.group;
    const int first_tile = (blockIdx.x * params.problem.group + member) * params.workspace.tiles;
    carried_ = reinterpret_cast<Atom*>(params.workspace.carried +
                                       (first_tile * kConfig.queries + queries.begin + first_row) *
                                           kConfig.dim);
    if (is_first_) return;
    CUTE_UNROLL
    for (int i = 0; i < kAtoms; i += 4) prefetch_to_l1(carried_[i].lanes + 4 * lane_index());
  }

  template <class Tensor, class Staging>
  CUTE_DEVICE void send(const BackwardParams& params, const KeyTile<kConfig, false>& tile,
                        const Site& site, int first_row, Tensor& term, Staging& staging) {
    if (!is_first_) {
      CUTE_UNROLL
      for (int i = 0; i < kAtoms; ++i) {
        const float4 earlier = carried_[i].lanes[lane_index()];
        float* values = term.data() + 4 * i;
        values[0] += earlier.x, values[1] += earlier.y, values[2] += earlier.z,
            values[3] += earlier.w;
      }
    }
    if (is_last_) {
      matrix(term, 0).scale(params.problem.scale);
      await_stores();
      send_rows(term, staging.grad.k, params.grad_q_map,
                origin_in(tile.sequence.queries, site.head, site.first_query + first_row));
    } else {
      CUTE_UNROLL
      for (int i = 0; i < kAtoms; ++i) carried_[i].lanes[lane_index()] = share_of_atom(term, i);
    }
    __syncwarp();
  }

  CUTE_DEVICE void conclude() {}

 private:
  static constexpr int kAtoms = kConfig.dim / Workspace::kAtomColumns;

  Atom* carried_;
  bool is_first_, is_last_;
};

}  // namespace cute_attn::sm90
