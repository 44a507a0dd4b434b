// The parameters of combine.cuh.
#pragma once

#include "schedule/decode_work.h"

namespace cute_attn::passes {

constexpr int kCombineWarps = 8, kCombineColumns = 4 * 32, kCombineBlocksPerSm = 4;

struct CombineParams : ForwardCall {
  Partials partials;
  int splits;  // A list has its own for each query.
  FastDivmod column_tiles, queries;
  WorkList list;
};

}  // namespace cute_attn::passes
