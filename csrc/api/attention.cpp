// The attention ops: their schemas, and their CUDA implementations. cute_attn/_ops adds the rest.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "api/forms.h"
#include "api/gradients.h"
#include "api/run.h"
#include "passes/summarize.h"

namespace cute_attn::api {
namespace {

// Fills in `lse` if there is one. The caches stay as they were if the call cannot be served.
Tensor attend(Call& call, Problem problem, const Tensor* lse, const Tensor* given_out = nullptr,
              const Descales& descales = {}) {
  DeviceScope scope(call.query);
  Output out = given_out ? Output(*given_out) : Output(call.query, call.value.size(3));
  std::optional<Append> append;
  if (call.cache && call.cache->new_key)
    append.emplace(*call.cache, problem, call.query, call.key, call.value);
  if (call.cache && call.cache->score_descale)
    problem.cache.key_descale =
        checked_descale("score_descale", call.cache->score_descale, problem.batch, call.key);
  std::shared_ptr<const Plan> plan;
  if (!has_no_scores(problem))
    plan = plan_call(call, problem, call.forward_request(/*infers=*/!lse));
  if (append) call.query = append->run(scope.stream());
  if (!plan) {
    if (lse) torch::stable::fill_(*lse, -INFINITY);
    return out.zeros();
  }

  const Input q(call.query), k(call.key), v(call.value);
  const ForwardCall tensors{problem,       q.operand(),
                            k.operand(),   v.operand(),
                            out.operand(), lse ? static_cast<SplitLse*>(lse->data_ptr()) : nullptr};
  run(*plan, {{tensors}, nullptr, descales}, call.query, scope.stream());
  return out.finish();
}

using OutputAndLse = std::tuple<Tensor, Tensor>;

OutputAndLse attend_with_lse(Call call, const Tensor* out = nullptr,
                             const Descales& descales = {}) {
  const Problem problem = call.problem();
  const Tensor& query = call.query;
  if (out) {
    require_tensor("out", *out, query, query.scalar_type(),
                   {query.size(0), query.size(1), query.size(2), call.value.size(3)});
  }
  const Tensor lse = empty_floats(query, {query.size(0), query.size(1), query.size(2), 2});
  return {attend(call, problem, &lse, out, descales), lse};
}

Tensor summary_of(Call call) {
  require(call.mask && !call.summary, "the op takes a mask, and no summary");
  Problem problem = call.problem();
  DeviceScope scope(call.query);
  const Card& card = card_of(call.query.get_device_index());
  const Tensor summary = empty_shorts(call.query, {passes::summary_bytes(problem.mask) / 2});
  if (has_no_scores(problem)) return summary;
  call.make_mask_readable(problem);
  problem.mask.place_summary(summary.data_ptr());
  const Input q(call.query), k(call.key);
  const ForwardCall tensors{problem, q.operand(), k.operand()};
  run(passes::plan_summary(problem, card), {{tensors}}, call.query, scope.stream());
  return summary;
}

Gradients differentiate(Call call, const Tensor& grad_out, const std::optional<Tensor>& grad_lse,
                        const Tensor& out, const Tensor& lse, bool mask_needs_grad,
                        bool has_own_lse = false) {
  Problem problem = call.problem();
  problem.has_grad_lse = grad_lse.has_value(), problem.has_own_lse = has_own_lse;
  call.require_results(out, lse);
  DeviceScope scope(call.query);
  BackwardTensors backward(call, problem, grad_out, grad_lse, mask_needs_grad);
  if (has_no_scores(problem)) return backward.zeros();

  const auto plan = plan_call(call, problem, call.backward_request(mask_needs_grad));
  const ForwardTensors forward(call, out, lse);
  run(*plan, backward.bind(forward.of(problem)), call.query, scope.stream());
  return backward.finish();
}

template <class... Leading>
struct After {
  template <class... Arguments>
  struct OpsOver {
    static OutputAndLse forward(Leading... leading, Arguments... arguments) {
      return attend_with_lse(with({std::move(arguments)...}, leading...));
    }

    static AllGradients backward(Leading... leading, Tensor grad_out,
                                 std::optional<Tensor> grad_lse, Tensor out, Tensor lse,
                                 bool mask_needs_grad, Arguments... arguments) {
      return as_results(differentiate(with({std::move(arguments)...}, leading...), grad_out,
                                      grad_lse, out, lse, mask_needs_grad));
    }
  };
};

template <class... Arguments>
struct OpsOver {
  using Optional = std::optional<Tensor>;

  static Tensor infer(Arguments... arguments) {
    Call call{std::move(arguments)...};
    return attend(call, call.problem(), nullptr);
  }

  static Tensor summarize(Arguments... arguments) { return summary_of({std::move(arguments)...}); }

  static OutputAndLse fp8_forward(Optional query_descale, Optional key_descale,
                                  Optional value_descale, Arguments... arguments) {
    const Call call{std::move(arguments)...};
    const Problem problem = call.problem();
    require(problem.dtypes.query == Dtype::e4m3, "the op takes float8_e4m3fn tensors");
    return attend_with_lse(call, nullptr,
                           {checked_descale("q_descale", query_descale, problem.batch, call.key),
                            checked_descale("k_descale", key_descale, problem.batch, call.key),
                            checked_descale("v_descale", value_descale, problem.batch, call.key)});
  }

  // Appends `new_key` and `new_value` to the caches, which are the call's key and value, first.
  static OutputAndLse cached(Tensor counts, Optional pages, Optional new_key, Optional new_value,
                             Arguments... arguments, Optional key_descale, Optional value_descale,
                             Optional left_padding, Optional score_descale, Optional rotary_cos,
                             Optional rotary_sin, bool rotary_interleaved) {
    Cache cache{counts,      pages,         new_key,      new_value,
                key_descale, value_descale, left_padding, score_descale};
    cache.rotary_cos = rotary_cos, cache.rotary_sin = rotary_sin;
    cache.rotary_interleaved = rotary_interleaved;
    return attend_with_lse({std::move(arguments)..., std::nullopt, std::move(cache)});
  }

  // The same for packed queries. It writes `out`, and returns the LSE.
  static Tensor paged(Tensor query_offsets, int64_t longest_query, Optional drafts, Tensor out,
                      Tensor counts, Optional pages, Optional new_key, Optional new_value,
                      Arguments... arguments, Optional key_descale, Optional value_descale,
                      Optional left_padding, Optional score_descale) {
    Cache cache{counts,       pages,         new_key,       new_value, key_descale,  value_descale,
                left_padding, score_descale, query_offsets, drafts,    longest_query};
    return std::get<1>(
        attend_with_lse({std::move(arguments)..., std::nullopt, std::move(cache)}, &out));
  }
};

// The plain ops are `infer`, `forward` and `backward` with no option but these, because each
// argument of an op costs the host time.
Call plain_call(Tensor& query, Tensor& key, Tensor& value, double scale, bool is_causal,
                bool deterministic = false) {
  return {.query = std::move(query),
          .key = std::move(key),
          .value = std::move(value),
          .scale = scale,
          .left = -1,
          .right = is_causal ? 0 : -1,
          .deterministic = deterministic};
}

Tensor plain(Tensor query, Tensor key, Tensor value, double scale, bool is_causal) {
  Call call = plain_call(query, key, value, scale, is_causal);
  return attend(call, call.problem(), nullptr);
}

OutputAndLse plain_forward(Tensor query, Tensor key, Tensor value, double scale, bool is_causal) {
  return attend_with_lse(plain_call(query, key, value, scale, is_causal));
}

std::tuple<Tensor, Tensor, Tensor> plain_backward(Tensor grad_out, Tensor out, Tensor lse,
                                                  Tensor query, Tensor key, Tensor value,
                                                  double scale, bool is_causal,
                                                  bool deterministic) {
  Gradients grads =
      differentiate(plain_call(query, key, value, scale, is_causal, deterministic), grad_out,
                    std::nullopt, out, lse, /*mask_needs_grad=*/false, /*has_own_lse=*/true);
  return {std::move(grads.query), std::move(grads.key), std::move(grads.value)};
}

using Ops = Call::WithAllTypes<OpsOver>;

}  // namespace

STABLE_TORCH_LIBRARY(cute_attn, library) {
  const std::string call = std::string(Call::kSchema) + ", " + Call::kLaterSchema;
  const std::string forward = call + ") -> (Tensor out, Tensor lse)";
  const std::string backward = std::string(Call::kBackwardSchema) + ", " + call +
                               ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
  for_each_form([&]<class...>(const std::string& prefix, const std::string& leading) {
    library.def((prefix + "forward(" + leading + forward).c_str());
    library.def((prefix + "backward(" + leading + backward).c_str());
  });
  library.def(("infer(" + call + ") -> Tensor").c_str());
  library.def(("summarize(" + call + ") -> Tensor").c_str());
  const std::string plain = "Tensor query, Tensor key, Tensor value, float scale, bool is_causal";
  library.def(("plain(" + plain + ") -> Tensor").c_str());
  library.def(("plain_forward(" + plain + ") -> (Tensor out, Tensor lse)").c_str());
  library.def(("plain_backward(Tensor grad_out, Tensor out, Tensor lse, " + plain +
               ", bool deterministic) -> (Tensor, Tensor, Tensor)")
                  .c_str());
  library.def(
      ("fp8_forward(Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, " + forward).c_str());
  const std::string cached =
      "Tensor cache_seqlens, Tensor? block_table, Tensor? new_key, Tensor? new_value, "
      "Tensor query, Tensor(a!) key, Tensor(b!) value, " +
      call.substr(call.find("Tensor? mask")) + ", " + Cache::kOptionsSchema;
  library.def(("cached(" + cached +
               ", Tensor? rotary_cos=None, Tensor? rotary_sin=None, bool rotary_interleaved=False)"
               " -> (Tensor out, Tensor lse)")
                  .c_str());
  library.def(
      ("paged(Tensor cu_seqlens_q, SymInt max_seqlen_q, Tensor? draft_mask, Tensor(c!) out, " +
       cached + ") -> Tensor")
          .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CUDA, library) {
  for_each_form([&]<class... Leading>(const std::string& prefix, const std::string&) {
    using OfForm = Call::WithAllTypes<After<Leading...>::template OpsOver>;
    library.impl((prefix + "forward").c_str(), TORCH_BOX(&OfForm::forward));
    library.impl((prefix + "backward").c_str(), TORCH_BOX(&OfForm::backward));
  });
  library.impl("infer", TORCH_BOX(&Ops::infer));
  library.impl("summarize", TORCH_BOX(&Ops::summarize));
  library.impl("plain", TORCH_BOX(&plain));
  library.impl("plain_forward", TORCH_BOX(&plain_forward));
  library.impl("plain_backward", TORCH_BOX(&plain_backward));
  library.impl("fp8_forward", TORCH_BOX(&Ops::fp8_forward));
  library.impl("cached", TORCH_BOX(&Ops::cached));
  library.impl("paged", TORCH_BOX(&Ops::paged));
}

}  // namespace cute_attn::api
