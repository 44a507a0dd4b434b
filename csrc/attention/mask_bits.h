// Which scores a mask leaves visible, as bits.
//
// A sparse mask has a pattern of bits for each of its blocks, as cute_attn/_sparse/layout.py
// describes. The summary of a dense mask has no blocks, and one pattern for each whole plane.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// These flags tell what a part of a mask contains. `kValued` stands for values other than 0.
enum MaskFlags : uint8_t { kVisible = 1, kHidden = 2, kValued = 4 };

// Every index is clamped, or wraps around in its pattern. That broadcasts the sizes of 1, and keeps
// overhanging tiles and wrong numbers of patterns inside the tensors.
struct MaskBits {
  static constexpr int kWordKeys = 16;
  static constexpr int kHiddenPattern = 0, kOpenPattern = 1, kFirstPartialPattern = 2;

  const int* blocks = nullptr;   // (batch, head, row block, key block): the numbers of patterns.
  uint16_t* patterns = nullptr;  // (pattern, key / 16, row); set where a key is visible.
  FastDivmod repeat = 1;         // So many consecutive batch entries have the same planes.
  int batches, heads, row_blocks, key_blocks;
  int pattern_count;
  FastDivmod block_rows, block_keys;  // Both are multiples of 16.

  constexpr bool has_partial_blocks() const { return pattern_count > kFirstPartialPattern; }

  // A plane holds the scores of one head, and has a skip list of its own.
  CUTE_ATTN_HOST_DEVICE constexpr int64_t planes() const { return int64_t{batches} * heads; }
  CUTE_ATTN_HOST_DEVICE constexpr int plane(int batch, int head) const {
    return min(repeat.quotient(batch), batches - 1) * heads + min(head, heads - 1);
  }

  // Returns the word of a query that has this key's bit. Those of the block's next queries follow.
  CUTE_ATTN_HOST_DEVICE constexpr uint16_t* word(int plane, int query, int key) const {
    const int row = block_rows.divmod(query), column = block_keys.divmod(key);
    const unsigned number =
        blocks ? at(plane, min(query, row_blocks - 1), min(key, key_blocks - 1)) : plane;
    const unsigned last = pattern_count - 1, words_across = tile_of(block_keys, kWordKeys);
    const unsigned strip =
        (number < last ? number : last) * words_across + tile_of(column, kWordKeys);
    return patterns + (uint64_t{strip} * unsigned(block_rows) + unsigned(row));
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

  bool operator==(const MaskBits&) const = default;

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
