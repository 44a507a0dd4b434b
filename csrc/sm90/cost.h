// The terms of cost that come with TMA.
#pragma once

#include "launch/cost.h"

namespace cute_attn::sm90 {

constexpr double kTimeToSetUpTma = 2;

// These add to a work tile's overhead. Where results leave through the buffers of K or V, the next
// load waits for them. And TMA pays dearly for a row of a box that starts inside a 32-byte sector.
constexpr double kStepsToStoreThroughKeys = 1, kStepsToStoreSplitSectors = 0.5;

// Returns whether every other one of adjacent rows starts inside a sector.
constexpr bool splits_sectors(int dim) { return dim % 16 != 0; }

}  // namespace cute_attn::sm90
