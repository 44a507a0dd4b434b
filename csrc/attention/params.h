// The arguments that kernels receive.
#pragma once

#include "attention/mask_gradient.h"
#include "attention/problem.h"
#include "attention/schedule.h"
#include "attention/workspace.h"

namespace cute_attn {

// A (batch, head, row, dim) tensor with 16-byte aligned, contiguous rows. Strides count elements,
// and 0 broadcasts.
struct Operand {
  static constexpr int64_t kMaxRowBytes = 0xffffffff;  // A row's address is one 32-bit product.

  void* data;
  int64_t batch_stride, head_stride, row_stride;

  template <class Element>
  CUTE_ATTN_HOST_DEVICE Element* row(int batch, int head, int index) const {
    return static_cast<Element*>(data) + batch * batch_stride + head * head_stride +
           index * row_stride;
  }
};

// A query's log-sum-exp is shift + rest. The shift is 0 unless the row's maximum is so far from 0
// that one float could not hold both it and the logarithm of the sum.
struct alignas(8) SplitLse {
  float shift, rest;
};

struct ForwardParams {
  Problem problem;
  Operand q, k, v, out;
  SplitLse* lse;  // (flat head, query); null when nobody needs it.
  Schedule schedule;
  Links key_links;
};

struct BackwardParams {
  Problem problem;
  Operand q, k, v, out;
  Operand grad_out, grad_q, grad_k, grad_v;
  const SplitLse* lse;
  const float* grad_lse;  // (flat head, query), or null.
  float* sink_terms;      // (flat head, query): what each adds to its sink's gradient. Or null.
  Workspace workspace;
  Schedule schedule;
  Links query_links;
  Links key_links;  // For Turnstile.
};

struct MaskGradientParams : BackwardParams {
  MaskGradient gradient;
};

enum class Pass { forward, backward, mask_gradient };

// What the host needs to know of a kernel's configuration.
struct Geometry {
  int dim, dim_v;     // The largest head dims it serves.
  int queries, keys;  // One tile of scores.
  int threads;
  int shared_bytes;
  bool all_keys = false;  // It serves only calls whose keys fit one tile.
  int columns = 0;        // Of a blocked variant's products; 0 for a fused one.
  int parts = 1;          // Of a value; more than 1 for fp32.
  int slice = 0;          // Columns of the head dim that it takes at a time, if not all.
};

}  // namespace cute_attn
