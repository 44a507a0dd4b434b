// A GPU, and whether a build has code for it.
#pragma once

#include <span>
#include <string>

#include "launch/errors.h"

namespace cute_attn {

struct Card {
  int capability;  // 90 for sm90.
  int sms;
  int shared_bytes;  // The most that one block may use.

  // The rest defaults to an H100's.
  double peak_bytes_per_microsecond = 3.352e6;
  int l2_bytes = 50 << 20;
  double tensor_speed = 1, fp64_speed = 1;  // These are an SM's rates over an H100's.

  // The system takes some shared memory for each block, and the SM has that much beyond one
  // block's.
  constexpr int blocks_that_fit(int bytes) const {
    constexpr int kReserved = 1024;
    return (shared_bytes + kReserved) / (bytes + kReserved);
  }

  constexpr bool has_fast_fp64() const { return fp64_speed > 0.2; }
};

// What a build's device code was compiled for. `ptx` is 0 if it holds none.
struct Targets {
  std::span<const int> sass;
  int ptx;

  constexpr bool cover(int capability) const {
    for (int target : sass) {
      if (target / 10 == capability / 10 && target <= capability) return true;
    }
    return ptx != 0 && ptx <= capability;
  }
};

inline std::string version_of(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

inline void require_covered(const Targets& targets, int capability) {
  if (targets.cover(capability)) return;
  const std::string version = version_of(capability);
  throw Unsupported("this card has compute capability " + version +
                    (capability < 80 ? "; the kernels need 8.0 or later"
                                     : ", which this build does not cover; reinstall with "
                                       "TORCH_CUDA_ARCH_LIST=" +
                                           version));
}

}  // namespace cute_attn
