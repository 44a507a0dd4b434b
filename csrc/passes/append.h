// The parameters and the launch of append.cuh.
#pragma once

#include "attention/problem.h"
#include "passes/image.h"

namespace cute_attn::passes {

constexpr int kAppendWarps = 8;

// Rotary position embedding turns pairs of columns: neighbours if interleaved, and otherwise the
// same column of two halves. A position past the tables takes their last row.
struct Rotary {
  const void *cos = nullptr, *sin = nullptr;  // (positions, pairs), contiguous
  int positions = 0, pairs = 0;
  bool is_interleaved = false;
  bool is_fp32 = false;  // Otherwise the tables have Q's dtype.
};

// These tensors may have any strides.
struct RowCopy {
  Operand source, target;
  int64_t source_column_stride, target_column_stride;
  int dim;
  FastDivmod heads, tokens;
  int rows = 0;  // It counts all batch entries and heads.
};

// If the problem is packed, its offsets are still the user's.
struct AppendParams {
  Problem problem;
  RowCopy keys, values;
  RowCopy queries = {};  // They are copied only to be rotated.
  Rotary rotary = {};
};

inline void run_append(const AppendParams& params, Executor& executor) {
  const int rows = params.keys.rows + params.queries.rows;
  if (rows == 0) return;
  executor.launch(pass_kernel("append", name_of(params.problem.dtypes.query), 32 * kAppendWarps),
                  ceil_div(rows, kAppendWarps), &params, sizeof(params));
}

}  // namespace cute_attn::passes
