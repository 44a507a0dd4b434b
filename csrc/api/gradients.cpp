#include "api/gradients.h"

namespace cute_attn::api {
namespace {

float* floats_of(const std::optional<Tensor>& tensor) {
  return tensor ? static_cast<float*>(tensor->data_ptr()) : nullptr;
}

}  // namespace

AllGradients as_results(Gradients grads) {
  const Tensor& like = grads.query;
  return {
      like, grads.key, grads.value, grads.mask ? *grads.mask : empty_of_dtype(like, {0, 0, 0, 0}),
      grads.sink_terms ? *grads.sink_terms : empty_floats(like, {like.size(0), like.size(1), 0})};
}

BackwardTensors::BackwardTensors(const Call& call, const Problem& problem, const Tensor& grad_out,
                                 const std::optional<Tensor>& grad_lse, bool mask_needs_grad)
    : given_grad_out_(grad_out),
      grad_lse_(grad_lse),
      query_(call.query, call.query.size(3)),
      key_(call.key, call.key.size(3)),
      value_(call.value, call.value.size(3)) {
  const Tensor& query = call.query;
  const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2);
  require_tensor("grad_out", grad_out, query, query.scalar_type(),
                 {batch, heads, queries, call.value.size(3)});
  if (grad_lse)
    require_tensor("grad_lse", *grad_lse, query, ScalarType::Float, {batch, heads, queries});
  require(!mask_needs_grad || problem.mask.is_additive(), "only a float mask has a gradient");

  if (const auto& mask = call.mask; mask_needs_grad)
    mask_ = empty_of_dtype(*mask, {mask->size(0), mask->size(1), mask->size(2), mask->size(3)});
  if (call.sinks) sink_terms_ = empty_floats(query, {batch, heads, queries});
  // Some packed tokens may have no sequence.
  if (sink_terms_ && (call.packing || has_no_scores(problem))) torch::stable::zero_(*sink_terms_);
}

Tensors BackwardTensors::bind(const ForwardCall& forward) {
  grad_out_.emplace(given_grad_out_);
  if (grad_lse_) grad_lse_ = as_contiguous(*grad_lse_);
  return {{forward, grad_out_->operand(), query_.operand(), key_.operand(), value_.operand(),
           floats_of(grad_lse_), floats_of(sink_terms_)},
          mask_ ? mask_->data_ptr() : nullptr};
}

Gradients BackwardTensors::finish() {
  return {query_.finish(), key_.finish(), value_.finish(), mask_, sink_terms_};
}

Gradients BackwardTensors::zeros() {
  if (mask_) torch::stable::zero_(*mask_);
  return {query_.zeros(), key_.zeros(), value_.zeros(), mask_, sink_terms_};
}

}  // namespace cute_attn::api
