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

  // On the others, fp64 tensor cores have a small fraction of fp32's rate.
  constexpr bool has_fast_fp64() const {
    return capability == 80 || capability == 90 || capability == 100;
  }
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
