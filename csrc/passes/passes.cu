// The entry points of the passes.
#include "passes/append.cuh"
#include "passes/combine.cuh"
#include "passes/entry.cuh"
#include "passes/image.h"
#include "passes/list_work.cuh"
#include "passes/merge.cuh"
#include "passes/pack.cuh"
#include "passes/pre_post.cuh"
#include "passes/quantize.cuh"
#include "passes/skip_list.cuh"
#include "passes/sort_work.cuh"
#include "passes/sum_partials.cuh"
#include "passes/summarize.cuh"
#include "passes/to_sparse.cuh"

using namespace cute_attn;
using namespace cute_attn::passes;

extern "C" {
__device__ int cute_attn_tile_counters[kStreamCounters];
}

#define CUTE_ATTN_PASS(name, Params, ...)                       \
  CUTE_ATTN_ENTRY(name##_fp16, name<fp16>, Params, __VA_ARGS__) \
  CUTE_ATTN_ENTRY(name##_bf16, name<bf16>, Params, __VA_ARGS__)

CUTE_ATTN_PASS(preprocess, PrePostParams, 32 * kPrePostWarps)
CUTE_ATTN_PASS(postprocess, PrePostParams, 32 * kPrePostWarps)
CUTE_ATTN_PASS(preprocess_wide, PrePostParams, 32 * kPrePostWarps)
CUTE_ATTN_PASS(postprocess_wide, PrePostParams, 32 * kPrePostWarps)
CUTE_ATTN_PASS(sum_partials, SumParams, kSumThreads)
CUTE_ATTN_PASS(summarize, SummaryParams, kMaskThreads)
CUTE_ATTN_PASS(bound_scores, BoundParams, kNormThreads, kNormBlocksPerSm)
CUTE_ATTN_PASS(build_skip_list, SkipListParams, kMaskThreads)
CUTE_ATTN_PASS(append, AppendParams, 32 * kAppendWarps)
CUTE_ATTN_PASS(merge, MergeParams, kMergeThreads)
CUTE_ATTN_PASS(merge_backward, MergeParams, kMergeThreads)
CUTE_ATTN_PASS(sample_means, QuantizeParams, kQuantizeThreads)
CUTE_ATTN_PASS(quantize_keys, QuantizeParams, kQuantizeThreads)
CUTE_ATTN_PASS(transpose_values, QuantizeParams, kQuantizeThreads)
CUTE_ATTN_ENTRY(transpose_values_e4m3, transpose_values<e4m3>, QuantizeParams, kQuantizeThreads)
CUTE_ATTN_ENTRY(summarize_fp32, summarize<fp32>, SummaryParams, kMaskThreads)
CUTE_ATTN_ENTRY(summarize_bool, summarize<uint8_t>, SummaryParams, kMaskThreads)
CUTE_ATTN_ENTRY(bound_scores_fp32, bound_scores<fp32>, BoundParams, kNormThreads, kNormBlocksPerSm)
CUTE_ATTN_ENTRY(append_fp32, append<fp32>, AppendParams, 32 * kAppendWarps)
CUTE_ATTN_ENTRY(merge_fp32, merge<fp32>, MergeParams, kMergeThreads)
CUTE_ATTN_ENTRY(merge_backward_fp32, merge_backward<fp32>, MergeParams, kMergeThreads)
CUTE_ATTN_ENTRY(build_skip_list_fp32, build_skip_list<fp32>, SkipListParams, kMaskThreads)
CUTE_ATTN_ENTRY(preprocess_fp32, preprocess<fp32>, PrePostParams, 32 * kPrePostWarps)
CUTE_ATTN_ENTRY(preprocess_bf16x3_fp32, preprocess_bf16x3, PrePostParams, 32 * kPrePostWarps)
CUTE_ATTN_ENTRY(postprocess_fp32, postprocess<fp32>, PrePostParams, 32 * kPrePostWarps)
CUTE_ATTN_ENTRY(sum_partials_fp32, sum_partials<fp32>, SumParams, kSumThreads)
CUTE_ATTN_ENTRY(pack_sequences, pack, PackParams, kPackThreads)
CUTE_ATTN_ENTRY(list_work, list_work, ListWorkParams, kPackThreads)
CUTE_ATTN_ENTRY(to_sparse, to_sparse, ToSparseParams, 32 * kToSparseWarps)
CUTE_ATTN_ENTRY(sort_work, sort_work, SortParams, kSortThreads)

#define CUTE_ATTN_COMBINE(dtype)                                                            \
  CUTE_ATTN_EARLY_ENTRY(combine_##dtype, combine<dtype>, CombineParams, 32 * kCombineWarps, \
                        kCombineBlocksPerSm)                                                \
  CUTE_ATTN_EARLY_ENTRY(combine_listed_##dtype, combine_listed<dtype>, CombineParams,       \
                        32 * kCombineWarps, kCombineBlocksPerSm)

CUTE_ATTN_COMBINE(fp16)
CUTE_ATTN_COMBINE(bf16)
CUTE_ATTN_COMBINE(fp32)
