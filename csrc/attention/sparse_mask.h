// A bool mask that is stored by blocks, as cute_attn/_sparse/layout.py describes.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// The code that reads a SparseMask has not run on a GPU, so only a build that asks for it has it.
#ifdef CUTE_ATTN_SPARSE
constexpr bool kSparseKernels = true;
#else
constexpr bool kSparseKernels = false;
#endif

// These flags tell what a part of a mask contains. `kValued` stands for values other than 0.
enum MaskFlags : uint8_t { kVisible = 1, kHidden = 2, kValued = 4 };

// Every index is clamped. That broadcasts the sizes of 1, and keeps overhanging tiles and wrong
// numbers of patterns inside the tensors.
struct SparseMask {
  static constexpr int kWordKeys = 16;
  static constexpr int kHiddenPattern = 0, kOpenPattern = 1, kFirstPartialPattern = 2;

  const int* blocks = nullptr;  // (batch, head, row block, key block): the numbers of patterns.
  const uint16_t* patterns;     // (pattern, key / 16, row); set where a key is visible.
  int batches, heads, row_blocks, key_blocks;
  int pattern_count;
  FastDivmod block_rows, block_keys;  // Both are multiples of 16.

  constexpr bool has_partial_blocks() const { return pattern_count > kFirstPartialPattern; }

  CUTE_ATTN_HOST_DEVICE constexpr int plane(int batch, int head) const {
    return min(batch, batches - 1) * heads + min(head, heads - 1);
  }

  // Returns the word of a query that has this key's bit. Those of the block's next queries follow.
  CUTE_ATTN_HOST_DEVICE constexpr const uint16_t* word(int plane, int query, int key) const {
    const int row = block_rows.divmod(query), column = block_keys.divmod(key);
    const unsigned number = at(plane, min(query, row_blocks - 1), min(key, key_blocks - 1));
    const unsigned last = pattern_count - 1, words_across = tile_of(block_keys, kWordKeys);
    return patterns + uint64_t{number < last ? number : last} * (words_across * block_rows) +
           (tile_of(column, kWordKeys) * block_rows + row);
  }

  // Returns the union of the flags in every `step`-th row of the blocks that these scores touch.
  CUTE_ATTN_HOST_DEVICE constexpr uint32_t flags(int plane, Range queries, Range keys,
                                                 int first = 0, int step = 1) const {
    const Range rows = touched(queries, block_rows, row_blocks);
    const Range columns = touched(keys, block_keys, key_blocks);
    uint32_t found = 0;
    for (int row = rows.begin + first; row < rows.end; row += step) {
      for (int column = columns.begin; column < columns.end; ++column) {
        const int number = at(plane, row, column);
        found |= (number != kHiddenPattern ? kVisible : 0) | (number != kOpenPattern ? kHidden : 0);
      }
    }
    return found;
  }

  bool operator==(const SparseMask&) const = default;

 private:
  CUTE_ATTN_HOST_DEVICE constexpr int at(int plane, int row_block, int key_block) const {
    return blocks[(plane * row_blocks + row_block) * key_blocks + key_block];
  }

  CUTE_ATTN_HOST_DEVICE static constexpr Range touched(Range range, const FastDivmod& size,
                                                       int count) {
    return {min(tile_of(range.begin, size), count - 1),
            min(tile_of(range.end - 1, size) + 1, count)};
  }
};

}  // namespace cute_attn
