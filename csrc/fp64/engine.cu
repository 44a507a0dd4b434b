// The entry points of the fp64 engine, which an unfused fp32 variant launches beside its own.
#include "fp64/engine.cuh"
#include "passes/entry.cuh"

using namespace cute_attn;
using unfused::Fp64Params;
using unfused::kPassThreads;

CUTE_ATTN_ENTRY(fp64_products_forward, fp64::run_engine<false>, Fp64Params, kPassThreads)
CUTE_ATTN_ENTRY(fp64_products_backward, fp64::run_engine<true>, Fp64Params, kPassThreads)
