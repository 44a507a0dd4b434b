// The launch shape of the memory-bound passes around the backward.
#pragma once

#include "attention/params.h"

namespace cute_attn::passes {

// A block takes this many queries of one head. Every backward tile is a multiple of it.
constexpr int kQueriesPerBlock = 32;
constexpr int kPrepareThreads = 256;
constexpr int kFinalizeThreads = 128;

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

}  // namespace cute_attn::passes
