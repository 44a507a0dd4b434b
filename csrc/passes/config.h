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
  int64_t flat_head;
  int batch, head, first_query;
};

constexpr int64_t query_blocks(const BackwardParams& params) {
  return int64_t{params.problem.batch} * params.problem.heads *
         (params.workspace.queries / kQueriesPerBlock);
}

CUTE_ATTN_HOST_DEVICE QueryBlock query_block(const BackwardParams& params, unsigned index) {
  const unsigned per_head = params.workspace.queries / kQueriesPerBlock;
  const unsigned flat_head = index / per_head, heads = params.problem.heads;
  return {flat_head, int(flat_head / heads), int(flat_head % heads),
          int(index % per_head * kQueriesPerBlock)};
}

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
