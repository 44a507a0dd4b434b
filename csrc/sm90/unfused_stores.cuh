// The two policies by which a warp's rows of an unfused result reach global memory. Both send
// slices of 64 columns by TMA, through buffers that are the warp's own.
#pragma once

#include "sm90/copy.cuh"
#include "sm90/unfused.h"

namespace cute_attn::sm90 {

template <class Element>
using StoreSlice = Fragment<Element, 1, UnfusedConfig::depth / 8>;

// A result leaves at once. This suits fp32, whose accumulators take all the registers.
template <class Shared>
class PromptStores {
  using Slice = StoreSlice<typename Shared::Element>;

 public:
  CUTE_DEVICE PromptStores(const UnfusedParams& params, Shared& shared, unsigned warp)
      : params_(params), buffers_(shared.store_buffer[warp]) {}

  template <class Tensor>
  CUTE_DEVICE void store(const Tensor& fragment, int which, Origin at) {
    // A fence is slow, so one serves two slices where there is room for the next two as well.
    constexpr int kSlices = sizeof(Tensor) / sizeof(Slice);
    constexpr int kGroup = Shared::kStoreBuffers >= 4 && kSlices % 2 == 0 ? 2 : 1;
    constexpr int kGroups = Shared::kStoreBuffers / kGroup;
    CUTE_UNROLL
    for (int first = 0; first < kSlices; first += kGroup, ++count_) {
      auto* buffers = buffers_ + count_ % kGroups * kGroup;
      await_stores<(kGroups - 1) * kGroup>();
      CUTE_UNROLL
      for (int i = 0; i < kGroup; ++i)
        store_rows(reinterpret_cast<const Slice*>(fragment.data())[first + i], buffers[i].view(),
                   0);
      publish_to_async();
      if (elect_one_sync()) {
        CUTE_UNROLL
        for (int i = 0; i < kGroup; ++i) {
          store_async(buffers[i], params_.output_maps[which],
                      {at.batch, at.head, at.row, at.column + (first + i) * Shared::kDepth});
        }
      }
    }
  }

  CUTE_DEVICE void flush() const {}

 private:
  const UnfusedParams& params_;
  typename Shared::StoreBuffer* buffers_;
  unsigned count_ = 0;
};

// A work tile's results wait in registers, and leave a slice at a time under the next one's
// products. The tensor cores would otherwise idle through a fence and a wait for each slice.
template <class Shared>
class OverlappedStores {
  using Slice = StoreSlice<typename Shared::Element>;
  static constexpr int kAcross = Shared::kColumns / Shared::kDepth;
  static constexpr int kSlices = Shared::kResults * kAcross;

 public:
  CUTE_DEVICE OverlappedStores(const UnfusedParams& params, Shared& shared, unsigned warp)
      : params_(params), buffers_(shared.store_buffer[warp]) {}

  // A flush must lie between this and the last work tile's. P and dS have the same origin.
  template <class Tensor>
  CUTE_DEVICE void store(const Tensor& fragment, int which, Origin at) {
    const int result = Shared::kResults > 1 ? which : 0;
    CUTE_UNROLL
    for (int i = 0; i < kAcross; ++i)
      slices_[result * kAcross + i] = reinterpret_cast<const Slice*>(fragment.data())[i];
    first_map_ = which - result, origin_ = at, sent_ = 0;
  }

  CUTE_DEVICE void send_a_slice() {
    if (sent_ == kSlices) return;
    auto& buffer = buffers_[count_++ % 2];
    await_stores<1>();
    CUTE_UNROLL
    for (int i = 0; i < kSlices; ++i) {
      if (i == sent_) store_rows(slices_[i], buffer.view(), 0);
    }
    publish_to_async();
    Origin at = origin_;
    at.column += sent_ % kAcross * Shared::kDepth;
    if (elect_one_sync())
      store_async(buffer, params_.output_maps[first_map_ + sent_ / kAcross], at);
    ++sent_;
  }

  CUTE_DEVICE void flush() {
    CUTE_NO_UNROLL
    while (sent_ < kSlices) send_a_slice();
    // The compiler cannot tell by itself that the slices' registers are free.
    CUTE_UNROLL
    for (Slice& slice : slices_) slice = Slice();
  }

 private:
  const UnfusedParams& params_;
  typename Shared::StoreBuffer* buffers_;
  Slice slices_[kSlices];
  Origin origin_;
  unsigned first_map_, sent_ = kSlices, count_ = 0;
};

}  // namespace cute_attn::sm90
