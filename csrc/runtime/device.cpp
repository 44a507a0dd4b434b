#include "runtime/device.h"

#include <map>
#include <mutex>

#include "runtime/images.h"

namespace cute_attn {
namespace {

// No attribute tells what mma.sync gives on an SM, with sums in fp32. The last figure is a
// GeForce's.
double mma_flop_per_clock(int capability) {
  if (capability == 90) return 2760;
  return capability == 80 || capability / 10 == 10 ? 2048 : 512;
}

Card query_card(int device) {
  auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, which, device), "querying the device");
    return value;
  };
  const int capability = attribute(cudaDevAttrComputeCapabilityMajor) * 10 +
                         attribute(cudaDevAttrComputeCapabilityMinor);
  constexpr double kH100Kilohertz = 1.98e6;
  const double clock = attribute(cudaDevAttrClockRate) / kH100Kilohertz;
  // Only Hopper's tensor cores double the rate of its fp64 units, which is half that of fp32.
  const double fp64 =
      (capability == 90 ? 2.0 : 1.0) / attribute(cudaDevAttrSingleToDoublePrecisionPerfRatio);
  const Card card{.capability = capability,
                  .sms = attribute(cudaDevAttrMultiProcessorCount),
                  .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                  .peak_bytes_per_microsecond = 2e-3 * attribute(cudaDevAttrMemoryClockRate) *
                                                attribute(cudaDevAttrGlobalMemoryBusWidth) / 8,
                  .l2_bytes = attribute(cudaDevAttrL2CacheSize),
                  .tensor_speed = clock * mma_flop_per_clock(capability) / mma_flop_per_clock(90),
                  .fp64_speed = clock * fp64};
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
