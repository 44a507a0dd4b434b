// The arguments and launch shapes of the memory-bound passes.
#pragma once

#include "schedule/params.h"

namespace cute_attn::passes {

constexpr int kPrePostWarps = 4, kPrePostColumns = 64;

constexpr int kCombineRows = 4;

constexpr int kPackThreads = 512;

struct PackParams {
  // Of 8-byte words. Null data for none.
  struct Result {
    Operand operand;
    bool of_keys;
    int heads, words;
    uint64_t filling = 0;
  };

  struct {
    Problem problem;
    Schedule schedule;
    bool by_keys;
  } pass;
  const int* offsets[2];  // The user's, of queries and of keys.
  int height;             // Of a tile.
  int* tile_ends;         // (batch): scratch.
  Result results[3];
};

constexpr int kAppendRows = 8;

// Any strides will do here.
struct AppendParams {
  struct Pair {
    Operand cache, fresh;
    int64_t cache_column_stride, fresh_column_stride;
    int dim;
  };

  Pair pairs[2];  // Keys and values.
  Lengths lengths;
  int batch, capacity;
  FastDivmod heads, tokens;
};

constexpr int kMaskThreads = 128;
constexpr int kCellsPerWarp = 8;

CUTE_ATTN_HOST_DEVICE constexpr int64_t summary_warps(const Mask& mask) {
  return mask.planes() * mask.cell_rows * ceil_div(mask.cell_columns, kCellsPerWarp);
}

struct SkipListParams {
  Mask mask;
  SkipList skip_list;
};

constexpr int kMergeRows = 8, kMergeThreads = 32 * kMergeRows;

// All contiguous.
struct MergeParams {
  int partials, dim;
  int64_t rows;
  const void* outs;   // (partial, row, dim)
  const float* lses;  // (partial, row)
  void* out;          // (row, dim)
  float* lse;         // (row)
  void* grad_outs;
  float* grad_lses;
};

}  // namespace cute_attn::passes
