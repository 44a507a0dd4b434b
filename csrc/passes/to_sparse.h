// The parameters and the launch of to_sparse.cuh.
#pragma once

#include "attention/mask_bits.h"
#include "passes/image.h"

namespace cute_attn::passes {

constexpr int kSparseBlock = 64;  // A block has so many rows and keys.
constexpr int kToSparseWarps = 4;

struct ToSparseParams {
  const uint8_t* mask;  // (plane, query, key)
  int64_t plane_stride, query_stride, key_stride;
  int queries, keys;
  bool is_aligned;  // Rows are contiguous, and start at multiples of 16 bytes.
  int block_count;
  FastDivmod row_blocks, key_blocks;
  int* blocks;
  uint16_t* patterns;
};

inline void run_to_sparse(const ToSparseParams& params, Executor& executor) {
  const int patterns = params.block_count + MaskBits::kFirstPartialPattern;
  executor.launch(pass_kernel("to", "sparse", 32 * kToSparseWarps),
                  ceil_div(patterns, kToSparseWarps), &params, sizeof(params));
}

}  // namespace cute_attn::passes
