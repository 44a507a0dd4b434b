// Stores a block's tile of an additive mask's gradient.
#pragma once

#include "schedule/mask_gradient.h"
#include "tile/numeric.cuh"

namespace cute_attn {

template <class Element, class Sum>
CUTE_DEVICE void store_mask_gradient(const MaskGradient& gradient, const MaskGradient::Block& block,
                                     const Sum& sum) {
  auto store = [&](auto* data) {
    using Value = std::remove_pointer_t<decltype(data)>;
    const int64_t rows = gradient.rows, columns = gradient.columns;
    Tensor plane = make_tensor(make_gmem_ptr(data + block.plane * rows * columns),
                               make_layout(make_shape(rows, columns), LayoutRight{}));
    sum.for_each([&](int r, int c) {
      const int row = block.query_tile * gradient.tile_queries + sum.row(r);
      const int column = block.key_tile * gradient.tile_keys + sum.column(c);
      if (row < gradient.rows && column < gradient.columns) plane(row, column) = Value(sum(r, c));
    });
  };
  if (gradient.is_fp32) {
    store(static_cast<float*>(gradient.data));
  } else {
    store(static_cast<Element*>(gradient.data));
  }
}

}  // namespace cute_attn
