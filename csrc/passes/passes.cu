// The entry points of the passes, which the host finds by name.
#include "passes/finalize.cuh"
#include "passes/prepare.cuh"

using namespace cute_attn;

#define CUTE_ATTN_PASS(name, threads, Element)                                        \
  extern "C" __global__ __launch_bounds__(threads) void cute_attn_##name##_##Element( \
      const __grid_constant__ BackwardParams params) {                                \
    passes::name<Element>(params);                                                    \
  }

CUTE_ATTN_PASS(prepare, passes::kPrepareThreads, fp16)
CUTE_ATTN_PASS(prepare, passes::kPrepareThreads, bf16)
CUTE_ATTN_PASS(finalize, passes::kFinalizeThreads, fp16)
CUTE_ATTN_PASS(finalize, passes::kFinalizeThreads, bf16)
