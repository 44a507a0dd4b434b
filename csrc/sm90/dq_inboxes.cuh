// How the four consumers of a pair of blocks bring their dS together, and where its dQ waits.
//
// They take turns at dQ, and each has an inbox. A step's inbox receives the dS of all four, then
// holds the dQ that its consumer has made of them, and is free again once TMA has read that.
#pragma once

#include "sm90/atoms.cuh"
#include "sm90/backward_loads.h"
#include "sm90/cluster.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

// Warps count through the pair, and `count` counts steps.
template <class Element, auto kConfig>
class DqInboxes {
  static constexpr int kWarps = kBackwardConsumerWarps;
  static constexpr int kAtoms = kConfig.queries * kConfig.dim / Workspace::kAtomSize;
  static constexpr int kPanel = kQuad * kVector<Element>;

 public:
  using Term = Accumulator<kConfig.dim>;  // ((2, 2), 1, dim)

  // The blocks alternate, so that neither falls far behind.
  CUTE_DEVICE static unsigned rank_of(unsigned count) { return count % 2; }
  CUTE_DEVICE static bool is_turn_of(unsigned warp, unsigned count) {
    return count % 4 == warp / kWarps + warp / 4 % 2 * 2;
  }

  CUTE_DEVICE void init() {
    ring_.init(32 * kWarps, 1);
    for (Barrier& barrier : has_grad_q_) barrier.init(kWarpgroupThreads);
  }

  CUTE_DEVICE void acquire(unsigned count) { ring_.acquire(count); }

  // stmatrix cannot reach another block. So a lane stores whole vectors of its own values, which
  // permutes each 32 queries; `query_of` undoes that.
  template <class Tensor>
  CUTE_DEVICE void post(const Tensor& ds, unsigned count, unsigned warp) {
    const auto cursor = inbox(count).grad_scores.cursor(warp * kWarpRows + lane_index() / kQuad,
                                                        lane_index() % kQuad * kVector<Element>);
    auto for_each_vector = [&](auto store) {
      CUTE_UNROLL
      for (int i = 0; i < int{sizeof(Tensor) / sizeof(uint4)}; ++i) {
        const uint32_t* r = registers(ds) + i / 2 * 8 + i % 2;
        store(cursor.template at<uint4>(i % 2 * 8, i / 2 * kPanel), uint4{r[0], r[2], r[4], r[6]});
      }
    };
    Barrier& full = ring_.full(count);
    if (rank_of(count) == warp / kWarps) {
      for_each_vector([](uint4& target, uint4 vector) { target = vector; });
      // The warp also announces the bytes of its twin in the other block.
      if (elect_one_sync()) full.expect(32 * sizeof(Tensor));
      full.arrive();
    } else {
      for_each_vector(
          [&](uint4& target, uint4 vector) { store_in(rank_of(count), target, vector, full); });
    }
  }

  // The consumer whose turn it is replaces dS by dQ = dS K.
  template <class Keys>
  CUTE_DEVICE void compute_grad_q(Keys& k, unsigned count, unsigned warp) {
    const unsigned own = warp / 4 % 2;
    Term tQrdQ;
    ring_.wait(count);
    cutlass::arch::fence_view_async_shared();
    start_multiply(tQrdQ, operand<kConfig.cluster>(inboxes_[own].grad_scores.transposed()),
                   operand<kConfig.cluster>(k.transposed()));
    float* first =
        reinterpret_cast<float*>(inboxes_[own].grad_q) +
        offset_of(query_of(warp % 4 * kWarpRows + lane_index() / kQuad), lane_index() % kQuad * 2);
    finish<0>(tQrdQ);
    named_sync(1 + own, kWarpgroupThreads);  // The other warps may still be reading dS.
    CUTE_UNROLL
    for (int i = 0; i < kValues<Term> / 2; ++i) {
      *reinterpret_cast<float2*>(first + offset_of(query_of(i % 2 * 8), i / 2 * 8)) = {
          tQrdQ.data()[2 * i], tQrdQ.data()[2 * i + 1]};
    }
    has_grad_q_[own].arrive();
  }

  // A warp of the same block adds that to `rows` of the workspace, and frees the inbox.
  CUTE_DEVICE void add_grad_q(float* rows, unsigned count) {
    has_grad_q_[count / 2 % 2].wait(count / 4);
    publish_to_async();
    if (elect_one_sync()) {
      // Small additions leave TMA gaps in which to load the next Q and dO.
      constexpr int kAtomsAtOnce = 8;
      CUTE_NO_UNROLL
      for (int atom = 0; atom < kAtoms; atom += kAtomsAtOnce) {
        tma_store_wait<1>();
        reduce_add_async<kAtomsAtOnce>(inbox(count).grad_q + atom,
                                       rows + atom * Workspace::kAtomSize);
      }
    }
    await_stores();
    if (lane_index() < kConfig.cluster) ring_.release_in(lane_index(), count);
    __syncwarp();
  }

 private:
  union Inbox {
    SwizzledTile<Element, kConfig.keys, kConfig.queries, kPanel * sizeof(Element)> grad_scores;
    Atom grad_q[kAtoms];
  };

  // Returns the query that `post` has put at this place.
  CUTE_DEVICE static constexpr unsigned query_of(unsigned place) {
    return (place & ~30) | (place & 24) >> 2 | (place & 6) << 2;
  }
  CUTE_DEVICE static constexpr int offset_of(unsigned query, unsigned column) {
    return Workspace::offset_of(query, column, kConfig.dim, kVectorRun);
  }
  CUTE_DEVICE Inbox& inbox(unsigned count) { return inboxes_[count / 2 % 2]; }

  Inbox inboxes_[2];
  // Both blocks follow when all four inboxes are free, but only when their own two are full.
  Ring<kConfig.consumers> ring_;
  Barrier has_grad_q_[2];
};

}  // namespace cute_attn::sm90
