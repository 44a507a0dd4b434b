// The Python front explains mistakes in shapes. The checks of them here only keep a direct call of
// an op inside its tensors; the limits of the kernels are stated here alone.
#include "api/checks.h"

#include <algorithm>
#include <sstream>

namespace cute_attn::api {
namespace {

constexpr int kMaxHeadDim = 256;

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  ((message << "cute_attn: ") << ... << parts);
  throw std::runtime_error(message.str());
}

int checked_head_dim(const char* name, const Tensor& tensor) {
  const int64_t dim = tensor.size(3);
  require(dim <= kMaxHeadDim, name, " has head dim ", dim, "; on CUDA the limit is ", kMaxHeadDim);
  return padded(dim, kDimMultiple);
}

int checked_length(const char* name, const Tensor& tensor) {
  const int64_t length = tensor.size(2);
  require(length < kMaxLength, name, " has ", length, " rows; the limit is ", kMaxLength - 1);
  // Tiles are counted in an int, and none has fewer than 32 rows.
  const int64_t strips = tensor.size(0) * tensor.size(1) * (tiles_in(length, 32) + 8);
  require(strips < INT32_MAX / 2, name,
          " has too many heads and rows for one call: ", tensor.size(0), " x ", tensor.size(1),
          " x ", length, "; split the batch");
  return length;
}

}  // namespace

std::optional<Family> checked_family(int64_t family) {
  if (family == 0) return std::nullopt;
  require(family == 80 || family == 90, "family is ", family, "; 0, 80 and 90 are accepted");
  return Family(family);
}

void require_tensor(const char* name, const Tensor& tensor, const Tensor& like, ScalarType dtype,
                    std::initializer_list<int64_t> sizes) {
  require(tensor.is_cuda() && tensor.get_device_index() == like.get_device_index(), name,
          " is not on query's CUDA device");
  require(tensor.scalar_type() == dtype, name, " has dtype ", tensor.scalar_type(), ", not ",
          dtype);
  require(std::ranges::equal(tensor.sizes(), sizes), name, "'s shape does not match the others'");
}

Problem checked_problem(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                        Window window) {
  require(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "the op takes 4-d tensors");
  require(query.is_cuda(), "query is not on key's and value's CUDA device");
  const ScalarType dtype = query.scalar_type();
  require(dtype == ScalarType::Half || dtype == ScalarType::BFloat16, "query has dtype ", dtype,
          "; on CUDA the kernels take float16 and bfloat16");
  const int64_t batch = query.size(0), heads = query.size(1), kv_heads = key.size(1);
  require_tensor("key", key, query, dtype, {batch, kv_heads, key.size(2), query.size(3)});
  require_tensor("value", value, query, dtype, {batch, kv_heads, key.size(2), value.size(3)});
  require(kv_heads > 0 ? heads % kv_heads == 0 : heads == 0, "key's ", kv_heads,
          " heads do not divide query's ", heads);
  require(query.size(3) > 0, "query has head dim 0");
  return {.dtype = dtype == ScalarType::Half ? Dtype::fp16 : Dtype::bf16,
          .batch = int(batch),
          .heads = int(heads),
          .group = heads > 0 ? int(heads / kv_heads) : 1,
          .queries = checked_length("query", query),
          .keys = checked_length("key", key),
          .dim = checked_head_dim("query", query),
          .dim_v = checked_head_dim("value", value),
          .scale = float(scale),
          .window = window};
}

}  // namespace cute_attn::api
