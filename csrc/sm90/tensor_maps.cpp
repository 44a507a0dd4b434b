#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {

TensorMap Extent::map(const Bindings& bind, const Operand& operand, int box_rows) const {
  auto bytes = [&](int64_t stride) { return uint64_t(stride) * element_bytes; };
  const int swizzle_bytes = panel_bytes(tile_dim * element_bytes);
  const int entries = lengths.pages    ? lengths.page_count
                      : lengths.starts ? lengths.tokens + 1
                                       : batch;
  const int entry_rows = lengths.pages ? int{lengths.page_size} : lengths.rows_of_entry(rows);

  // A ragged view (see Lengths) starts kRaggedRows rows before its tensor, but a map's own address
  // must exist. So the map starts at the tensor, and a fifth dim leads back to the view. Kernels
  // always pass kRaggedRows = 2^30 as that coordinate, and its stride is 2^34 less one row. Their
  // product is 2^64 less kRaggedRows rows, and TMA's addresses wrap around at 2^64. For any other
  // tensor the fifth stride is 0.
  const uint64_t row_back = lengths.starts ? bytes(operand.row_stride) : 0;
  return bind.executor.encode(
      {.address = reinterpret_cast<uintptr_t>(operand.data) + row_back * Lengths::kRaggedRows,
       .sizes = {uint64_t(dim), uint64_t(entry_rows), uint64_t(heads), uint64_t(entries),
                 Lengths::kRaggedRows + 1},
       .byte_strides = {bytes(operand.row_stride), bytes(operand.head_stride),
                        bytes(operand.batch_stride), row_back ? (uint64_t{1} << 34) - row_back : 0},
       .box = {uint32_t(swizzle_bytes / element_bytes), uint32_t(box_rows), 1, 1, 1},
       .element_bytes = element_bytes,
       .swizzle_bytes = swizzle_bytes,
       .promotion_bytes = promotion_bytes});
}

Extents::Extents(const Problem& problem, int tile_dim, int tile_dim_v) {
  auto of_queries = [&](int dim, int tile, Dtype dtype) {
    return Extent{problem.batch, problem.heads,   problem.queries,      dim,
                  tile,          bytes_of(dtype), problem.query_lengths};
  };
  auto of_keys = [&](int dim, int tile, Dtype dtype) {
    return Extent{problem.batch, problem.kv_heads(), problem.keys,       dim,
                  tile,          bytes_of(dtype),    problem.key_lengths};
  };
  q = of_queries(problem.dim, tile_dim, problem.dtypes.query);
  k = of_keys(problem.dim, tile_dim, problem.dtypes.key_value);
  v = of_keys(problem.dim_v, tile_dim_v, problem.dtypes.key_value);
  out = of_queries(problem.dim_v, tile_dim_v, problem.dtypes.output);
}

// The stride of 0 along a broadcast dim repeats the mask.
TensorMap mask_map(const Bindings& bind, int tile_queries, int tile_keys) {
  const Problem& problem = bind.call.problem;
  const Mask& mask = problem.mask;
  if (!mask.is_tileable() || mask.is_key_mask()) return {};
  const Extent extent{
      problem.batch / mask.repeat,   problem.heads, problem.queries, problem.keys, tile_keys,
      bytes_of(problem.dtypes.query)};
  const Operand operand{const_cast<void*>(mask.data), mask.batch_stride, mask.head_stride,
                        mask.query_stride};
  return extent.map(bind, operand, tile_queries);
}

}  // namespace cute_attn::sm90
