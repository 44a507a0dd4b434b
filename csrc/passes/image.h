// Names the kernels of passes.cu.
#pragma once

#include "launch/executor.h"

namespace cute_attn::passes {

// The image also holds so many tile counters, one for each stream that asks.
constexpr int kStreamCounters = 1024;

constexpr Kernel pass_kernel(std::string_view name, std::string_view suffix, int threads) {
  return {"passes", name, suffix, threads, 0, /*follows_closely=*/true};
}

}  // namespace cute_attn::passes
