#include "dispatch/runtime.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "dispatch/images.h"

namespace cute_attn {
namespace {

std::mutex cache_mutex;

const Image* find_image(std::string_view name) {
  const auto image = std::ranges::find(kImages, name, &Image::name);
  return image == kImages.end() ? nullptr : &*image;
}

Card query_card(int device) {
  auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, which, device), "querying the device");
    return value;
  };
  const Card card{attribute(cudaDevAttrComputeCapabilityMajor) * 10 +
                      attribute(cudaDevAttrComputeCapabilityMinor),
                  attribute(cudaDevAttrMultiProcessorCount),
                  attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  require_covered(kTargets, card.capability);
  return card;
}

cudaLibrary_t load_library(std::string_view image) {
  static std::map<std::string_view, cudaLibrary_t> libraries;
  cudaLibrary_t& library = libraries[image];
  if (!library) {
    check_cuda(cudaLibraryLoadData(&library, find_image(image)->fatbin, nullptr, nullptr, 0,
                                   nullptr, nullptr, 0),
               "loading device code");
  }
  return library;
}

}  // namespace

void check_cuda(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(std::string(action));
  if (status == cudaErrorInsufficientDriver) {
    throw Unsupported("the NVIDIA driver is too old for this build, which used CUDA " +
                      std::to_string(CUDART_VERSION / 1000) +
                      "; update the driver, or reinstall cute_attn on this machine");
  }
  throw std::runtime_error("cute_attn: " + std::string(action) + ": " + cudaGetErrorString(status));
}

void* driver_function(const char* name) {
  void* found = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr),
             "finding the driver's functions");
  return found;
}

CUcontext current_context() {
  static const auto get =
      reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  get(&context);  // It can fail only where the driver has no context to report.
  return context;
}

ContextKeeper::~ContextKeeper() {
  if (!context_ || context_ == current_context()) return;
  static const auto set =
      reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(driver_function("cuCtxSetCurrent"));
  set(context_);
}

const Card& card_of(int device) {
  static std::map<int, Card> cards;
  const std::lock_guard lock(cache_mutex);
  auto card = cards.find(device);
  if (card == cards.end()) card = cards.emplace(device, query_card(device)).first;
  return card->second;
}

std::span<const Variant* const> compiled_variants() {
  static const std::vector<const Variant*> variants = [] {
    std::vector<const Variant*> found;
    for (const Variant& variant : kVariants) {
      if (find_image(variant.name)) found.push_back(&variant);
    }
    return found;
  }();
  return variants;
}

Kernel Kernel::find(std::string_view image, std::string_view name, std::string_view suffix,
                    int shared_bytes, int device) {
  static std::map<std::tuple<std::string_view, std::string_view, int>, cudaKernel_t> kernels;
  const std::lock_guard lock(cache_mutex);
  cudaKernel_t& handle = kernels[{name, suffix, device}];
  if (!handle) {
    const std::string symbol = "cute_attn_" + std::string(name) + "_" + std::string(suffix);
    cudaKernel_t loaded;
    check_cuda(cudaLibraryGetKernel(&loaded, load_library(image), symbol.c_str()),
               "finding " + symbol);
    check_cuda(cudaKernelSetAttributeForDevice(loaded, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                               shared_bytes, device),
               "reserving shared memory for " + symbol);
    handle = loaded;
  }
  return {handle, shared_bytes};
}

void Kernel::launch(unsigned blocks, int threads, const void* params, cudaStream_t stream) const {
  void* arguments[] = {const_cast<void*>(params)};
  check_cuda(
      cudaLaunchKernel(handle_, dim3(blocks), dim3(threads), arguments, shared_bytes_, stream),
      "launching a kernel");
}

}  // namespace cute_attn
