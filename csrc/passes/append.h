// The parameters and the launch of append.cuh.
#pragma once

#include "attention/lengths.h"
#include "passes/image.h"
#include "tile/dtype.h"

namespace cute_attn::passes {

constexpr int kAppendRows = 8;

// These tensors may have any strides.
struct AppendParams {
  struct Pair {
    Operand cache, fresh;
    int64_t cache_column_stride, fresh_column_stride;
    int dim;
  };

  Pair pairs[2];  // These are the keys and the values.
  Lengths lengths;
  int batch, capacity;
  FastDivmod heads, tokens;
};

inline void run_append(Dtype dtype, const AppendParams& params, Executor& executor) {
  const int rows = 2 * params.batch * params.heads * params.tokens;
  if (rows == 0) return;
  executor.launch(pass_kernel("append", dtype == Dtype::fp32 ? "fp32" : "half", 32 * kAppendRows),
                  ceil_div(rows, kAppendRows), &params, sizeof(params));
}

}  // namespace cute_attn::passes
