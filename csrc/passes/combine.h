// The parameters of combine.cuh.
#pragma once

#include "schedule/query_tile.h"

namespace cute_attn::passes {

constexpr int kCombineRows = 4;

struct CombineParams : ForwardCall {
  Partials partials;
  int splits;
};

}  // namespace cute_attn::passes
