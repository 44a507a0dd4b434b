// Between torch's tensors and the kernels' operands.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "dispatch/runtime.h"

namespace cute_attn::api {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Kernels move 16 bytes at a time.
constexpr int kDimMultiple = 8;

// Makes a tensor's device current, and finds torch's current stream on it.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor);
  Queue queue() const { return queue_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  Queue queue_;
};

// A contiguous fp32 tensor on `like`'s device.
Tensor empty_floats(const Tensor& like, std::initializer_list<int64_t> sizes);

// A (B, H, S, dim) tensor whose first three dims lie in memory in the same order as `like`'s.
Tensor empty_in_order_of(const Tensor& like, int64_t dim);

// Whether the kernels can use a (B, H, S, D) tensor where it is.
bool is_addressable(const Tensor& tensor);

// A tensor that the kernels read: itself if it is addressable, else a copy padded with zeros.
class Input {
 public:
  explicit Input(const Tensor& tensor);
  Operand operand() const;

 private:
  Tensor tensor_;
};

// A new tensor that the kernels write, through a padded one if its last dim needs that.
class Output {
 public:
  Output(const Tensor& like, int64_t dim);
  Operand operand() const;
  Tensor finish();
  Tensor zeros();

 private:
  Tensor result_;
  std::optional<Tensor> padded_;
};

}  // namespace cute_attn::api
