// Cards, and loading and launching the embedded kernels.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include "dispatch/card.h"
#include "dispatch/variants.h"

namespace cute_attn {

// Where a call runs. The device is current.
struct Queue {
  int device;
  cudaStream_t stream;
};

// Throws if `status` is an error.
void check_cuda(cudaError_t status, std::string_view action);

// Found through the runtime, so that the library loads where there is no driver to link to.
void* driver_function(const char* name);

// The calling thread's context, or null if it has none yet.
CUcontext current_context();

// Gives the thread back the context that it had. That may be a green context, which is a part of a
// card, and which any change of the current device replaces by the whole card's.
class ContextKeeper {
 public:
  ContextKeeper() : context_(current_context()) {}
  ContextKeeper(const ContextKeeper&) = delete;
  ~ContextKeeper();

  bool found_one() const { return context_ != nullptr; }

 private:
  CUcontext context_;
};

// Throws if the build holds no code for this card.
const Card& card_of(int device);

// The rows of variants.def that this build holds.
std::span<const Variant* const> compiled_variants();

// A kernel, loaded and ready for one device.
class Kernel {
 public:
  // The entry point cute_attn_<name>_<suffix> of an image, loaded on first use. The strings are
  // static.
  static Kernel find(std::string_view image, std::string_view name, std::string_view suffix,
                     int shared_bytes, int device);

  void launch(unsigned blocks, int threads, const void* params, cudaStream_t stream) const;

 private:
  Kernel(cudaKernel_t handle, int shared_bytes) : handle_(handle), shared_bytes_(shared_bytes) {}

  cudaKernel_t handle_;
  int shared_bytes_;
};

inline Kernel kernel_of(const Variant& variant, Dtype dtype, int device) {
  return Kernel::find(variant.name, variant.name, name_of(dtype), variant.geometry.shared_bytes,
                      device);
}

// Launches a kernel of passes/passes.cu, or of another image that is no variant.
template <class Params>
void run_pass(std::string_view name, std::string_view suffix, int64_t blocks, int threads,
              const Params& params, Queue queue, std::string_view image = "passes") {
  Kernel::find(image, name, suffix, 0, queue.device).launch(blocks, threads, &params, queue.stream);
}

}  // namespace cute_attn
