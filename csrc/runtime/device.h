// Cards, contexts and CUDA's errors.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include "launch/card.h"

namespace cute_attn {

// Throws if `status` is an error.
void check_cuda(cudaError_t status, std::string_view action);

// Finds a function through the runtime, so that the library loads where there is no driver to link
// to.
void* driver_function(const char* name);

// Returns the calling thread's context, or null if it has none yet.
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

}  // namespace cute_attn
