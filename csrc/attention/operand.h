// A tensor, as kernels address it.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// An operand is (batch, head, row, dim), with contiguous, 16-byte aligned rows. Strides count
// elements, and a stride of 0 broadcasts.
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

}  // namespace cute_attn
