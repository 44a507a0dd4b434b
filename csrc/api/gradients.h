// The tensors of a backward, which its tangent has too.
#pragma once

#include "api/call.h"

namespace cute_attn::api {

// A forward's inputs and results, where kernels can read them.
class ForwardTensors {
 public:
  ForwardTensors(const Call& call, const Tensor& out, const Tensor& lse)
      : q_(call.query), k_(call.key), v_(call.value), out_(out), lse_(as_contiguous(lse)) {}

  ForwardCall of(const Problem& problem) const {
    return {problem,      q_.operand(),   k_.operand(),
            v_.operand(), out_.operand(), static_cast<SplitLse*>(lse_.data_ptr())};
  }

 private:
  Input q_, k_, v_, out_;
  Tensor lse_;
};

struct Gradients {
  Tensor query, key, value;
  std::optional<Tensor> mask;
  std::optional<Tensor> sink_terms;  // What each query adds to its sink's gradient.
};

// An op returns empty tensors in the place of those for which there is no use.
using AllGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;
AllGradients as_results(Gradients grads);

// Checks the gradients of a forward's results, and makes room for those of its inputs.
class BackwardTensors {
 public:
  BackwardTensors(const Call& call, const Problem& problem, const Tensor& grad_out,
                  const std::optional<Tensor>& grad_lse, bool mask_needs_grad);

  // Call this once.
  Tensors bind(const ForwardCall& forward);

  Gradients finish();
  Gradients zeros();

 private:
  Tensor given_grad_out_;
  std::optional<Input> grad_out_;
  std::optional<Tensor> grad_lse_;
  Output query_, key_, value_;
  std::optional<Tensor> mask_, sink_terms_;
};

}  // namespace cute_attn::api
