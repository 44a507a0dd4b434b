// What the two blocks of a cluster do for each other.
#pragma once

#include "sm90/copy.cuh"

namespace cute_attn::sm90 {

template <int kCluster>
CUTE_DEVICE unsigned rank_in() {
  return kCluster > 1 ? block_rank_in_cluster() : 0;
}

// Waits for all warps of both blocks. A block must do so before it first reaches into the other,
// and again before it ends and its shared memory is gone.
CUTE_DEVICE void sync_cluster() { __syncwarp(), cluster_sync(); }

// Stores a vector where `target` lies in another block, whose `barrier` counts its bytes.
CUTE_DEVICE void store_in(unsigned rank, uint4& target, uint4 vector, Barrier& barrier) {
  auto address = [&](void* own) { return set_block_rank(cast_smem_ptr_to_uint(own), rank); };
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(address(&target)), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w),
        "r"(address(&barrier))
      : "memory");
}

// One thread loads a tile for both blocks, each of which expects it on its own `barrier`.
template <class Tile>
CUTE_DEVICE void multicast_async(Tile& tile, const TensorMap& map, Origin at, uint64_t* barrier) {
  constexpr uint16_t kBothBlocks = 0b11;
  CUTE_UNROLL
  for (int column = 0; column < Tile::kColumns; column += Tile::kPanel) {
    SM90_TMA_LOAD_MULTICAST_5D::copy(&map, barrier, kBothBlocks,
                                     uint64_t(TMA::CacheHintSm90::EVICT_NORMAL),
                                     tile.data + column * Tile::kRows, at.column + column, at.row,
                                     at.head, at.batch, int{Lengths::kRaggedRows});
  }
}

// Draws work tiles for one thread of each block of a cluster. The first block takes them from the
// schedule, and posts their indices to the second.
template <int kCluster>
class Draws {
  static_assert(kCluster == 2, "a cluster is a pair");

 public:
  CUTE_DEVICE void init() { ring_.init(1, 1); }

  CUTE_DEVICE int first(const Schedule& schedule) {
    return agree(0, [&] { return WorkQueue::first<kCluster>(schedule); });
  }

  // `index` is that of the block's work tile number `item`.
  CUTE_DEVICE int after(const Schedule& schedule, int index, unsigned item) {
    return agree(item + 1, [&] { return WorkQueue::draw<kCluster>(schedule, index); });
  }

 private:
  template <class Draw>
  CUTE_DEVICE int agree(unsigned item, Draw draw) {
    if (block_rank_in_cluster() == 0) {
      const unsigned index = draw();
      store_in(1, slot_, {index}, ring_.acquire(item));
      return index;
    }
    ring_.full(item).arrive_expecting(sizeof(slot_));
    ring_.wait(item);
    const int index = slot_.x;
    // The condition always holds. It keeps the release from overtaking the load.
    if (index >= 0) ring_.release_in(0, item);
    return index;
  }

  uint4 slot_;
  Ring<1> ring_;
};

template <>
class Draws<1> {
 public:
  CUTE_DEVICE void init() {}
  CUTE_DEVICE int first(const Schedule& schedule) { return WorkQueue::first(schedule); }
  CUTE_DEVICE int after(const Schedule& schedule, int index, unsigned) {
    return WorkQueue::draw(schedule, index);
  }
};

}  // namespace cute_attn::sm90
