// The parameters of combine.cuh.
#pragma once

#include "schedule/decode_work.h"

namespace cute_attn::passes {

constexpr int kLogCombineWarps = 3, kCombineWarps = 1 << kLogCombineWarps, kCombineBlocksPerSm = 3;

// A lane takes so many columns, or one where there are few results.
constexpr int kWideLane = 4;

struct CombineParams : ForwardCall {
  Partials partials;
  int splits;  // A list has its own for each query.
  FastDivmod wide_tiles, narrow_tiles, queries;
  WorkList list;
};

}  // namespace cute_attn::passes
