// Lengths that live on the device: those of packed sequences, and those of a K/V cache.
#pragma once

#include "attention/operand.h"

namespace cute_attn {

// A sequence's rows in an Operand: `length` of them, from `first_row` of batch entry `entry` on.
struct Span {
  int entry, first_row, length;
};

// A warp's 16 rows of a span, from `first` on, in one head.
struct WarpTile {
  Span span;
  int head, first;

  CUTE_ATTN_HOST_DEVICE constexpr int live_rows() const { return span.length - first; }
};

// The lengths of the queries, or of the keys. If no pointer is set, every sequence has the longest
// length.
struct Lengths {
  // Packed sequence i has the tokens from starts[i] to starts[i + 1]. The pack pass has made these
  // offsets ascend within 0 ... `tokens`.
  const int* starts = nullptr;
  int tokens = 0;

  // Entry i of a K/V cache held counts[i] keys, and `appended` more have joined them. The counts
  // are the user's, so whoever reads them clamps them.
  const int* counts = nullptr;
  int appended = 0;
  // The block table is (batch, page), with this batch stride. It is null unless the cache is paged.
  const int* pages = nullptr;
  int64_t pages_stride = 0;
  FastDivmod page_size;
  int page_count = 0;

  // The ragged TMA trick lets one tensor map serve sequences of any lengths.
  //
  // TMA clips a box only at the edges of the map's tensor, so in a plain (token, dim) map the last
  // tile of a sequence would read and overwrite the start of the next. We therefore describe the
  // same memory as overlapping batch entries: entry e consists of the kRaggedRows tokens before
  // token e, which makes the batch stride equal to the row stride. A sequence of n tokens that ends
  // at token e is then the last n rows of entry e:
  //
  //   row of entry e:   0  ...  kRaggedRows - n  ...  kRaggedRows - 1 | out of bounds
  //   token:                    e - n            ...  e - 1           | the next sequence
  //
  // Rows past its end are out of bounds, so loads give zeros and stores are dropped. Kernels
  // without TMA use the same coordinates, and so no kernel needs a case for packed tensors. The
  // view starts far before the allocation; sm90/tensor_maps.cpp says how a map gets there.
  static constexpr int kRaggedRows = 1 << 30;

  static Operand ragged_view(Operand packed, int element_bytes) {
    const uintptr_t lead = uintptr_t{kRaggedRows} * packed.row_stride * element_bytes;
    return {reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(packed.data) - lead),
            packed.row_stride, packed.head_stride, packed.row_stride};
  }

  CUTE_ATTN_HOST_DEVICE constexpr int rows_of_entry(int longest) const {
    return starts ? kRaggedRows : longest;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int cached(int batch, int capacity) const {
    return min(max(counts[batch], 0), capacity);
  }

  CUTE_ATTN_HOST_DEVICE constexpr Span span(int batch, int longest) const {
    if (starts) {
      const int length = min(starts[batch + 1] - starts[batch], longest);
      return {starts[batch] + length, kRaggedRows - length, length};
    }
    return {batch, 0, counts ? min(cached(batch, longest) + appended, longest) : longest};
  }

  struct Place {
    int entry, row;
  };

  // Finds a row of a span in a cache. The block table may name a page that does not exist.
  CUTE_ATTN_HOST_DEVICE constexpr Place place(int entry, int index) const {
    if (!pages) return {entry, index};
    const int within = page_size.divmod(index);
    return {pages[entry * pages_stride + index], within};
  }

  // Returns null for a row on a page that does not exist.
  template <class Element>
  CUTE_ATTN_HOST_DEVICE Element* row(const Operand& operand, int entry, int head, int index) const {
    const Place at = place(entry, index);
    if (pages && unsigned(at.entry) >= unsigned(page_count)) return nullptr;
    return operand.row<Element>(at.entry, head, at.row);
  }

  bool operator==(const Lengths&) const = default;
};

}  // namespace cute_attn
