#include "runtime/device.h"

#include <map>
#include <mutex>

#include "runtime/images.h"

namespace cute_attn {
namespace {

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
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  auto card = cards.find(device);
  if (card == cards.end()) card = cards.emplace(device, query_card(device)).first;
  return card->second;
}

}  // namespace cute_attn
