// The entry points that blocked variants launch beside their own.
#include "passes/entry.cuh"
#include "unfused/fp64_engine.cuh"
#include "unfused/mask_sum.cuh"
#include "unfused/repack.cuh"
#include "unfused/rescale_tiles.cuh"

using namespace cute_attn;
using namespace cute_attn::blocked;

CUTE_ATTN_ENTRY(settle_fp16, (settle<fp16, 1>), Params, kPassThreads)
CUTE_ATTN_ENTRY(settle_bf16, (settle<bf16, 1>), Params, kPassThreads)
CUTE_ATTN_ENTRY(settle_fp32, (settle<fp16, kFp32Parts>), Params, kPassThreads)
CUTE_ATTN_ENTRY(stage_half, stage<uint16_t>, StageParams, kPassThreads)
CUTE_ATTN_ENTRY(stage_fp32, stage<float>, StageParams, kPassThreads)
CUTE_ATTN_ENTRY(survey_fp32, survey, StageParams, kSurveyThreads)
CUTE_ATTN_ENTRY(sum_mask_gradient_fp32, sum_mask_gradient, MaskSumParams, kPassThreads)
CUTE_ATTN_ENTRY(fp64_products_forward, run_in_fp64<false>, Fp64Params, kPassThreads)
CUTE_ATTN_ENTRY(fp64_products_backward, run_in_fp64<true>, Fp64Params, kPassThreads)
