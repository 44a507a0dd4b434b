// Warp specialisation: how a block's warps divide into roles, and hand buffers and work to each
// other.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "schedule/schedule.h"
#include "sm90/hardware.h"
#include "tile/numeric.cuh"

namespace cute_attn::sm90 {

// CUTLASS's barriers do not stop the compiler from moving memory accesses across them.
CUTE_DEVICE void compiler_fence() { asm volatile("" ::: "memory"); }

// Orders this warp's reads and writes of shared memory before those of wgmma and TMA.
CUTE_DEVICE void publish_to_async() {
  compiler_fence();
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
}

class Barrier {
  using Hardware = cutlass::arch::ClusterTransactionBarrier;

 public:
  CUTE_DEVICE void init(int arrivals) { Hardware::init(&state_, arrivals); }

  CUTE_DEVICE void arrive() {
    compiler_fence();
    cutlass::arch::ClusterBarrier::arrive(&state_);
  }

  // Arrives once, for all that the warp's lanes have done.
  CUTE_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (elect_one_sync()) arrive();
  }

  // Arrives on the barrier that lies at this place in a block of the cluster.
  CUTE_DEVICE void arrive_in(unsigned rank) {
    compiler_fence();
    cutlass::arch::ClusterBarrier::arrive(&state_, rank, true);
  }

  // Arrives, and makes the phase also wait for TMA copies of so many bytes. Those copies must name
  // the returned address.
  CUTE_DEVICE uint64_t* arrive_expecting(int bytes) {
    Hardware::arrive_and_expect_tx(&state_, bytes);
    return address();
  }
  CUTE_DEVICE void expect(int bytes) { Hardware::expect_transaction(&state_, bytes); }
  CUTE_DEVICE uint64_t* address() { return &state_; }

  // Waits until phase number `phase` is over. It must be the current phase or the one before.
  CUTE_DEVICE void wait(unsigned phase) {
    Hardware::wait(&state_, phase & 1);
    compiler_fence();
  }

  CUTE_DEVICE bool is_over(unsigned phase) {
    const bool result = Hardware::test_wait(&state_, phase & 1, true);
    compiler_fence();
    return result;
  }

 private:
  uint64_t state_;
};

// Guards kStages buffers that are filled and used in rotation. Each side counts the items it has
// passed: item n lives in buffer n % kStages.
template <int kStages>
class Ring {
 public:
  CUTE_DEVICE void init(int writers, int readers) {
    for (int i = 0; i < kStages; ++i) full_[i].init(writers), empty_[i].init(readers);
  }

  CUTE_DEVICE static unsigned stage(unsigned item) { return item % kStages; }

  // The writer waits until the buffer is free, and hands it over by arriving on the result.
  CUTE_DEVICE Barrier& acquire(unsigned item) {
    empty_[stage(item)].wait(item / kStages - 1);
    return full(item);
  }
  CUTE_DEVICE Barrier& full(unsigned item) { return full_[stage(item)]; }

  // Readers wait and release a warp at a time. Where lanes read the buffer themselves, each of them
  // arrives, because racecheck does not follow an order that passes through __syncwarp.
  CUTE_DEVICE void wait(unsigned item) { full_[stage(item)].wait(item / kStages); }
  CUTE_DEVICE bool is_full(unsigned item) { return full_[stage(item)].is_over(item / kStages); }
  CUTE_DEVICE void release(unsigned item) { empty_[stage(item)].arrive_as_warp(); }
  CUTE_DEVICE void release_as_lanes(unsigned item) { empty_[stage(item)].arrive(); }
  CUTE_DEVICE void release_in(unsigned rank, unsigned item) { empty_[stage(item)].arrive_in(rank); }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// Ping-pong scheduling: the consumer warpgroups start their products in rotation, so that one's
// softmax runs under another's products.
template <int kConsumers>
class PingPong {
 public:
  CUTE_DEVICE explicit PingPong(unsigned warpgroup) : own_(warpgroup) {
    if (own_ == kConsumers - 1) pass();
  }
  CUTE_DEVICE void take() const {
    if constexpr (kConsumers > 1) named_sync(1 + own_, 2 * kWarpgroupThreads);
  }
  CUTE_DEVICE void pass() const {
    const unsigned next = own_ == kConsumers - 1 ? 0 : own_ + 1;
    if constexpr (kConsumers > 1) named_arrive(1 + next, 2 * kWarpgroupThreads);
  }

 private:
  unsigned own_;
};

// Blocks are persistent. One thread draws the block's work tiles, and passes them to the other
// warps.
class WorkQueue {
 public:
  static constexpr Work kEnd{-1, 0, 0};

  CUTE_DEVICE static bool is_end(Work work) { return work.batch < 0; }

  // These return the block's first index in the schedule, and the one that follows `index`. One
  // block draws for a whole cluster.
  template <int kCluster = 1>
  CUTE_DEVICE static int first(const Schedule& schedule) {
    const unsigned own = blockIdx.x / kCluster;
    return schedule.deals_first_tiles ? own
                                      : draw<kCluster>(schedule, int(own - gridDim.x / kCluster));
  }
  template <int kCluster = 1>
  CUTE_DEVICE static int draw(const Schedule& schedule, int index) {
    return draw(schedule, index, schedule.size(), gridDim.x / kCluster);
  }
  CUTE_DEVICE static int draw(const Schedule& schedule, int index, int size,
                              unsigned blocks = gridDim.x) {
    if (!schedule.tile_counter) return index + blocks;
    // Each block draws one index past the end, and the last of those wraps the counter to 0.
    const int dealt = schedule.deals_first_tiles ? blocks : 0;
    return dealt +
           atomicInc(reinterpret_cast<unsigned*>(schedule.tile_counter), size + blocks - dealt - 1);
  }

  CUTE_DEVICE void init(int reader_warps) { ring_.init(1, 32 * reader_warps); }

  template <bool kListed, bool kStaggers = false>
  CUTE_DEVICE static Work work_at(const Schedule& schedule, int index) {
    return index < schedule.size() ? schedule.at<kListed, kStaggers>(index) : kEnd;
  }

  CUTE_DEVICE Work push(unsigned item, Work work) {
    Barrier& full = ring_.acquire(item);
    slots_[ring_.stage(item)] = work;
    full.arrive();
    return work;
  }

  CUTE_DEVICE Work pop(unsigned item) {
    ring_.wait(item);
    const Work work = slots_[ring_.stage(item)];
    ring_.release_as_lanes(item);
    return {uniform(work.batch), uniform(work.head), uniform(work.tile)};
  }

 private:
  Ring<2> ring_;
  Work slots_[2];
};

// Runs produce(warp) on warpgroup 0, consume(warp) on the next kConsumers, and help(warp) on one
// more if it has registers. Each role counts its warps from 0. The consumers get the registers
// that the others give up.
template <int kConsumers, int kProducerRegisters = 24, int kHelperRegisters = 0, class Init,
          class Produce, class Consume, class Help = int>
CUTE_DEVICE void specialize(Init init_barriers, Produce produce, Consume consume, Help help = {}) {
  static_assert(1 <= kConsumers && kConsumers <= 4, "the register split is set for these");
  // The block was launched with this many registers a lane, in steps of 8 a thread. A setmaxnreg
  // that asks for more waits for ever.
  constexpr int kWarpgroups = 1 + kConsumers + (kHelperRegisters > 0);
  constexpr int kPool = 512 / blocks_per_sm_with(kConsumers) / kWarpgroups / 8 * 8 * kWarpgroups;
  if (threadIdx.x == 0) {
    init_barriers();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  const unsigned warp = uniform(warp_index());
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    produce(warp);
  } else if (kHelperRegisters == 0 || warp < 4 + 4 * kConsumers) {
    cutlass::arch::warpgroup_reg_alloc<(kPool - kProducerRegisters - kHelperRegisters) /
                                       kConsumers / 8 * 8>();
    consume(warp - 4);
  } else if constexpr (kHelperRegisters > 0) {
    cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
    help(warp - 4 - 4 * kConsumers);
  }
}

}  // namespace cute_attn::sm90
