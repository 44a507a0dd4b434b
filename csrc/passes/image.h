// Names the kernels of passes.cu.
#pragma once

#include "launch/executor.h"

namespace cute_attn::passes {

constexpr Kernel pass_kernel(std::string_view name, std::string_view suffix, int threads) {
  return {"passes", name, suffix, threads};
}

}  // namespace cute_attn::passes
