// The two policies by which a warp's 16 rows of one step's dQ reach the gradient.
#pragma once

#include "sm90/atoms.cuh"
#include "sm90/backward.h"
#include "sm90/backward_loads.cuh"
#include "sm90/dq_releases.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

// Each term is added to fp32 accumulators in the workspace.
template <auto kConfig, bool kGeneral>
class AddedGradQ {
 public:
  // Asks for the dQ semaphore while the term is still being computed.
  CUTE_DEVICE void prepare(const BackwardParams& params, const KeyTile<kConfig, kGeneral>& tile,
                           const TileCoord& coord, int first_row, DqReleases& releases,
                           unsigned step) {
    semaphore_ = {params, tile, coord, first_row / kWarpRows};
    if constexpr (kOrdered) {
      if (semaphore_.is_active())
        releases.note(step, first_row / kWarpRows, semaphore_), semaphore_.try_acquire();
    }
  }

  template <class Tensor, class StoreBuffer>
  CUTE_DEVICE void send(const BackwardParams& params, const KeyTile<kConfig, kGeneral>& tile,
                        const TileCoord& coord, int first_row, Tensor& term,
                        StoreBuffer& store_buffer) {
    if constexpr (kConfig.adds_from_registers) {
      static_assert(!kOrdered, "a semaphore's release waits only for TMA");
      add_directly(term, tile.grad_q_rows(params.workspace, coord, first_row));
    } else {
      semaphore_.acquire();
      await_stores();
      reduce_add_async(term, store_buffer.atoms,
                       tile.grad_q_rows(params.workspace, coord, first_row));
    }
  }

 private:
  static constexpr bool kOrdered = KeyTile<kConfig, kGeneral>::kOrdered;

  DqSemaphore<kOrdered> semaphore_;
};

// For a block that takes all of a head's keys. The sum passes from one tile of keys to the next
// through the block's own scratch, and the last tile stores the gradient. Each thread reads only
// what it wrote, so there are no atomics and no fences.
template <auto kConfig>
class CarriedGradQ {
 public:
  CUTE_DEVICE void prepare(const BackwardParams& params, const KeyTile<kConfig, false>& tile,
                           const TileCoord& coord, int first_row, DqReleases&, unsigned) {
    const Range queries{coord.first_query, coord.first_query + kConfig.queries};
    const Range seen = tile.sequence.band.tiles_seen_by(queries, kConfig.keys);
    is_first_ = tile.work.tile == seen.begin, is_last_ = tile.work.tile == seen.end - 1;
    const int member = coord.head - tile.work.head * params.problem.group;
    const int first_tile = (blockIdx.x * params.problem.group + member) * params.workspace.tiles;
    carried_ = reinterpret_cast<Atom*>(
        params.carried + (first_tile * kConfig.queries + queries.begin + first_row) * kConfig.dim);
    if (is_first_) return;
    CUTE_UNROLL
    for (int i = 0; i < kAtoms; i += 4) prefetch_to_l1(carried_[i].lanes + 4 * lane_index());
  }

  template <class Tensor, class StoreBuffer>
  CUTE_DEVICE void send(const BackwardParams& params, const KeyTile<kConfig, false>& tile,
                        const TileCoord& coord, int first_row, Tensor& term,
                        StoreBuffer& store_buffer) {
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
      store_rows_async(term, store_buffer.grad.k, params.grad_q_map,
                       origin_in(tile.sequence.queries, coord.head, coord.first_query + first_row));
    } else {
      store_atoms(term, carried_);
    }
    __syncwarp();
  }

 private:
  static constexpr int kAtoms = kConfig.dim / Workspace::kAtomColumns;

  Atom* carried_;
  bool is_first_, is_last_;
};

}  // namespace cute_attn::sm90
