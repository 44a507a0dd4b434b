// The entry points that unfused variants launch beside their own.
#include "passes/entry.cuh"
#include "unfused/mask_sum.cuh"
#include "unfused/repack.cuh"
#include "unfused/rescale_tiles.cuh"

using namespace cute_attn;
using namespace cute_attn::unfused;

CUTE_ATTN_ENTRY(rescale_tiles_fp16, (rescale_tiles<fp16, 1>), Params, kPassThreads)
CUTE_ATTN_ENTRY(rescale_tiles_bf16, (rescale_tiles<bf16, 1>), Params, kPassThreads)
CUTE_ATTN_ENTRY(rescale_tiles_fp32, (rescale_tiles<fp16, kFp32Parts>), Params, kPassThreads)
CUTE_ATTN_ENTRY(repack_half, repack<uint16_t>, RepackParams, kPassThreads)
CUTE_ATTN_ENTRY(repack_fp32, repack<float>, RepackParams, kPassThreads)
CUTE_ATTN_ENTRY(sample_units_fp32, sample_units, RepackParams, kSampleThreads)
CUTE_ATTN_ENTRY(sum_mask_gradient_fp32, sum_mask_gradient, MaskSumParams, kPassThreads)
