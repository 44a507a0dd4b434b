#include "runtime/stream.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <tuple>

#include "passes/image.h"
#include "runtime/device.h"
#include "runtime/images.h"

namespace cute_attn {
namespace {

std::mutex mutex;  // It guards the maps below.

cudaLibrary_t loaded(std::string_view image) {
  static std::map<const void*, cudaLibrary_t> libraries;
  const void* fatbin = find_image(image)->fatbin;
  cudaLibrary_t& library = libraries[fatbin];
  if (!library) {
    check_cuda(cudaLibraryLoadData(&library, fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0),
               "loading device code");
  }
  return library;
}

cudaKernel_t loaded(const Kernel& kernel, int device) {
  static std::map<std::tuple<std::string_view, std::string_view, int>, cudaKernel_t> kernels;
  const std::lock_guard lock(mutex);
  cudaKernel_t& handle = kernels[{kernel.name, kernel.suffix, device}];
  if (handle) return handle;

  const std::string symbol =
      "cute_attn_" + std::string(kernel.name) + "_" + std::string(kernel.suffix);
  cudaKernel_t found;
  check_cuda(cudaLibraryGetKernel(&found, loaded(kernel.image), symbol.c_str()),
             "finding " + symbol);
  check_cuda(cudaKernelSetAttributeForDevice(found, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             kernel.shared_bytes, device),
             "reserving shared memory for " + symbol);
  return handle = found;
}

// A stream's launches follow each other, and each leaves its counter at 0, so they can all use one.
// Returns null once other streams have taken all there are.
int* counter_of(cudaStream_t stream, int device) {
  static std::map<std::pair<int, unsigned long long>, int*> counters;
  unsigned long long id;
  check_cuda(cudaStreamGetId(stream, &id), "identifying the stream");
  const std::lock_guard lock(mutex);
  if (const auto found = counters.find({device, id}); found != counters.end()) return found->second;
  if (counters.size() == passes::kStreamCounters) return nullptr;
  void* all;
  check_cuda(cudaLibraryGetGlobal(&all, nullptr, loaded("passes"), "cute_attn_tile_counters"),
             "finding the tile counters");
  int* own = static_cast<int*>(all) + counters.size();
  return counters[{device, id}] = own;
}

// Only code that was compiled for Hopper waits by itself. Graphs take such launches from CUDA 12.3
// on.
bool can_launch_early(int device) {
  static const bool is_built_for_it = [] {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    return driver >= 12030 && std::ranges::count(kTargets.sass, 90) > 0;
  }();
  return is_built_for_it && card_of(device).capability == 90;
}

}  // namespace

int* Stream::tile_counter(int* spare) {
  // A graph may be replayed on any stream, beside this one's launches.
  cudaStreamCaptureStatus capture;
  check_cuda(cudaStreamIsCapturing(stream_, &capture), "querying the stream");
  int* own = capture == cudaStreamCaptureStatusNone ? counter_of(stream_, device_) : nullptr;
  if (!own) clear(spare, sizeof(int));
  return own ? own : spare;
}

void Stream::launch(const Kernel& kernel, int64_t blocks, const void* params, size_t /*bytes*/) {
  void* arguments[] = {const_cast<void*>(params)};
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{dim3(blocks * kernel.cluster), dim3(kernel.threads),
                            size_t(kernel.shared_bytes), stream_, attributes};
  if (kernel.follows_closely && can_launch_early(device_)) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                     .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (kernel.cluster > 1) {
    attributes[config.numAttrs++] = {.id = cudaLaunchAttributeClusterDimension,
                                     .val = {.clusterDim = {unsigned(kernel.cluster), 1, 1}}};
  }
  check_cuda(cudaLaunchKernelExC(&config, loaded(kernel, device_), arguments),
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
