// What running a plan asks of CUDA. The runtime does it on a stream, and tools/plan_dump.cpp prints
// it.
#pragma once

#include <string_view>

#include "launch/tensor_map.h"

namespace cute_attn {

// The entry point cute_attn_<name>_<suffix> of an image. The strings are static.
struct Kernel {
  std::string_view image, name, suffix;
  int threads;
  int shared_bytes = 0;
  // On Hopper it calls follow_previous_launch(), so it may be launched before that one ends.
  bool follows_closely = false;
  int cluster = 1;  // So many blocks run together, and reach each other's shared memory.
};

class Executor {
 public:
  virtual void launch(const Kernel& kernel, int64_t blocks, const void* params, size_t bytes) = 0;
  virtual void clear(void* data, int64_t bytes) = 0;
  // Returns a tile counter that is 0 when the next launch starts. It may clear and return `spare`.
  virtual int* tile_counter(int* spare) = 0;
  virtual TensorMap encode(const TensorMapSpec& spec) = 0;
};

}  // namespace cute_attn
