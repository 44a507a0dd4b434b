// Reads a mask once, and writes its bits and cells.
#pragma once

#include "passes/fills.cuh"
#include "passes/summarize.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

// Up to 16 keys of one query, a bit each.
struct MaskWord {
  uint32_t visible = 0, valued = 0;
  float largest = -kInfinity;

  CUTE_DEVICE void note(int key, uint8_t value) { visible |= uint32_t(value != 0) << key; }
  CUTE_DEVICE void note(int key, float value) {
    visible |= uint32_t(value != -kInfinity) << key;
    valued |= uint32_t(value != -kInfinity && value != 0) << key;
    largest = max_or_nan(largest, value);
  }
  template <class Element>
  CUTE_DEVICE void note(int key, Element value) {
    note(key, float(value));
  }
};

// Reads 16 keys at an aligned address.
template <class Value>
CUTE_DEVICE MaskWord whole_word(const Value* values) {
  MaskWord word;
  CUTE_UNROLL
  for (int first = 0; first < Mask::kCellKeys; first += kVector<Value>) {
    const uint4 vector = __ldg(reinterpret_cast<const uint4*>(values + first));
    if constexpr (sizeof(Value) == 1) {
      // The product gathers the lowest bit of four bytes.
      auto nibble = [](uint32_t bytes) { return __vsetne4(bytes, 0) * 0x10204080 >> 28; };
      word.visible =
          nibble(vector.x) | nibble(vector.y) << 4 | nibble(vector.z) << 8 | nibble(vector.w) << 12;
    } else {
      CUTE_UNROLL
      for (int i = 0; i < kVector<Value>; ++i)
        word.note(first + i, reinterpret_cast<const Value*>(&vector)[i]);
    }
  }
  return word;
}

// Writes what Fills holds of a cell. The warp's lanes have its words as `summarize` says.
template <int kQueries>
CUTE_DEVICE void note_fills(const SummaryParams& params, const MaskWord (&words)[kQueries],
                            int query, int key, int64_t cell) {
  const Problem& problem = params.problem;
  const Band band = problem.longest_band();
  uint32_t anchors = 0, depth = depth_of(-kInfinity);
  CUTE_UNROLL
  for (int i = 0; i < kQueries; ++i) {
    // Where one row of the mask serves all queries, they must all see the word.
    const Range rows =
        problem.mask.query_stride ? Range{query + i, query + i + 1} : Range{0, problem.queries};
    const bool is_seen = rows.end - 1 + band.lower <= key &&
                         min(key + Mask::kCellKeys, band.columns) <= rows.begin + band.upper + 1;
    anchors |= uint32_t(is_seen && words[i].largest >= kAnchor) << (query + i) % Mask::kCellQueries;
    depth = ::min(depth, depth_of(words[i].largest));
  }
  CUTE_UNROLL
  for (int lanes = kQueries; lanes < 32; lanes *= 2) {
    anchors |= __shfl_xor_sync(kWholeWarp, anchors, lanes);
    depth = ::min(depth, __shfl_xor_sync(kWholeWarp, depth, lanes));
  }
  if (cell >= 0) params.fills.anchors[cell] = anchors, params.fills.depths[cell] = depth;
}

// A thread takes 16 keys of kQueries queries, and a warp a row of as many cells.
template <class Value, int kQueries>
CUTE_DEVICE void summarize_cells(const SummaryParams& params) {
  const Problem& problem = params.problem;
  constexpr int kCellsPerWarp = kQueries;
  const Mask& mask = problem.mask;
  const int64_t warp = int64_t{blockIdx.x} * (kMaskThreads / 32) + warp_index();
  if (warp >= summary_warps(mask)) return;
  const int across = ceil_div(mask.cell_columns, kCellsPerWarp);
  const int64_t flat_row = warp / across, plane = flat_row / mask.cell_rows;
  const int cell_row = flat_row % mask.cell_rows;
  const int cell_column = warp % across * kCellsPerWarp + lane_index() % kCellsPerWarp;
  const int query = cell_row * Mask::kCellQueries + lane_index() / kCellsPerWarp * kQueries;
  const int key = cell_column * Mask::kCellKeys;
  const bool exists = cell_column < mask.cell_columns;
  const int queries = exists ? min(problem.queries - query, kQueries) : 0;
  const int keys = min(problem.keys - key, Mask::kCellKeys);
  const Value* first =
      static_cast<const Value*>(mask.data) +
      mask.offset(plane / mask.heads * mask.repeat, plane % mask.heads, query, key);

  MaskWord words[kQueries];
  if (mask.alignment == 16 && keys == Mask::kCellKeys && queries == kQueries) {
    CUTE_UNROLL
    for (int i = 0; i < kQueries; ++i) {
      words[i] = whole_word(first + i * mask.query_stride);
    }
  } else {
#pragma unroll(kQueries == 1 ? Mask::kCellKeys : 1)
    for (int j = 0; j < Mask::kCellKeys; ++j) {
      CUTE_UNROLL
      for (int i = 0; i < kQueries; ++i) {
        const bool is_inside = i < queries && j < keys;
        words[i].note(j, is_inside ? first[i * mask.query_stride + j * mask.key_stride]
                                   : Value(sizeof(Value) == 1 ? 0 : -kInfinity));
      }
    }
  }

  struct alignas(2 * kQueries) Bits {
    uint16_t words[kQueries];
  } bits;
  uint32_t flags = 0;
  CUTE_UNROLL
  for (int i = 0; i < kQueries; ++i) {
    bits.words[i] = words[i].visible;
    if (words[i].visible) flags |= kVisible;
    if (words[i].valued) flags |= kValued;
    if (i < queries && words[i].visible != low_bits(keys)) flags |= kHidden;
  }
  CUTE_UNROLL
  for (int lanes = kCellsPerWarp; lanes < 32; lanes *= 2)
    flags |= __shfl_xor_sync(kWholeWarp, flags, lanes);
  const int64_t cell =
      exists && lane_index() < kCellsPerWarp ? flat_row * mask.cell_columns + cell_column : -1;
  if (sizeof(Value) > 1 && params.fills.depths) note_fills(params, words, query, key, cell);
  if (!exists) return;
  *reinterpret_cast<Bits*>(mask.bits.word(plane, query, key)) = bits;
  if (cell >= 0) mask.cells[cell] = flags;
}

template <class Value>
CUTE_DEVICE void summarize(const SummaryParams& params) {
  if (cells_per_warp(params.problem.mask) == 1) return summarize_cells<Value, 1>(params);
  summarize_cells<Value, kMostCellsPerWarp>(params);
}

}  // namespace cute_attn::passes
