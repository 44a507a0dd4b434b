// Lets kernels skip the tiles that an additive mask fills with -10000, -1e9 or finfo.min.
//
// Unlike -inf, a fill does not always give a weight of 0: a row may be wholly filled, or a score
// large enough to climb out. A cell counts as hidden only where neither can happen:
//
//   - Each of its rows has an anchor, a key inside the band whose mask value is at least kAnchor.
//   - No score exceeds B = |scale| max ||q|| max ||k|| in magnitude.
//   - The cell's values lie so far below kAnchor - 2 B that their exponentials underflow.
//
// The summarize pass notes each cell's anchors and depth, `bound_scores` finds the anchored rows
// and the norms, and `build_skip_list` draws the conclusion.
#pragma once

#include "attention/call.h"

namespace cute_attn::passes {

constexpr float kAnchor = -256;
constexpr int kNormThreads = 512, kNormBlocksPerSm = 2;

// These are bits of floats, which order as integers do, with NaN above infinity.
struct SquaredNorms {
  uint32_t query, key;
};

// Its pointers are null if fills are not skipped.
struct Fills {
  // For each cell, the biased exponent of minus its largest value, or 0 unless that is negative.
  uint8_t* depths;
  uint32_t* anchors;     // For each cell, a bit for each row that has an anchor in it.
  uint8_t* is_anchored;  // For each row of cells, whether all of its rows have one.
  SquaredNorms* norms;   // Each block of `bound_scores` has the largest that it met.
  int norm_count;
};

struct SummaryParams {
  Problem problem;
  Fills fills;
};

struct BoundParams : ForwardCall {
  Fills fills;
};

}  // namespace cute_attn::passes
