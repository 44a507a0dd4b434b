// The ops for the tangents of a forward and of a backward. cute_attn/_ops adds the rest.
#include <torch/csrc/stable/library.h>

#include "api/forms.h"
#include "api/gradients.h"
#include "api/run.h"
#include "schedule/tangent_params.h"

namespace cute_attn::api {
namespace {

using Optional = std::optional<Tensor>;
using OutputAndLse = std::tuple<Tensor, Tensor>;
using SecondOrder = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// The tangents of a call's inputs.
struct Direction {
  static constexpr const char* kSchema =
      "Tensor tangent_query, Tensor tangent_key, Tensor tangent_value, Tensor? tangent_mask, "
      "Tensor? tangent_sinks";

  Tensor query, key, value;
  Optional mask, sinks;
};

// Checks a direction, and makes room for the tangents of the forward's results.
class TangentTensors {
 public:
  TangentTensors(Direction direction, const Call& call, const Problem& problem)
      : direction_(std::move(direction)),
        out_(call.query, call.value.size(3)),
        lse_(empty_floats(call.query,
                          {call.query.size(0), call.query.size(1), call.query.size(2), 2})) {
    auto require_like = [](const char* name, const Tensor& tangent, const Tensor& primal) {
      require_tensor(name, tangent, primal, primal.scalar_type(),
                     {primal.size(0), primal.size(1), primal.size(2), primal.size(3)});
    };
    require_like("tangent_query", direction_.query, call.query);
    require_like("tangent_key", direction_.key, call.key);
    require_like("tangent_value", direction_.value, call.value);
    if (direction_.mask) {
      require(problem.mask.is_additive(), "only a float mask has a tangent");
      require_like("tangent_mask", *direction_.mask, *call.mask);
    }
    if (direction_.sinks) {
      require_tensor("tangent_sinks", *direction_.sinks, lse_, ScalarType::Float,
                     {lse_.size(0), lse_.size(1), lse_.size(2)});
    }
    // Some packed tokens may have no sequence.
    if (call.packing || has_no_scores(problem)) torch::stable::zero_(lse_);
  }

  // Call this once.
  Tangents bind(const Problem& problem, bool has_statistics) {
    auto& [query, key, value, mask, sinks] = direction_;
    Tangents bound{.q = q_.emplace(query).operand(),
                   .k = k_.emplace(key).operand(),
                   .v = v_.emplace(value).operand(),
                   .out = out_.operand(),
                   .lse = static_cast<SplitLse*>(lse_.data_ptr())};
    if (mask && mask->stride(3) > 1) mask = as_contiguous(*mask);
    if (mask) bound.mask = checked_mask(*mask, query, problem);
    if (sinks) sinks = as_contiguous(*sinks), bound.sinks = static_cast<float*>(sinks->data_ptr());
    if (has_statistics) {
      stats_ =
          empty_floats(query, {TangentParams::stats_layout(problem).tiles_of_a_copy,
                               TangentParams::kStatsTile, sizeof(TangentStats) / sizeof(float)});
      bound.stats = static_cast<TangentStats*>(stats_->data_ptr());
    }
    return bound;
  }

  OutputAndLse finish() { return {out_.finish(), lse_}; }
  OutputAndLse zeros() { return {out_.zeros(), lse_}; }

 private:
  Direction direction_;
  std::optional<Input> q_, k_, v_;
  Output out_;
  Tensor lse_;
  Optional stats_;
};

// Returns the plans in the order in which they run.
std::vector<std::shared_ptr<const Plan>> plan_passes(Call& call, Problem& problem,
                                                     bool mask_needs_grad) {
  auto plan = [&](Pass pass) {
    Request request = call.backward_request(pass == Pass::tangent_of_mask_gradient);
    request.pass = pass;
    // As for the mask's gradient itself, a kernel on mma.sync serves both families.
    if (request.mask_gradient) request.family.reset();
    return plan_call(call, problem, request);
  };
  std::vector plans{plan(Pass::tangent_by_queries)};
  if (plans[0]->needs_statistics) plans.insert(plans.begin(), plan(Pass::tangent_statistics));
  if (problem.is_second_order) plans.push_back(plan(Pass::tangent_by_keys));
  if (mask_needs_grad) plans.push_back(plan(Pass::tangent_of_mask_gradient));
  return plans;
}

OutputAndLse tangent_of_forward(Direction direction, const Tensor& out, const Tensor& lse,
                                Call call) {
  Problem problem = call.problem();
  call.require_results(out, lse);
  DeviceScope scope(call.query);
  TangentTensors tangents(std::move(direction), call, problem);
  if (has_no_scores(problem)) return tangents.zeros();

  const auto plans = plan_passes(call, problem, /*mask_needs_grad=*/false);
  const ForwardTensors forward(call, out, lse);
  const Tensors tensors{
      {forward.of(problem)}, nullptr, {}, tangents.bind(problem, plans.back()->needs_statistics)};
  for (const auto& plan : plans) run(*plan, tensors, call.query, scope.stream());
  return tangents.finish();
}

SecondOrder tangent_of_backward(Direction direction, const Tensor& grad_out,
                                const Optional& grad_lse, const Tensor& out, const Tensor& lse,
                                bool mask_needs_grad, Call call) {
  Problem problem = call.problem();
  problem.is_second_order = true;
  call.require_results(out, lse);
  DeviceScope scope(call.query);
  TangentTensors tangents(std::move(direction), call, problem);
  BackwardTensors backward(call, problem, grad_out, grad_lse, mask_needs_grad);
  if (has_no_scores(problem)) return std::tuple_cat(as_results(backward.zeros()), tangents.zeros());

  const auto plans = plan_passes(call, problem, mask_needs_grad);
  const ForwardTensors forward(call, out, lse);
  Tensors tensors = backward.bind(forward.of(problem));
  tensors.tangents = tangents.bind(problem, /*has_statistics=*/true);
  for (const auto& plan : plans) run(*plan, tensors, call.query, scope.stream());
  return std::tuple_cat(as_results(backward.finish()), tangents.finish());
}

template <class... Leading>
struct After {
  template <class... Arguments>
  struct OpsOver {
    static OutputAndLse tangent(Leading... leading, Tensor query, Tensor key, Tensor value,
                                Optional mask, Optional sinks, Tensor out, Tensor lse,
                                Arguments... arguments) {
      return tangent_of_forward({query, key, value, mask, sinks}, out, lse,
                                with({std::move(arguments)...}, leading...));
    }

    static SecondOrder backward_tangent(Leading... leading, Tensor query, Tensor key, Tensor value,
                                        Optional mask, Optional sinks, Tensor grad_out,
                                        Optional grad_lse, Tensor out, Tensor lse,
                                        bool mask_needs_grad, Arguments... arguments) {
      return tangent_of_backward({query, key, value, mask, sinks}, grad_out, grad_lse, out, lse,
                                 mask_needs_grad, with({std::move(arguments)...}, leading...));
    }
  };
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cute_attn, library) {
  for_each_form([&]<class...>(const std::string& prefix, const std::string& leading) {
    const std::string first = leading + Direction::kSchema + ", ";
    const std::string call = std::string(Call::kSchema) + ", " + Call::kLaterSchema;
    library.def((prefix + "tangent(" + first + "Tensor out, Tensor lse, " + call +
                 ") -> (Tensor out, Tensor lse)")
                    .c_str());
    // It returns the tangents of the backward's five results, and then those of the forward's two.
    library.def((prefix + "backward_tangent(" + first + Call::kBackwardSchema + ", " + call +
                 ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor out, Tensor lse)")
                    .c_str());
  });
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CUDA, library) {
  for_each_form([&]<class... Leading>(const std::string& prefix, const std::string&) {
    using Ops = Call::WithAllTypes<After<Leading...>::template OpsOver>;
    library.impl((prefix + "tangent").c_str(), TORCH_BOX(&Ops::tangent));
    library.impl((prefix + "backward_tangent").c_str(), TORCH_BOX(&Ops::backward_tangent));
  });
}

}  // namespace cute_attn::api
