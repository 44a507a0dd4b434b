#include "dispatch/tensor_map.h"

#include <cudaTypedefs.h>

#include <bit>

#include "dispatch/runtime.h"

namespace cute_attn {
namespace {

// Through the runtime, so that the library loads where there is no driver to link to.
PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static void* const function = [] {
    void* found = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                                cudaEnableDefault, nullptr),
               "finding the driver's TMA functions");
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// The sizes of a tensor, and the width of the tiles that hold it.
struct Extent {
  int batch, heads, rows, dim;
  int tile_dim;

  sm90::TensorMap map(const Operand& operand, int tile_rows) const {
    auto bytes = [](int64_t stride) { return cuuint64_t(stride) * sm90::kElementBytes; };
    const cuuint32_t panel = panel_width(tile_dim);
    const cuuint64_t sizes[] = {cuuint64_t(dim), cuuint64_t(rows), cuuint64_t(heads),
                                cuuint64_t(batch)};
    const cuuint64_t strides[] = {bytes(operand.row_stride), bytes(operand.head_stride),
                                  bytes(operand.batch_stride)};
    const cuuint32_t box[] = {panel, cuuint32_t(tile_rows), 1, 1}, steps[] = {1, 1, 1, 1};
    CUtensorMap map;
    const CUresult status =
        encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, operand.data, sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE,
                  panel == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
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
      : q{p.batch, p.heads, p.queries, p.dim, geometry.dim},
        k{p.batch, p.kv_heads(), p.keys, p.dim, geometry.dim},
        v{p.batch, p.kv_heads(), p.keys, p.dim_v, geometry.dim_v},
        out{p.batch, p.heads, p.queries, p.dim_v, geometry.dim_v} {}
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
  const auto [q, k, v, out] = Extents(params.problem, geometry);
  return {params,
          q.map(params.q, geometry.queries),
          k.map(params.k, geometry.keys),
          v.map(params.v, geometry.keys),
          out.map(params.out, sm90::kWarpRows),
          mask_map(params.problem, geometry)};
}

sm90::BackwardParams with_tensor_maps(const BackwardParams& params, const Geometry& geometry) {
  const auto [q, k, v, out] = Extents(params.problem, geometry);
  return {params,
          q.map(params.q, geometry.queries),
          k.map(params.k, geometry.keys),
          v.map(params.v, geometry.keys),
          out.map(params.grad_out, geometry.queries),
          k.map(params.grad_k, sm90::kWarpRows),
          v.map(params.grad_v, sm90::kWarpRows),
          mask_map(params.problem, geometry)};
}

sm90::BlockedParams with_tensor_maps(const blocked::Params& params, int inputs) {
  constexpr int kBox = 64;
  auto map = [](const blocked::Source& source, int rows) {
    return Extent{source.batch, source.heads, source.rows, source.columns, kBox}.map(source.operand,
                                                                                     rows);
  };
  sm90::BlockedParams extended{params};
  for (int i = 0; i < inputs; ++i) extended.input_maps[i] = map(params.inputs[i], kBox);
  for (int i = 0; i < inputs / 2; ++i) {
    if (params.phase == blocked::Phase::scores) {
      extended.output_maps[i] = map(params.scores[i], sm90::kWarpRows);
    } else if (params.problem.dtype != Dtype::fp32) {
      extended.output_maps[i] = map(params.products[i].result, sm90::kWarpRows);
    }
  }
  return extended;
}

}  // namespace cute_attn
