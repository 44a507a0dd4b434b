#include "api/tensors.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>

namespace cute_attn::api {
namespace {

// The symbol lives in torch's CUDA library, which a CPU-only torch lacks, so it is not linked.
cudaStream_t current_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const Getter getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("cute_attn: this torch was not built for CUDA");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

Stream stream_of(int device, const ContextKeeper& context) {
  // torch binds a context to a thread lazily, and autograd's threads may have none yet.
  if (!context.found_one()) check_cuda(cudaSetDevice(device), "selecting the device");
  return {device, current_stream(device)};
}

// The stable ops allocate through the boxed dispatcher, which takes several times as long.
Tensor allocate(const Tensor& like, int32_t dtype, std::span<const int64_t> sizes,
                std::span<const int64_t> strides) {
  return allocating([&] {
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                    dtype, aoti_torch_device_type_cuda(),
                                                    like.get_device_index(), &handle));
    return Tensor(handle);
  });
}

Tensor allocate_contiguous(const Tensor& like, int32_t dtype, std::span<const int64_t> sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size() - 1; i > 0; --i)
    strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
  return allocate(like, dtype, sizes, strides);
}

int32_t dtype_code(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

int dim_multiple(const Tensor& tensor) {
  return tensor.element_size() == 1 ? 2 * kDimMultiple : kDimMultiple;
}

Tensor empty_padded(const Tensor& like) {
  return empty_of_dtype(
      like, {like.size(0), like.size(1), like.size(2), round_up(like.size(3), dim_multiple(like))});
}

Tensor leading_columns(Tensor tensor, int64_t count) {
  return torch::stable::narrow(tensor, 3, 0, count);
}

}  // namespace

DeviceScope::DeviceScope(const Tensor& tensor)
    : guard_(tensor.get_device_index()), stream_(stream_of(tensor.get_device_index(), context_)) {}

Tensor empty_floats(const Tensor& like, std::initializer_list<int64_t> sizes) {
  return allocate_contiguous(like, aoti_torch_dtype_float32(), sizes);
}

Tensor empty_ints(const Tensor& like, std::initializer_list<int64_t> sizes) {
  return allocate_contiguous(like, aoti_torch_dtype_int32(), sizes);
}

Tensor empty_shorts(const Tensor& like, std::initializer_list<int64_t> sizes) {
  return allocate_contiguous(like, aoti_torch_dtype_int16(), sizes);
}

Tensor empty_of_dtype(const Tensor& like, std::initializer_list<int64_t> sizes) {
  return allocate_contiguous(like, dtype_code(like), sizes);
}

Dtype checked_dtype(const char* name, const Tensor& tensor) {
  const ScalarType dtype = tensor.scalar_type();
  if (dtype == ScalarType::Half) return Dtype::fp16;
  if (dtype == ScalarType::BFloat16) return Dtype::bf16;
  require_supported(
      dtype == ScalarType::Float, name, " has dtype ", dtype,
      ", for which there is no CUDA kernel; float16, bfloat16 and float32 are accepted");
  return Dtype::fp32;
}

void require_tensor(const char* name, const Tensor& tensor, const Tensor& like, ScalarType dtype,
                    std::initializer_list<int64_t> sizes) {
  require(tensor.is_cuda() && tensor.get_device_index() == like.get_device_index(), name,
          " is not on the CUDA device of the others");
  require(tensor.scalar_type() == dtype, name, " has dtype ", tensor.scalar_type(), ", not ",
          dtype);
  require(std::ranges::equal(tensor.sizes(), sizes), name, "'s shape does not match the others'");
}

// cute_attn/_ops/fakes.py predicts these strides for torch.compile.
Tensor empty_in_order_of(const Tensor& like, int64_t dim) {
  const auto like_sizes = like.sizes(), like_strides = like.strides();
  auto depth = [&](int i) { return std::pair(like_strides[i] ? like_strides[i] : INT64_MAX, -i); };
  std::array inner_first{2, 1, 0};
  std::ranges::sort(inner_first, {}, depth);

  const std::array<int64_t, 4> sizes{like_sizes[0], like_sizes[1], like_sizes[2], dim};
  std::array<int64_t, 4> strides{0, 0, 0, 1};
  int64_t stride = std::max<int64_t>(dim, 1);
  for (int i : inner_first) {
    strides[i] = stride;
    stride *= std::max<int64_t>(sizes[i], 1);
  }
  const bool is_fp8 = like.scalar_type() == ScalarType::Float8_e4m3fn;
  return allocate(like, is_fp8 ? aoti_torch_dtype_bfloat16() : dtype_code(like), sizes, strides);
}

Tensor with_aligned_rows(const Tensor& tensor) {
  Tensor copy = leading_columns(empty_padded(tensor), tensor.size(3));
  torch::stable::copy_(copy, tensor);
  return copy;
}

Operand operand_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  // The stride of a dim of size 1 may be anything.
  auto stride = [&](int dim) { return sizes[dim] == 1 ? 0 : strides[dim]; };
  return {tensor.data_ptr(), stride(0), stride(1), stride(2)};
}

bool is_addressable(const Tensor& tensor) {
  const Operand operand = operand_of(tensor);
  const int64_t strides = operand.batch_stride | operand.head_stride | operand.row_stride;
  return tensor.stride(3) == 1 && (tensor.size(3) | strides) % dim_multiple(tensor) == 0 &&
         reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 &&
         operand.row_stride * int64_t(tensor.element_size()) <= Operand::kMaxRowBytes;
}

Input::Input(const Tensor& tensor) : tensor_(tensor) {
  if (is_addressable(tensor)) return;
  const int dim = tensor.size(3);
  tensor_ = empty_padded(tensor);
  if (tensor_.size(3) != dim) torch::stable::zero_(tensor_);
  Tensor columns = leading_columns(tensor_, dim);
  torch::stable::copy_(columns, tensor);
}

Operand Input::operand() const { return operand_of(tensor_); }

Output::Output(Tensor result) : result_(std::move(result)) {
  if (!is_addressable(result_)) padded_ = empty_padded(result_);
}

Operand Output::operand() const { return operand_of(padded_ ? *padded_ : result_); }

Tensor Output::finish() {
  if (padded_) torch::stable::copy_(result_, leading_columns(*padded_, result_.size(3)));
  return result_;
}

Tensor Output::zeros() { return torch::stable::zero_(result_); }

}  // namespace cute_attn::api
