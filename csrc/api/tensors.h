// Between torch's tensors and the kernels' operands.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>

#include "attention/operand.h"
#include "runtime/device.h"
#include "runtime/stream.h"
#include "tile/dtype.h"

namespace cute_attn::api {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Kernels move 16 bytes at a time.
constexpr int kDimMultiple = 8;

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Throws if the caller made a mistake.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw std::runtime_error(joined("cute_attn: ", parts...));
}

// Throws if the call is legitimate, but beyond a limit of the kernels.
template <class... Parts>
void require_supported(bool condition, const Parts&... parts) {
  if (!condition) throw Unsupported(joined(parts...));
}

// Returns allocate(), a call of torch with valid arguments. The stable ABI does not say why a call
// failed, but such a one can fail only for lack of memory.
template <class Allocate>
Tensor allocating(Allocate allocate) {
  try {
    return allocate();
  } catch (const std::runtime_error&) {
    throw OutOfMemory("allocating a result, a copy or its workspace");
  }
}

// The tensor itself if it is contiguous, and otherwise a copy that is.
inline Tensor as_contiguous(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;  // That saves a trip through the dispatcher.
  return allocating([&] { return torch::stable::contiguous(tensor); });
}

// Makes a tensor's device current, and finds torch's current stream on it.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor);
  Stream& stream() { return stream_; }

 private:
  ContextKeeper context_;  // It comes first, so that it has the last word after the guard.
  torch::stable::accelerator::DeviceGuard guard_;
  Stream stream_;
};

// Contiguous tensors on `like`'s device.
Tensor empty_floats(const Tensor& like, std::initializer_list<int64_t> sizes);
Tensor empty_ints(const Tensor& like, std::initializer_list<int64_t> sizes);
Tensor empty_shorts(const Tensor& like, std::initializer_list<int64_t> sizes);
Tensor empty_of_dtype(const Tensor& like, std::initializer_list<int64_t> sizes);

// Throws if the kernels have no such dtype.
Dtype checked_dtype(const char* name, const Tensor& tensor);

// Throws unless `tensor` is on `like`'s device and has this dtype and these sizes.
void require_tensor(const char* name, const Tensor& tensor, const Tensor& like, ScalarType dtype,
                    std::initializer_list<int64_t> sizes);

// The same for a tensor whose last dim must be contiguous. Returns its data.
template <class Value>
const Value* checked_vector(const char* name, const Tensor& tensor, const Tensor& like,
                            ScalarType dtype, std::initializer_list<int64_t> sizes) {
  require_tensor(name, tensor, like, dtype, sizes);
  require(sizes.end()[-1] <= 1 || tensor.stride(sizes.size() - 1) == 1, name, " is not contiguous");
  return static_cast<const Value*>(tensor.data_ptr());
}

// A (B, H, S, dim) tensor whose first three dims lie in memory in the same order as `like`'s. It
// has that one's dtype, or bfloat16 for FP8.
Tensor empty_in_order_of(const Tensor& like, int64_t dim);

// Copies a 4-d tensor, so that its rows start at multiples of 16 bytes.
Tensor with_aligned_rows(const Tensor& tensor);

Operand operand_of(const Tensor& tensor);

// Whether the kernels can use a (B, H, S, D) tensor where it is.
bool is_addressable(const Tensor& tensor);

// A tensor that the kernels read: itself if it is addressable, or else a copy padded with zeros.
class Input {
 public:
  explicit Input(const Tensor& tensor);
  Operand operand() const;

 private:
  Tensor tensor_;
};

// A tensor that the kernels write, through a padded one if it is not addressable.
class Output {
 public:
  explicit Output(Tensor result);
  Output(const Tensor& like, int64_t dim) : Output(empty_in_order_of(like, dim)) {}
  Operand operand() const;
  Tensor finish();
  Tensor zeros();

 private:
  Tensor result_;
  std::optional<Tensor> padded_;
};

}  // namespace cute_attn::api
