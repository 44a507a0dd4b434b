// The parameters and the launch of pack.cuh.
#pragma once

#include "launch/plan.h"

namespace cute_attn::passes {

constexpr int kPackThreads = 512;

struct PackParams {
  // A result, as rows of 8-byte words. Its data is null if it is not used.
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
  const int* offsets[2];  // These are the user's offsets of the queries and of the keys.
  int height;             // A work tile has so many rows.
  int* tile_ends;         // (batch); see PrePost::tile_ends.
  Result results[3];
};

// The pass has so many blocks beside its first.
constexpr int kClearingBlocks = 64;

// Makes room for the safe offsets of a packed problem.
void plan_offsets(const Problem& problem, Plan& plan);

// Returns the parameters of a pass that lists no tiles.
PackParams pack_params(const Bindings& bind, bool by_keys);

// Plans the pass if the problem is packed, and returns its `tile_ends`. If there is a schedule, the
// pass lists its tiles and clears its counter.
Scratch<int> plan_pack(const Job& job, Plan& plan, PlannedSchedule* schedule);

}  // namespace cute_attn::passes
