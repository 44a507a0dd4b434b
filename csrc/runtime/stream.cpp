#include "runtime/stream.h"

#include <bit>
#include <map>
#include <mutex>
#include <tuple>

#include "runtime/device.h"
#include "runtime/images.h"

namespace cute_attn {
namespace {

cudaKernel_t loaded(const Kernel& kernel, int device) {
  static std::mutex mutex;
  static std::map<std::string_view, cudaLibrary_t> libraries;
  static std::map<std::tuple<std::string_view, std::string_view, int>, cudaKernel_t> kernels;
  const std::lock_guard lock(mutex);
  cudaKernel_t& handle = kernels[{kernel.name, kernel.suffix, device}];
  if (handle) return handle;

  cudaLibrary_t& library = libraries[kernel.image];
  if (!library) {
    check_cuda(cudaLibraryLoadData(&library, find_image(kernel.image)->fatbin, nullptr, nullptr, 0,
                                   nullptr, nullptr, 0),
               "loading device code");
  }
  const std::string symbol =
      "cute_attn_" + std::string(kernel.name) + "_" + std::string(kernel.suffix);
  cudaKernel_t found;
  check_cuda(cudaLibraryGetKernel(&found, library, symbol.c_str()), "finding " + symbol);
  check_cuda(cudaKernelSetAttributeForDevice(found, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             kernel.shared_bytes, device),
             "reserving shared memory for " + symbol);
  return handle = found;
}

}  // namespace

void Stream::launch(const Kernel& kernel, int64_t blocks, const void* params, size_t /*bytes*/) {
  void* arguments[] = {const_cast<void*>(params)};
  check_cuda(cudaLaunchKernel(loaded(kernel, device_), dim3(blocks), dim3(kernel.threads),
                              arguments, kernel.shared_bytes, stream_),
             "launching a kernel");
}

void Stream::clear(void* data, int64_t bytes) {
  check_cuda(cudaMemsetAsync(data, 0, bytes, stream_), "clearing memory");
}

TensorMap Stream::encode(const TensorMapSpec& spec) {
  static const auto encode_tiled = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
      driver_function("cuTensorMapEncodeTiled"));
  constexpr cuuint32_t kSteps[TensorMapSpec::kRank] = {1, 1, 1, 1, 1};
  // TMA only copies, so the size of an element is all that it needs to know.
  const auto type = spec.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : spec.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                              : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle =
      spec.swizzle_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  const auto promotion = spec.promotion_bytes == 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult status =
      encode_tiled(&map, type, spec.kRank, reinterpret_cast<void*>(spec.address), spec.sizes,
                   spec.byte_strides, spec.box, kSteps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                   promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cute_attn: the driver refused a TMA descriptor, with error " +
                             std::to_string(status));
  }
  return std::bit_cast<TensorMap>(map);
}

}  // namespace cute_attn
