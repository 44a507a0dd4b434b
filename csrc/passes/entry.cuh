// Defines an entry point, which the host finds by name.
#pragma once

#include "tile/numeric.cuh"

#define CUTE_ATTN_ENTRY(symbol, function, Params, threads)                  \
  extern "C" __global__ __launch_bounds__(threads) void cute_attn_##symbol( \
      const __grid_constant__ Params params) {                              \
    follow_previous_launch();                                               \
    function(params);                                                       \
  }
