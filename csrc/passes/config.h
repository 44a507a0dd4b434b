// The arguments and launch shapes of the memory-bound passes.
#pragma once

#include "attention/params.h"

namespace cute_attn::passes {

// A block takes this many queries of one head. Every backward tile is a multiple of it.
constexpr int kQueriesPerBlock = 32;
constexpr int kMaxPrepareThreads = 256;
constexpr int kFinalizeThreads = 128;

constexpr int prepare_threads(const Problem& problem) {
  return kMaxPrepareThreads / (problem.dim_v <= 32 ? 2 : 1);
}

struct QueryBlock {
  Sequence sequence;
  int head;
  int first_query;     // Negative if the block's place in the workspace is no sequence's.
  int64_t first_tile;  // Of this head of the sequence, in the workspace.
};

constexpr int64_t query_blocks(const BackwardParams& params) {
  const Workspace& workspace = params.workspace;
  return workspace.tile_count(params.problem) * (workspace.tile_queries / kQueriesPerBlock);
}

CUTE_ATTN_HOST_DEVICE QueryBlock query_block(const BackwardParams& params, unsigned index) {
  const Problem& problem = params.problem;
  const Workspace& workspace = params.workspace;
  const unsigned per_head = workspace.tiles * (workspace.tile_queries / kQueriesPerBlock);
  int batch = index / per_head, query = index % per_head * kQueriesPerBlock;
  const int head = problem.heads.take(batch);
  if (problem.is_packed()) {
    auto first_query = [&](int i) {
      return workspace.packed_tile(i, problem.query_lengths.starts[i]) * workspace.tile_queries;
    };
    batch = first_where({1, problem.batch}, [&](int i) { return first_query(i) > query; }) - 1;
    query -= first_query(batch);
  }
  const Sequence sequence = problem.sequence(batch);
  return {sequence, head, query, workspace.first_tile(problem, sequence, head)};
}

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
  Divisor heads, tokens;
};

constexpr int kMaskThreads = 128;
constexpr int kCellsPerWarp = 8;

CUTE_ATTN_HOST_DEVICE constexpr int64_t summary_warps(const Mask& mask) {
  return mask.planes() * mask.cell_rows * tiles_in(mask.cell_columns, kCellsPerWarp);
}

struct LinkParams {
  Mask mask;
  Links links;
};

constexpr int kMergeRows = 8, kMergeThreads = 32 * kMergeRows;

// All contiguous.
struct MergeParams {
  int parts, dim;
  int64_t rows;
  const void* outs;   // (part, row, dim)
  const float* lses;  // (part, row)
  void* out;          // (row, dim)
  float* lse;         // (row)
  void* grad_outs;
  float* grad_lses;
};

}  // namespace cute_attn::passes
