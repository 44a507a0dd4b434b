// The parameters and the launch of list_work.cuh.
#pragma once

#include "passes/pack.h"
#include "schedule/decode_work.h"

namespace cute_attn::passes {

// What the pass knows of a sequence. Its counts are those of one K/V head.
struct SequenceWork {
  Span queries, keys;
  GqaPacking gqa;
  int steps;         // Its longest tile of queries takes so many.
  float mean_steps;  // So does a mean one.
  Range segments;    // These are all that its queries see.

  int splits;
  int end;          // Its work tiles end here, counted through the batch.
  int rank, place;  // They go to this place among those of their rank.
  int first_partial, first_split_query;
};

// The pass keeps so many in shared memory. A larger batch has them in scratch.
constexpr int kSequencesInShared = 256;

struct ListLimits {
  int blocks;  // The decoding kernel has so many.
  int tile_queries, tile_keys;
  int work_tiles, partial_rows;  // There is room for so many.
};

// These times count a block's steps.
struct ListCosts {
  float work_tile, partial_row;
  float straggling, memory_queue_share;  // See cost_model.def.
};

// The memory would idle during the pass, so L2 fetches the last keys of each sequence in a cache.
struct KeyPrefetch {
  struct Side {
    Operand in_bytes;
    int row_bytes;
  };

  Side sides[2];
  FastDivmod keys;
  int threads;  // Each takes one key of one K/V head.
};

struct ListWorkParams : PackParams {
  WorkList list;
  SequenceWork* sequences;
  ListLimits limits;
  ListCosts costs;
  GqaPacking packing_of_one, packing_of_most;  // Most sequences have so many queries.
  KeyPrefetch prefetch;
};

struct PlannedWorkList {
  ListLimits limits = {};
  Scratch<WorkQueues> queues = {};
  Scratch<DecodeWork> work = {};
  Scratch<SplitQuery> split_queries = {};
  FastDivmod kv_heads = {};

  WorkList bound(const Bindings& bind) const {
    return {bind(queues), bind(work), bind(split_queries), kv_heads};
  }
};

// A work tile costs `steps_to_start` beside its own steps.
PlannedWorkList plan_list_work(const Job& job, Plan& plan, double steps_to_start);

}  // namespace cute_attn::passes
