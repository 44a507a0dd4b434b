// Makes a sparse mask of a dense bool one. The host cannot know how many blocks are partial, so
// every block gets a pattern of its own, which only a partial one uses.
#pragma once

#include "passes/summarize.cuh"
#include "passes/to_sparse.h"

namespace cute_attn::passes {

// Past the mask's edges a word repeats the last row and key.
CUTE_DEVICE uint16_t word_at(const ToSparseParams& params, int plane, int query, int key) {
  const uint8_t* row = params.mask + plane * params.plane_stride +
                       min(query, params.queries - 1) * params.query_stride;
  if (params.is_aligned && key + MaskBits::kWordKeys <= params.keys)
    return whole_word(row + key).visible;
  MaskWord word;
  CUTE_UNROLL
  for (int i = 0; i < MaskBits::kWordKeys; ++i)
    word.note(i, row[min(key + i, params.keys - 1) * params.key_stride]);
  return word.visible;
}

// A warp writes a pattern, and a lane the words of 16 keys for eight of its rows.
CUTE_DEVICE void to_sparse(const ToSparseParams& params) {
  constexpr int kAcross = kSparseBlock / MaskBits::kWordKeys, kRows = kSparseBlock * kAcross / 32;
  const int number = blockIdx.x * kToSparseWarps + warp_index();
  const int block = number - MaskBits::kFirstPartialPattern;
  if (block >= params.block_count) return;
  const int across = lane_index() % kAcross, first_row = lane_index() / kAcross * kRows;

  struct alignas(2 * kRows) {
    uint16_t words[kRows];
  } bits;
  if (block < 0) {
    for (uint16_t& word : bits.words) word = number == MaskBits::kOpenPattern ? 0xffff : 0;
  } else {
    int plane = block;
    const int key = params.key_blocks.divmod(plane) * kSparseBlock + across * MaskBits::kWordKeys;
    const int query = params.row_blocks.divmod(plane) * kSparseBlock + first_row;
    uint32_t some = 0, all = 0xffff;
    CUTE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      bits.words[i] = word_at(params, plane, query + i, key);
      some |= bits.words[i], all &= bits.words[i];
    }
    const bool has_visible = any_lane(some), has_hidden = any_lane(all != 0xffff);
    if (lane_index() == 0) {
      params.blocks[block] = !has_visible  ? MaskBits::kHiddenPattern
                             : !has_hidden ? MaskBits::kOpenPattern
                                           : number;
    }
  }
  uint16_t* words = params.patterns + (int64_t{number} * kAcross + across) * kSparseBlock;
  *reinterpret_cast<decltype(bits)*>(words + first_row) = bits;
}

}  // namespace cute_attn::passes
