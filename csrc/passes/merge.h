// The parameters and the launch of merge.cuh.
#pragma once

#include "launch/kernel.h"
#include "passes/image.h"
#include "tile/dtype.h"

namespace cute_attn::passes {

constexpr int kMergeRows = 8, kMergeThreads = 32 * kMergeRows;

// All tensors are contiguous.
struct MergeParams {
  int partials, dim;
  int64_t rows;
  const void* outs;   // (partial, row, dim)
  const float* lses;  // (partial, row)
  void* out;          // (row, dim)
  float* lse;         // (row)
  void* grad_outs;
  float* grad_lses;
};

inline void run_merge(Pass pass, Dtype dtype, const MergeParams& params, Executor& executor) {
  const std::string_view name = pass == Pass::forward ? "merge" : "merge_backward";
  executor.launch(pass_kernel(name, name_of(dtype), kMergeThreads),
                  (params.rows + kMergeRows - 1) / kMergeRows, &params, sizeof(params));
}

}  // namespace cute_attn::passes
