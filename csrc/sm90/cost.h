// What TMA adds to the terms of cost.
#pragma once

#include "launch/cost.h"

namespace cute_attn::sm90 {

// Returns whether every other one of adjacent rows starts inside a 32-byte sector, for which TMA
// pays dearly.
constexpr bool splits_sectors(int dim) { return dim % 16 != 0; }

}  // namespace cute_attn::sm90
