// The attention ops: their schemas, and their CUDA implementations. cute_attn/ops.py adds the rest.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "api/checks.h"
#include "dispatch/launch.h"

namespace cute_attn::api {
namespace {

Window window_of(bool is_causal) { return {.right = is_causal ? 0 : Window::kOpen}; }

bool has_no_scores(const Problem& problem) {
  return problem.batch == 0 || problem.heads == 0 || problem.queries == 0 || problem.keys == 0;
}

// Fills in `lse` if there is one.
Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Problem& problem,
              int64_t family, const Tensor* lse) {
  const DeviceScope scope(query);
  Output out(query, value.size(3));
  if (has_no_scores(problem)) {
    if (lse) torch::stable::fill_(*lse, -INFINITY);
    return out.zeros();
  }

  Plan plan = plan_for(Pass::forward, problem, scope.queue().device, checked_family(family));
  const Input q(query), k(key), v(value);
  std::optional<Tensor> tickets;
  if (plan.draws_tickets) {
    tickets = empty_floats(query, {1});
    plan.schedule.tickets = static_cast<int*>(tickets->data_ptr());
  }
  run_forward(plan,
              {problem, q.operand(), k.operand(), v.operand(), out.operand(),
               lse ? static_cast<SplitLse*>(lse->data_ptr()) : nullptr, plan.schedule},
              scope.queue());
  return out.finish();
}

std::tuple<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   double scale, bool is_causal, int64_t family) {
  const Problem problem = checked_problem(query, key, value, scale, window_of(is_causal));
  const Tensor lse = empty_floats(query, {problem.batch, problem.heads, problem.queries, 2});
  return {attend(query, key, value, problem, family, &lse), lse};
}

Tensor infer(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
             bool is_causal, int64_t family) {
  const Problem problem = checked_problem(query, key, value, scale, window_of(is_causal));
  return attend(query, key, value, problem, family, nullptr);
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_out, const Tensor& query,
                                            const Tensor& key, const Tensor& value,
                                            const Tensor& out, const Tensor& lse, double scale,
                                            bool is_causal, int64_t family) {
  const Problem problem = checked_problem(query, key, value, scale, window_of(is_causal));
  const int64_t batch = problem.batch, heads = problem.heads, queries = problem.queries;
  require_tensor("out", out, query, query.scalar_type(), {batch, heads, queries, value.size(3)});
  require_tensor("grad_out", grad_out, query, query.scalar_type(),
                 {batch, heads, queries, value.size(3)});
  require_tensor("lse", lse, query, ScalarType::Float, {batch, heads, queries, 2});
  const DeviceScope scope(query);
  Output grad_q(query, query.size(3)), grad_k(key, key.size(3)), grad_v(value, value.size(3));
  if (has_no_scores(problem)) return {grad_q.zeros(), grad_k.zeros(), grad_v.zeros()};

  Plan plan = plan_for(Pass::backward, problem, scope.queue().device, checked_family(family));
  const Input q(query), k(key), v(value), o(out), grad_o(grad_out);
  const Tensor packed_lse = torch::stable::contiguous(lse);
  Workspace workspace = plan.workspace;
  const int64_t grad_q_size = workspace.grad_q_size(batch * heads);
  const int64_t stats_size = workspace.stats_size(batch * heads);
  const Tensor scratch = empty_floats(query, {grad_q_size + stats_size + plan.draws_tickets});
  workspace.grad_q = static_cast<float*>(scratch.data_ptr());
  workspace.stats = workspace.grad_q + grad_q_size;
  if (plan.draws_tickets)
    plan.schedule.tickets = reinterpret_cast<int*>(workspace.stats + stats_size);
  run_backward(plan,
               {problem, q.operand(), k.operand(), v.operand(), o.operand(), grad_o.operand(),
                grad_q.operand(), grad_k.operand(), grad_v.operand(),
                static_cast<const SplitLse*>(packed_lse.data_ptr()), workspace, plan.schedule},
               scope.queue());
  return {grad_q.finish(), grad_k.finish(), grad_v.finish()};
}

}  // namespace

STABLE_TORCH_LIBRARY(cute_attn, library) {
  library.def(
      "forward(Tensor query, Tensor key, Tensor value, float scale, bool is_causal, int family)"
      " -> (Tensor out, Tensor lse)");
  library.def(
      "infer(Tensor query, Tensor key, Tensor value, float scale, bool is_causal, int family) -> "
      "Tensor");
  library.def(
      "backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor lse,"
      " float scale, bool is_causal, int family) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CUDA, library) {
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("infer", TORCH_BOX(&infer));
  library.impl("backward", TORCH_BOX(&backward));
}

}  // namespace cute_attn::api
