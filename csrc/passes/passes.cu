// The entry points of the passes, which the host finds by name.
#include "blocked/fp32_passes.cuh"
#include "blocked/settle.cuh"
#include "passes/finalize.cuh"
#include "passes/link.cuh"
#include "passes/merge.cuh"
#include "passes/prepare.cuh"
#include "passes/summarize.cuh"

using namespace cute_attn;
using namespace cute_attn::passes;
using fp32 = float;

#define CUTE_ATTN_ENTRY(symbol, function, Params, threads)                  \
  extern "C" __global__ __launch_bounds__(threads) void cute_attn_##symbol( \
      const __grid_constant__ Params params) {                              \
    function(params);                                                       \
  }

#define CUTE_ATTN_PASS(name, Params, threads)               \
  CUTE_ATTN_ENTRY(name##_fp16, name<fp16>, Params, threads) \
  CUTE_ATTN_ENTRY(name##_bf16, name<bf16>, Params, threads)

CUTE_ATTN_PASS(prepare, BackwardParams, kMaxPrepareThreads)
CUTE_ATTN_PASS(finalize, BackwardParams, kFinalizeThreads)
CUTE_ATTN_PASS(summarize, Problem, kMaskThreads)
CUTE_ATTN_PASS(merge, MergeParams, kMergeThreads)
CUTE_ATTN_PASS(merge_backward, MergeParams, kMergeThreads)
CUTE_ATTN_ENTRY(summarize_fp32, summarize<fp32>, Problem, kMaskThreads)
CUTE_ATTN_ENTRY(summarize_bool, summarize<uint8_t>, Problem, kMaskThreads)
CUTE_ATTN_ENTRY(merge_fp32, merge<fp32>, MergeParams, kMergeThreads)
CUTE_ATTN_ENTRY(merge_backward_fp32, merge_backward<fp32>, MergeParams, kMergeThreads)
CUTE_ATTN_ENTRY(link_tiles, passes::link, LinkParams, kMaskThreads)
CUTE_ATTN_ENTRY(prepare_fp32, prepare<fp32>, BackwardParams, kMaxPrepareThreads)

CUTE_ATTN_ENTRY(settle_fp16, (blocked::settle<fp16, 1>), blocked::Params, blocked::kPassThreads)
CUTE_ATTN_ENTRY(settle_bf16, (blocked::settle<bf16, 1>), blocked::Params, blocked::kPassThreads)
CUTE_ATTN_ENTRY(settle_fp32, (blocked::settle<bf16, blocked::kFp32Parts>), blocked::Params,
                blocked::kPassThreads)
CUTE_ATTN_ENTRY(split_fp32, blocked::split, blocked::SplitParams, blocked::kPassThreads)
CUTE_ATTN_ENTRY(sum_mask_gradient_fp32, blocked::sum_mask_gradient, blocked::MaskSumParams,
                blocked::kPassThreads)
