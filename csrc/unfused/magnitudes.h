// How fp32 values are brought into the range of fp16, in which they travel as two parts.
//
// Each of the user's tensors is divided by one power of two, its unit, which is found from a
// sample. The parts then hold every value within 2^-23 to 2^6 times the sample's peak to 23 bits.
// The repack pass checks that this is enough; if not, a bf16x3 kernel takes the heads from that
// chunk on, or the call goes on with fp64 products.
#pragma once

#include "attention/problem.h"
#include "unfused/source.h"

namespace cute_attn::unfused {

constexpr int kFp32Parts = 2;
constexpr float kLowPartGain = 2048;  // Keeps the low part as far from underflow as the high one.

constexpr int kPeakExponent = 9;  // A sample's peak becomes about 2 to this power.

struct Magnitudes {
  float units[kUserRoles];
  float peaks[kUserRoles];  // The peaks cover the chunks that have been repacked so far.
  float delta_peak;
  int heads_left;  // It is 0 until the parts fail; see Problem.
};

// Where its sums are this short, or are those of a matrix and a vector, PyTorch's own fp32
// attention is more accurate than split products can be. Only the fp64 forward is batch-invariant.
constexpr int kLongestUnsplit = 16, kWidestUnsplit = 8;

constexpr bool needs_fp64(const Problem& problem) {
  return problem.dtypes.is_fp32() &&
         (problem.batch_invariant || min(problem.queries, problem.keys) <= kLongestUnsplit ||
          min(problem.dim, problem.dim_v) <= kWidestUnsplit);
}

}  // namespace cute_attn::unfused
