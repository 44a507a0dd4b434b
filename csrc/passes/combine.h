// The parameters of combine.cuh.
#pragma once

#include "schedule/query_tile.h"

namespace cute_attn::passes {

constexpr int kCombineWarps = 8, kCombineColumns = 4 * 32;

struct CombineParams : ForwardCall {
  Partials partials;
  int splits;
  FastDivmod column_tiles, queries;
};

}  // namespace cute_attn::passes
