// The ops behind cute_attn.merge. They take (partials, rows, dim) outputs and (partials, rows)
// LSEs.
#include "passes/merge.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "api/tensors.h"

namespace cute_attn::api {
namespace {

Dtype checked_parts(const Tensor& outs, const Tensor& lses) {
  require(outs.dim() == 3 && outs.is_cuda(), "the op takes 3-d outputs on the LSEs' device");
  require_tensor("lses", lses, outs, ScalarType::Float, {outs.size(0), outs.size(1)});
  return checked_dtype("outs", outs);
}

void run(Pass pass, Dtype dtype, std::initializer_list<Tensor> tensors) {
  const Tensor& outs = *tensors.begin();
  if (outs.size(1) == 0) return;
  DeviceScope scope(outs);
  card_of(outs.get_device_index());  // It throws if the build has no code for the card.
  std::vector<Tensor> packed;
  void* data[6] = {};
  for (const Tensor& tensor : tensors) {
    packed.push_back(as_contiguous(tensor));
    data[packed.size() - 1] = packed.back().data_ptr();
  }
  passes::run_merge(
      pass, dtype,
      {int(outs.size(0)), int(outs.size(2)), outs.size(1), data[0], static_cast<float*>(data[1]),
       data[2], static_cast<float*>(data[3]), data[4], static_cast<float*>(data[5])},
      scope.stream());
}

std::tuple<Tensor, Tensor> merge(const Tensor& outs, const Tensor& lses) {
  const Dtype dtype = checked_parts(outs, lses);
  const Tensor out = empty_of_dtype(outs, {outs.size(1), outs.size(2)});
  const Tensor lse = empty_floats(outs, {outs.size(1)});
  run(Pass::forward, dtype, {outs, lses, out, lse});
  return {out, lse};
}

std::tuple<Tensor, Tensor> merge_backward(const Tensor& grad_out, const Tensor& grad_lse,
                                          const Tensor& outs, const Tensor& lses) {
  const Dtype dtype = checked_parts(outs, lses);
  require_tensor("grad_out", grad_out, outs, outs.scalar_type(), {outs.size(1), outs.size(2)});
  require_tensor("grad_lse", grad_lse, outs, ScalarType::Float, {outs.size(1)});
  const Tensor grad_outs = empty_of_dtype(outs, {outs.size(0), outs.size(1), outs.size(2)});
  const Tensor grad_lses = empty_floats(outs, {outs.size(0), outs.size(1)});
  run(Pass::backward, dtype, {outs, lses, grad_out, grad_lse, grad_outs, grad_lses});
  return {grad_outs, grad_lses};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cute_attn, library) {
  library.def("merge(Tensor outs, Tensor lses) -> (Tensor out, Tensor lse)");
  library.def(
      "merge_backward(Tensor grad_out, Tensor grad_lse, Tensor outs, Tensor lses) -> (Tensor, "
      "Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CUDA, library) {
  library.impl("merge", TORCH_BOX(&merge));
  library.impl("merge_backward", TORCH_BOX(&merge_backward));
}

}  // namespace cute_attn::api
