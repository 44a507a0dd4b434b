#include "dispatch/tensor_map.h"

#include <bit>

namespace cute_attn {
namespace {

PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static void* const function = driver_function("cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// The sizes of a tensor, and the width of the tiles that hold it.
struct Extent {
  int batch, heads, rows, dim;
  int tile_dim;
  Lengths lengths = {};
  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;

  sm90::TensorMap map(const Operand& operand, int tile_rows) const {
    auto bytes = [](int64_t stride) { return cuuint64_t(stride) * kHalfBytes; };
    const cuuint32_t panel = panel_bytes(tile_dim * kHalfBytes) / kHalfBytes;
    const int entries = lengths.pages    ? lengths.page_count
                        : lengths.starts ? lengths.tokens + 1
                                         : batch;
    const int entry_rows = lengths.pages ? int{lengths.page_size} : lengths.rows_of_entry(rows);
    // Windows start far before their tensor, but a map's own address must exist. The fifth
    // coordinate, always kRaggedRows, gets back there by wrapping around 2^64.
    const uint64_t back = lengths.starts ? bytes(operand.row_stride) : 0;
    const uintptr_t address =
        reinterpret_cast<uintptr_t>(operand.data) + back * Lengths::kRaggedRows;
    const cuuint64_t sizes[] = {cuuint64_t(dim), cuuint64_t(entry_rows), cuuint64_t(heads),
                                cuuint64_t(entries), Lengths::kRaggedRows + 1};
    const cuuint64_t strides[] = {bytes(operand.row_stride), bytes(operand.head_stride),
                                  bytes(operand.batch_stride),
                                  back ? (uint64_t{1} << 34) - back : 0};
    const cuuint32_t box[] = {panel, cuuint32_t(tile_rows), 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    CUtensorMap map;
    const CUresult status =
        encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, reinterpret_cast<void*>(address), sizes,
                  strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  panel == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B, promotion,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("cute_attn: the driver refused a TMA descriptor, with error " +
                               std::to_string(status));
    }
    return std::bit_cast<sm90::TensorMap>(map);
  }
};

struct Extents {
  Extent q, k, v, out;

  Extents(const Problem& p, const Geometry& geometry)
      : q{p.batch, p.heads, p.queries, p.dim, geometry.dim, p.query_lengths},
        k{p.batch, p.kv_heads(), p.keys, p.dim, geometry.dim, p.key_lengths},
        v{p.batch, p.kv_heads(), p.keys, p.dim_v, geometry.dim_v, p.key_lengths},
        out{p.batch, p.heads, p.queries, p.dim_v, geometry.dim_v, p.query_lengths} {}
};

// The stride of 0 along a broadcast dim repeats the mask.
sm90::TensorMap mask_map(const Problem& p, const Geometry& geometry) {
  const Mask& mask = p.mask;
  if (!mask.is_tileable()) return {};
  const Operand operand{const_cast<void*>(mask.data), mask.batch_stride, mask.head_stride,
                        mask.query_stride};
  return Extent{p.batch / mask.repeat, p.heads, p.queries, p.keys, geometry.keys}.map(
      operand, geometry.queries);
}

}  // namespace

sm90::ForwardParams with_tensor_maps(const ForwardParams& params, const Geometry& geometry) {
  auto [q, k, v, out] = Extents(params.problem, geometry);
  if (geometry.decodes) k.promotion = v.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  // A decoding variant builds its tiles from heads, and from pages.
  const int key_rows = sm90::rows_of_key_box(params.problem.key_lengths, geometry.keys);
  return {params,
          q.map(params.q, geometry.decodes ? sm90::kWarpRows : geometry.queries),
          k.map(params.k, key_rows),
          v.map(params.v, key_rows),
          geometry.decodes ? sm90::TensorMap{} : out.map(params.out, sm90::kWarpRows),
          mask_map(params.problem, geometry),
          params.out.row_stride == out.dim && out.dim % 16 != 0};
}

sm90::BackwardParams with_tensor_maps(const BackwardParams& params, const Geometry& geometry) {
  const auto [q, k, v, out] = Extents(params.problem, geometry);
  return {params,
          q.map(params.q, geometry.queries),
          k.map(params.k, geometry.keys),
          v.map(params.v, geometry.keys),
          params.pre_post.distance ? out.map(params.out, geometry.queries) : sm90::TensorMap{},
          out.map(params.grad_out, geometry.queries),
          geometry.whole_heads ? q.map(params.grad_q, sm90::kWarpRows) : sm90::TensorMap{},
          k.map(params.grad_k, sm90::kWarpRows),
          v.map(params.grad_v, sm90::kWarpRows),
          mask_map(params.problem, geometry)};
}

sm90::UnfusedParams with_tensor_maps(const unfused::Params& params, const Geometry&) {
  constexpr int kBox = 64;
  // The next step of a product reads the 128 bytes beside these.
  auto map = [&](const unfused::Source& source, int rows) {
    return Extent{source.batch,
                  source.heads,
                  source.rows,
                  source.columns,
                  kBox,
                  source.lengths,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B}
        .map(source.operand, rows);
  };
  sm90::UnfusedParams extended{params};
  for (int i = 0; i < params.input_count; ++i) extended.input_maps[i] = map(params.inputs[i], kBox);
  for (int i = 0; i < params.input_count / 2; ++i) {
    if (params.phase == unfused::Phase::scores) {
      extended.output_maps[i] = map(params.scores[i], sm90::kWarpRows);
    } else if (!params.problem.dtypes.is_fp32()) {
      extended.output_maps[i] = map(params.products[i].result, sm90::kWarpRows);
    }
  }
  return extended;
}

}  // namespace cute_attn
