#include "passes/pack.h"

#include <bit>
#include <cmath>

#include "launch/variant.h"
#include "passes/image.h"

namespace cute_attn::passes {
namespace {

void list_results(const Tensors& given, PackParams& params) {
  const Problem& problem = given.problem;
  auto result = [&](const Operand& operand, Dtype dtype, bool of_keys, int dim) {
    const int per_word = sizeof(uint64_t) / bytes_of(dtype);
    return PackParams::Result{
        {operand.data, 0, operand.head_stride / per_word, operand.row_stride / per_word},
        of_keys,
        of_keys ? problem.kv_heads() : int{problem.heads},
        dim / per_word};
  };
  const auto grad_q = result(given.grad_q, problem.dtypes.query, false, problem.dim);
  const Tangents& tangents = given.tangents;
  if (params.pass.by_keys) {
    if (!tangents.lse) params.results[0] = grad_q;  // The pass by queries has written its tangent.
    params.results[1] = result(given.grad_k, problem.dtypes.key_value, true, problem.dim);
    params.results[2] = result(given.grad_v, problem.dtypes.key_value, true, problem.dim_v);
  } else if (tangents.lse) {
    params.results[0] = result(tangents.out, problem.dtypes.output, false, problem.dim_v);
    params.results[1] = grad_q;
  } else {
    params.results[0] = result(given.out, problem.dtypes.output, false, problem.dim_v);
    params.results[1] = {.operand = {given.lse, 0, problem.query_lengths.tokens, 1},
                         .of_keys = false,
                         .heads = problem.heads,
                         .words = 1,
                         .filling = std::bit_cast<uint64_t>(SplitLse{0, -INFINITY})};
  }
}

}  // namespace

void plan_offsets(const Problem& problem, Plan& plan) {
  plan.derived.query_starts = plan.scratch.allocate<int>(problem.batch + 1);
  if (!problem.is_cached()) plan.derived.key_starts = plan.scratch.allocate<int>(problem.batch + 1);
}

PackParams pack_params(const Bindings& bind, bool by_keys) {
  const Problem& given = bind.given.problem;
  PackParams params{.pass = {.problem = bind.call.problem, .by_keys = by_keys},
                    .offsets = {given.query_lengths.starts, given.key_lengths.starts}};
  list_results(bind.given, params);
  return params;
}

Scratch<int> plan_pack(const Job& job, Plan& plan, PlannedSchedule* schedule) {
  const Problem& problem = job.problem;
  if (!problem.is_packed()) return {};
  plan_offsets(problem, plan);
  const auto tile_ends = plan.scratch.allocate<int>(problem.batch);
  if (schedule) {
    schedule->packed_tiles = plan.scratch.allocate<PackedTile>(2 * schedule->layout.tiles);
    schedule->is_cleared_by_a_pass = true;
  }
  const PlannedSchedule listed = schedule ? *schedule : PlannedSchedule{};
  const bool by_keys = job.variant.owns_keys();
  const int height = by_keys ? job.variant.keys : job.variant.queries;
  plan.launch(pass_kernel("pack", "sequences", kPackThreads), 1 + kClearingBlocks,
              [=](const Bindings& bind) {
                PackParams params = pack_params(bind, by_keys);
                params.pass.schedule = bind(listed);
                params.height = height, params.tile_ends = bind(tile_ends);
                return params;
              });
  return tile_ends;
}

}  // namespace cute_attn::passes
