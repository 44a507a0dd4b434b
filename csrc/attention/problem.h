// What a call computes, apart from where its tensors are.
#pragma once

#include "attention/band.h"

namespace cute_attn {

enum class Dtype { fp16, bf16 };

// One batch entry: where its rows start in the tensors, and which keys its queries see.
struct Sequence {
  int first_query, first_key;
  Band band;
};

struct Problem {
  Dtype dtype;
  int batch, heads;
  Divisor group;  // Query heads per K/V head.
  int queries, keys;
  int dim, dim_v;  // Multiples of 8.
  float scale;
  Window window;

  CUTE_ATTN_HOST_DEVICE constexpr int kv_head(int head) const { return group.quotient(head); }
  CUTE_ATTN_HOST_DEVICE constexpr int kv_heads() const { return kv_head(heads); }

  CUTE_ATTN_HOST_DEVICE constexpr Sequence sequence(int /*batch*/) const {
    return {0, 0, Band::of(queries, keys, window)};
  }

  CUTE_ATTN_HOST_DEVICE constexpr int64_t flat_head(int batch_index, int head) const {
    return int64_t{batch_index} * heads + head;
  }
};

}  // namespace cute_attn
