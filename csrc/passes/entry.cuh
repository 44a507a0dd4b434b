// Defines an entry point, which the host finds by name.
#pragma once

#include "tile/numeric.cuh"

// `function` itself calls follow_previous_launch. The last arguments are the launch bounds.
#define CUTE_ATTN_EARLY_ENTRY(symbol, function, Params, ...)                    \
  extern "C" __global__ __launch_bounds__(__VA_ARGS__) void cute_attn_##symbol( \
      const __grid_constant__ Params params) {                                  \
    function(params);                                                           \
  }

#define CUTE_ATTN_ENTRY(symbol, function, Params, ...) \
  CUTE_ATTN_EARLY_ENTRY(symbol, follow_previous_launch(); function, Params, __VA_ARGS__)
