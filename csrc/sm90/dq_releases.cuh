// Releases dQ semaphores for the warps that add to dQ. A release holds its warp up for about as
// long as a step takes, so they leave it to a producer warp that has nothing else to do.
#pragma once

#include "schedule/dq_semaphore.cuh"
#include "sm90/copy.cuh"

namespace cute_attn::sm90 {

// An item of the ring is a step, whose dQ the four warps of one warpgroup add.
class DqReleases {
  static constexpr int kStages = 4, kWarps = 4;

 public:
  CUTE_DEVICE void init() { ring_.init(kWarps, 32); }

  // Notes a warp's semaphore, which saves the registers to keep it. One that is not active ends
  // `run`.
  CUTE_DEVICE void note(unsigned step, unsigned warp, const DqSemaphore<true>& semaphore) {
    ring_.acquire(step);
    if (lane_index() == 0) slots_[ring_.stage(step)][warp % kWarps] = semaphore;
  }

  // Has the noted semaphore released, once the warp's addition has landed.
  CUTE_DEVICE void post(unsigned step) {
    await_landing();
    __syncwarp();
    if (lane_index() == 0) ring_.full(step).arrive();
    __syncwarp();
  }

  CUTE_DEVICE void end(unsigned step, unsigned warp) { note(step, warp, {}), post(step); }

  // A lane takes one warp's semaphore. One fence serves all the steps that have arrived.
  CUTE_DEVICE void run() {
    const unsigned ahead = lane_index() / kWarps;
    for (unsigned step = 0;;) {
      ring_.wait(step);
      const bool has_arrived = ahead < kStages && ring_.is_full(step + ahead);
      const unsigned steps = (__ffs(__ballot_sync(kWholeWarp, !has_arrived)) - 1) / kWarps;
      DqSemaphore<true> own;
      if (ahead < steps) own = slots_[ring_.stage(step + ahead)][lane_index() % kWarps];
      for (unsigned i = 0; i < steps; ++i) ring_.release_as_lanes(step++);
      if (own.is_active()) own.release_as_thread();
      if (any_lane(ahead < steps && !own.is_active())) return;
    }
  }

 private:
  Ring<kStages> ring_;
  DqSemaphore<true> slots_[kStages][kWarps];
};

}  // namespace cute_attn::sm90
