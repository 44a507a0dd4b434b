// Runs launches on a CUDA stream.
#pragma once

#include <cuda_runtime_api.h>

#include "launch/executor.h"

namespace cute_attn {

// The device must be current. Kernels are loaded on their first use.
class Stream final : public Executor {
 public:
  Stream(int device, cudaStream_t stream) : device_(device), stream_(stream) {}

  void launch(const Kernel& kernel, int64_t blocks, const void* params, size_t bytes) override;
  void clear(void* data, int64_t bytes) override;
  int* tile_counter(int* spare) override;
  TensorMap encode(const TensorMapSpec& spec) override;

 private:
  int device_;
  cudaStream_t stream_;
};

}  // namespace cute_attn
