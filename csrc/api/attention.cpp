// The attention ops: their schemas, and their CUDA implementations. cute_attn/ops.py adds the rest.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "api/cache.h"
#include "dispatch/launch.h"

namespace cute_attn::api {
namespace {

// Gives the plan its scratch memory, which lives as long as the result.
std::optional<Tensor> allocate_scratch(Plan& plan, const Tensor& like) {
  const int64_t bytes = plan.place(nullptr);
  if (bytes == 0) return std::nullopt;
  Tensor scratch = empty_floats(like, {bytes / int64_t{sizeof(float)}});
  plan.place(scratch.data_ptr());
  return scratch;
}

// Plans first, so that a call that cannot be served launches nothing, not even a copy.
Plan plan_call(Pass pass, Call& call, Problem problem, int device, bool infers = false) {
  const Request request{call.forced_family(), infers};
  Plan plan = plan_for(pass, problem, device, request);
  if (!call.must_copy_mask()) return plan;
  call.make_mask_readable(problem);
  return plan_for(pass, problem, device, request);
}

// Fills in `lse` if there is one.
Tensor attend(Call& call, const Problem& problem, const Tensor* lse) {
  const DeviceScope scope(call.query);
  Output out(call.query, call.value.size(3));
  if (has_no_scores(problem)) {
    if (lse) torch::stable::fill_(*lse, -INFINITY);
    return out.zeros();
  }

  Plan plan = plan_call(Pass::forward, call, problem, scope.queue().device, /*infers=*/!lse);
  const Input q(call.query), k(call.key), v(call.value);
  const auto scratch = allocate_scratch(plan, call.query);
  run_forward(plan,
              {plan.problem, q.operand(), k.operand(), v.operand(), out.operand(),
               lse ? static_cast<SplitLse*>(lse->data_ptr()) : nullptr, plan.schedule,
               plan.key_skip_list, plan.gqa, plan.partials},
              scope.queue());
  return out.finish();
}

using OutputAndLse = std::tuple<Tensor, Tensor>;

OutputAndLse attend_with_lse(Call call) {
  const Problem problem = call.problem();
  const Tensor& query = call.query;
  const Tensor lse = empty_floats(query, {query.size(0), query.size(1), query.size(2), 2});
  return {attend(call, problem, &lse), lse};
}

// `result` is contiguous, and shaped like the mask.
void differentiate_mask(MaskGradientPlan plan, const BackwardParams& params, MaskShape shape,
                        Tensor result, Queue queue) {
  MaskGradient& gradient = plan.gradient;
  if (gradient.is_final(shape)) {
    gradient.data = result.data_ptr();
    gradient.is_fp32 = result.scalar_type() == ScalarType::Float;
    return run_mask_gradient(plan, params, queue);
  }
  const Tensor partial = empty_floats(
      result, {gradient.splits, result.size(0), result.size(1), gradient.rows, gradient.columns});
  gradient.data = partial.data_ptr();
  gradient.is_fp32 = true;
  run_mask_gradient(plan, params, queue);
  std::vector<int64_t> unsummed{0};
  if (shape.queries == 1) unsummed.push_back(3);
  if (shape.keys == 1) unsummed.push_back(4);
  const Tensor sum = allocating([&] { return torch::stable::sum(partial, unsummed); });
  torch::stable::copy_(result, torch::stable::view(sum, result.sizes()));
}

// dQ, dK, dV, the mask's gradient, and each query's term of its sink's gradient. The last two are
// empty unless there is a use for them.
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

Gradients differentiate(Call call, const Tensor& grad_out, std::optional<Tensor> grad_lse,
                        const Tensor& out, const Tensor& lse, bool mask_needs_grad) {
  Problem problem = call.problem();
  problem.has_grad_lse = grad_lse.has_value();
  const Tensor& query = call.query;
  const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2);
  const int64_t dim_v = call.value.size(3);
  require_tensor("out", out, query, query.scalar_type(), {batch, heads, queries, dim_v});
  require_tensor("grad_out", grad_out, query, query.scalar_type(), {batch, heads, queries, dim_v});
  require_tensor("lse", lse, query, ScalarType::Float, {batch, heads, queries, 2});
  if (grad_lse)
    require_tensor("grad_lse", *grad_lse, query, ScalarType::Float, {batch, heads, queries});
  require(!mask_needs_grad || problem.mask.any_tile() == TileKind::values,
          "only a float mask has a gradient");

  const DeviceScope scope(query);
  const Queue queue = scope.queue();
  Output grad_q(query, query.size(3)), grad_k(call.key, query.size(3)), grad_v(call.value, dim_v);
  const MaskShape shape = mask_needs_grad ? call.mask_shape() : MaskShape{};
  Tensor grad_mask = empty_of_dtype(mask_needs_grad ? *call.mask : query,
                                    {shape.batch, shape.heads, shape.queries, shape.keys});
  Tensor sink_terms = empty_floats(query, {batch, heads, call.sinks ? queries : 0});
  if (has_no_scores(problem)) {
    return {grad_q.zeros(), grad_k.zeros(), grad_v.zeros(), torch::stable::zero_(grad_mask),
            torch::stable::zero_(sink_terms)};
  }

  Plan plan = plan_call(Pass::backward, call, problem, queue.device);
  std::optional<MaskGradientPlan> mask_plan;
  const bool sums_in_fp32 = mask_needs_grad && plan.sums_mask_gradient();
  if (mask_needs_grad && !sums_in_fp32) mask_plan = plan_mask_gradient(plan, shape, queue.device);

  const Input q(query), k(call.key), v(call.value), o(out), grad_o(grad_out);
  const Tensor packed_lse = as_contiguous(lse);
  if (grad_lse) grad_lse = as_contiguous(*grad_lse);
  const auto scratch = allocate_scratch(plan, query);
  const BackwardParams params{
      .problem = plan.problem,
      .q = q.operand(),
      .k = k.operand(),
      .v = v.operand(),
      .out = o.operand(),
      .grad_out = grad_o.operand(),
      .grad_q = grad_q.operand(),
      .grad_k = grad_k.operand(),
      .grad_v = grad_v.operand(),
      .lse = static_cast<const SplitLse*>(packed_lse.data_ptr()),
      .grad_lse = grad_lse ? static_cast<const float*>(grad_lse->data_ptr()) : nullptr,
      .sink_terms = call.sinks ? static_cast<float*>(sink_terms.data_ptr()) : nullptr,
      .workspace = plan.workspace,
      .pre_post = plan.pre_post,
      .schedule = plan.schedule,
      .query_skip_list = plan.query_skip_list,
      .key_skip_list = plan.key_skip_list};
  if (call.packing && call.sinks) torch::stable::zero_(sink_terms);  // For tokens of no sequence.
  Fp32MaskGradient fp32_grad_mask;
  if (sums_in_fp32)
    fp32_grad_mask = {static_cast<float*>(torch::stable::zero_(grad_mask).data_ptr()), shape};
  run_backward(plan, params, fp32_grad_mask, queue);
  if (mask_plan) differentiate_mask(*mask_plan, params, shape, grad_mask, queue);
  return {grad_q.finish(), grad_k.finish(), grad_v.finish(), grad_mask, sink_terms};
}

template <class... Arguments>
struct OpsOver {
  static OutputAndLse forward(Arguments... arguments) {
    return attend_with_lse({std::move(arguments)...});
  }

  static Tensor infer(Arguments... arguments) {
    Call call{std::move(arguments)...};
    return attend(call, call.problem(), nullptr);
  }

  static Gradients backward(Tensor grad_out, std::optional<Tensor> grad_lse, Tensor out, Tensor lse,
                            bool mask_needs_grad, Arguments... arguments) {
    return differentiate({std::move(arguments)...}, grad_out, grad_lse, out, lse, mask_needs_grad);
  }

  static OutputAndLse varlen_forward(Tensor query_offsets, Tensor key_offsets,
                                     int64_t longest_query, int64_t longest_key,
                                     Arguments... arguments) {
    return attend_with_lse(
        {std::move(arguments)..., Packing{query_offsets, key_offsets, longest_query, longest_key}});
  }

  static Gradients varlen_backward(Tensor query_offsets, Tensor key_offsets, int64_t longest_query,
                                   int64_t longest_key, Tensor grad_out,
                                   std::optional<Tensor> grad_lse, Tensor out, Tensor lse,
                                   bool mask_needs_grad, Arguments... arguments) {
    return differentiate(
        {std::move(arguments)..., Packing{query_offsets, key_offsets, longest_query, longest_key}},
        grad_out, grad_lse, out, lse, mask_needs_grad);
  }

  // Appends `new_key` and `new_value` to the caches, which are the call's key and value, first.
  static OutputAndLse cached(Tensor counts, std::optional<Tensor> pages,
                             std::optional<Tensor> new_key, std::optional<Tensor> new_value,
                             Arguments... arguments) {
    require(new_key.has_value() == new_value.has_value(),
            "the op takes both a new key and value, or neither");
    Call call{std::move(arguments)..., std::nullopt,
              Cache{counts, pages, new_key ? new_key->size(2) : 0}};
    if (new_key) append_to_cache(call, *new_key, *new_value);
    return attend_with_lse(std::move(call));
  }
};

// `infer` with no option but these. Each argument of an op costs the host time.
Tensor plain(Tensor query, Tensor key, Tensor value, double scale, bool is_causal) {
  Call call{.query = std::move(query),
            .key = std::move(key),
            .value = std::move(value),
            .scale = scale,
            .left = -1,
            .right = is_causal ? 0 : -1};
  return attend(call, call.problem(), nullptr);
}

using Ops = Call::WithTypes<OpsOver>;

}  // namespace

STABLE_TORCH_LIBRARY(cute_attn, library) {
  const std::string call = Call::kSchema;
  const std::string packing = std::string(Packing::kSchema) + ", ";
  const std::string forward = call + ") -> (Tensor out, Tensor lse)";
  const std::string backward =
      "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, bool mask_needs_grad, " + call +
      ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
  library.def(("forward(" + forward).c_str());
  library.def(("infer(" + call + ") -> Tensor").c_str());
  library.def(
      "plain(Tensor query, Tensor key, Tensor value, float scale, bool is_causal) -> Tensor");
  library.def(("backward(" + backward).c_str());
  library.def(("varlen_forward(" + packing + forward).c_str());
  library.def(("varlen_backward(" + packing + backward).c_str());
  library.def(
      ("cached(Tensor cache_seqlens, Tensor? block_table, Tensor? new_key, Tensor? new_value, "
       "Tensor query, Tensor(a!) key, Tensor(b!) value, " +
       forward.substr(forward.find("Tensor? mask")))
          .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CUDA, library) {
  library.impl("forward", TORCH_BOX(&Ops::forward));
  library.impl("infer", TORCH_BOX(&Ops::infer));
  library.impl("plain", TORCH_BOX(&plain));
  library.impl("backward", TORCH_BOX(&Ops::backward));
  library.impl("varlen_forward", TORCH_BOX(&Ops::varlen_forward));
  library.impl("varlen_backward", TORCH_BOX(&Ops::varlen_backward));
  library.impl("cached", TORCH_BOX(&Ops::cached));
}

}  // namespace cute_attn::api
