// Lengths that live on the device: those of packed sequences, and those of a K/V cache.
#pragma once

#include "attention/operand.h"

namespace cute_attn {

// A sequence's rows in an Operand: `length` of them, from `first_row` of batch entry `entry` on.
struct Span {
  int entry, first_row, length;
};

// A warp's 16 rows of a span, from `first` on, in one head.
struct RowStrip {
  Span span;
  int head, first;

  CUTE_ATTN_HOST_DEVICE constexpr int live_rows() const { return span.length - first; }
};

// Of the queries, or of the keys. With no pointer set, every sequence has the longest length.
struct Lengths {
  // Packed: sequence i has the tokens from starts[i] to starts[i + 1]. The pack pass has made them
  // ascend within 0 to `tokens`.
  const int* starts = nullptr;
  int tokens = 0;

  // A cache: it held counts[i] keys, and `appended` more have joined. The user's values, unchecked.
  const int* counts = nullptr;
  int appended = 0;
  const int* pages = nullptr;  // (batch, page), with this batch stride. Null if it is not paged.
  int64_t pages_stride = 0;
  Divisor page_size;
  int page_count = 0;

  // Packed tokens are addressed as overlapping batch entries: entry e is the kWindow tokens before
  // token e. A sequence takes the entry that ends with it, so the bounds of the tensor, which TMA
  // enforces, keep it from its neighbour.
  static constexpr int kWindow = 1 << 30;

  static Operand windows(Operand packed, int element_bytes) {
    const uintptr_t lead = uintptr_t{kWindow} * packed.row_stride * element_bytes;
    return {reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(packed.data) - lead),
            packed.row_stride, packed.head_stride, packed.row_stride};
  }

  CUTE_ATTN_HOST_DEVICE constexpr int rows_of_entry(int longest) const {
    return starts ? kWindow : longest;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int cached(int batch, int capacity) const {
    return lesser(greater(counts[batch], 0), capacity);
  }

  CUTE_ATTN_HOST_DEVICE constexpr Span span(int batch, int longest) const {
    if (starts) {
      const int length = lesser(starts[batch + 1] - starts[batch], longest);
      return {starts[batch] + length, kWindow - length, length};
    }
    return {batch, 0, counts ? lesser(cached(batch, longest) + appended, longest) : longest};
  }

  struct Place {
    int entry, row;
  };

  // Where a row of a span is. On a page, the entry may be one that does not exist.
  CUTE_ATTN_HOST_DEVICE constexpr Place place(int entry, int index) const {
    if (!pages) return {entry, index};
    const int within = page_size.take(index);
    return {pages[entry * pages_stride + index], within};
  }

  // Null if it does not.
  template <class Element>
  CUTE_ATTN_HOST_DEVICE Element* row(const Operand& operand, int entry, int head, int index) const {
    const Place at = place(entry, index);
    if (pages && unsigned(at.entry) >= unsigned(page_count)) return nullptr;
    return operand.row<Element>(at.entry, head, at.row);
  }
};

}  // namespace cute_attn
