#include "dispatch/packing.h"

#include <bit>
#include <cmath>

namespace cute_attn {
namespace {

using Result = passes::PackParams::Result;

Result result_in(const Problem& problem, const Operand& operand, bool of_keys, int dim) {
  const int per_word = sizeof(uint64_t) / bytes_of(problem.dtypes.query);
  return {{operand.data, 0, operand.head_stride / per_word, operand.row_stride / per_word},
          of_keys,
          of_keys ? problem.kv_heads() : int{problem.heads},
          dim / per_word};
}

void run_pack(const Plan& plan, std::initializer_list<Result> results, Queue queue) {
  constexpr int kClearingBlocks = 64;
  const Geometry& geometry = plan.variant->geometry;
  passes::PackParams params{.pass = {plan.problem, plan.schedule, plan.is_backward()},
                            .offsets = {plan.offsets[0], plan.offsets[1]},
                            .height = plan.is_backward() ? geometry.keys : geometry.queries,
                            .tile_ends = plan.tile_ends};
  std::ranges::copy(results, params.results);
  run_pass("pack", "sequences", 1 + kClearingBlocks, passes::kPackThreads, params, queue);
}

void make_ragged_views(const Problem& problem, std::initializer_list<Operand*> operands) {
  for (Operand* operand : operands)
    *operand = Lengths::ragged_view(*operand, bytes_of(problem.dtypes.query));
}

}  // namespace

void pack_sequences(const Plan& plan, ForwardParams& params, Queue queue) {
  const Problem& problem = params.problem;
  const Result lse{{params.lse, 0, problem.query_lengths.tokens, 1},
                   false,
                   problem.heads,
                   1,
                   std::bit_cast<uint64_t>(SplitLse{0, -INFINITY})};
  run_pack(plan, {result_in(problem, params.out, false, problem.dim_v), lse}, queue);
  make_ragged_views(problem, {&params.q, &params.out, &params.k, &params.v});
}

void pack_sequences(const Plan& plan, BackwardParams& params, Queue queue) {
  const Problem& problem = params.problem;
  run_pack(plan,
           {result_in(problem, params.grad_q, false, problem.dim),
            result_in(problem, params.grad_k, true, problem.dim),
            result_in(problem, params.grad_v, true, problem.dim_v)},
           queue);
  make_ragged_views(problem, {&params.q, &params.out, &params.grad_out, &params.grad_q, &params.k,
                              &params.v, &params.grad_k, &params.grad_v});
}

}  // namespace cute_attn
