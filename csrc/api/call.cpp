// The Python front explains mistakes in arguments. The checks of them here only keep a direct call
// of an op inside its tensors; the limits of the kernels are stated here alone.
#include "api/call.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "passes/summarize.h"

namespace cute_attn::api {
namespace {

constexpr int kMaxHeadDim = 1024;

int checked_head_dim(const char* name, const Tensor& tensor) {
  const int64_t dim = tensor.size(3);
  require_supported(dim <= kMaxHeadDim, name, " has head dim ", dim, "; on CUDA the limit is ",
                    kMaxHeadDim);
  return round_up(dim, kDimMultiple);
}

int checked_length(const char* name, const Tensor& tensor) {
  const int64_t length = tensor.size(2);
  require_supported(length < kMaxLength, name, " has ", length, " rows; the limit is ",
                    kMaxLength - 1);
  // Tiles are counted in an int, and the smallest have 16 rows.
  const int64_t tiles = tensor.size(0) * tensor.size(1) * (ceil_div(length, 32) + 8);
  require_supported(tiles < INT32_MAX / 2, name,
                    " has too many heads and rows for one call: ", tensor.size(0), " x ",
                    tensor.size(1), " x ", length, "; split the batch");
  return length;
}

int window_side(int64_t reach) {
  return reach < 0 ? Window::kOpen : std::min<int64_t>(reach, Window::kOpen);
}

std::optional<Family> forced_family(int64_t family) {
  if (family == 0) return std::nullopt;
  require(family == 80 || family == 90, "family is ", family, "; 0, 80 and 90 are accepted");
  return Family(family);
}

// Returns the power of two, up to 16, at whose multiples all rows start.
int alignment_of(const Tensor& tensor) {
  const Operand rows = operand_of(tensor);
  const uint64_t offsets =
      reinterpret_cast<uintptr_t>(rows.data) |
      (rows.batch_stride | rows.head_stride | rows.row_stride) * tensor.element_size() | 16;
  return offsets & -offsets;
}

// Turns one long sequence of `longest` rows into those that are packed in it.
Lengths unpacked(const char* name, const Tensor& offsets, int64_t promised, int64_t batch,
                 const Tensor& query, int& longest) {
  const int tokens = longest;
  longest = std::min<int64_t>(std::max<int64_t>(promised, 1), tokens);
  return {checked_vector<int>(name, offsets, query, ScalarType::Int, {batch + 1}), tokens};
}

void unpack_queries(Problem& problem, const Tensor& offsets, int64_t longest, const Tensor& query) {
  const int64_t count = offsets.numel();
  require(problem.batch == 1 && count > 0, "the op takes a batch of 1, and at least one offset");
  require_supported(count * (problem.heads + 1) < INT32_MAX / 16,
                    "there are too many sequences for one call: ", count - 1);
  problem.batch = count - 1;
  problem.query_lengths =
      unpacked("cu_seqlens_q", offsets, longest, problem.batch, query, problem.queries);
}

bool is_first_columns_of(const Tensor& key, const Tensor& value) {
  if (value.data_ptr() != key.data_ptr() || value.size(3) > key.size(3)) return false;
  for (int dim = 0; dim < 4; ++dim) {
    if (value.size(dim) > 1 && value.stride(dim) != key.stride(dim)) return false;
  }
  return true;
}

}  // namespace

Mask checked_mask(const Tensor& tensor, const Tensor& query, const Problem& problem) {
  require(tensor.dim() == 4, "the op takes a 4-d mask");
  const ScalarType dtype = tensor.scalar_type();
  const auto sizes = tensor.sizes();
  auto one_or = [&](int dim, int64_t whole) { return sizes[dim] == 1 ? 1 : whole; };
  const bool divides_batch = sizes[0] > 0 && problem.batch % sizes[0] == 0;
  require_tensor(
      "mask", tensor, query,
      dtype == ScalarType::Bool || dtype == ScalarType::Float ? dtype : query.scalar_type(),
      {divides_batch ? sizes[0] : problem.batch, one_or(1, problem.heads),
       one_or(2, problem.queries), one_or(3, problem.keys)});

  auto stride = [&](int dim) { return sizes[dim] == 1 ? 0 : tensor.stride(dim); };
  Mask mask{.type = dtype == ScalarType::Bool    ? Mask::Type::boolean
                    : dtype == ScalarType::Float ? Mask::Type::fp32
                                                 : Mask::Type::element,
            .data = tensor.data_ptr(),
            .batch_stride = stride(0),
            .head_stride = stride(1),
            .query_stride = stride(2),
            .key_stride = stride(3),
            .repeat = problem.batch > 0 ? int(problem.batch / sizes[0]) : 1,
            .batches = stride(0) ? int(sizes[0]) : 1,
            .heads = stride(1) ? int(sizes[1]) : 1,
            .alignment = stride(3) == 1 ? alignment_of(tensor) : 0};
  mask.size_summary(problem.queries, problem.keys);
  return mask;
}

Problem Call::problem() const {
  require(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "the op takes 4-d tensors");
  require(query.is_cuda(), "query is not on the CUDA device of the others");
  const bool has_fp8_query = !cache && query.scalar_type() == ScalarType::Float8_e4m3fn;
  const Dtype kernel_dtype = has_fp8_query ? Dtype::e4m3 : checked_dtype("query", query);
  const int64_t batch = query.size(0), heads = query.size(1), kv_heads = key.size(1);
  const bool is_fp8 = cache && key.scalar_type() == ScalarType::Float8_e4m3fn;
  const ScalarType dtype = (is_fp8 ? key : query).scalar_type();
  require_tensor("key", key, query, dtype, {key.size(0), kv_heads, key.size(2), query.size(3)});
  require_tensor("value", value, query, dtype, {key.size(0), kv_heads, key.size(2), value.size(3)});
  require_supported(!is_fp8 || kernel_dtype != Dtype::fp32,
                    "an FP8 cache takes float16 or bfloat16 queries");
  require(kv_heads > 0 ? heads % kv_heads == 0 : heads == 0, "key's ", kv_heads,
          " heads do not divide query's ", heads);
  require(query.size(3) > 0 && value.size(3) > 0, "the op takes no head dim of 0");

  Problem result{.dtypes = kernel_dtype,
                 .batch = int(batch),
                 .heads = int(heads),
                 .group = heads > 0 ? int(heads / kv_heads) : 1,
                 .queries = checked_length("query", query),
                 .keys = cache ? 0 : checked_length("key", key),
                 .dim = checked_head_dim("query", query),
                 .dim_v = checked_head_dim("value", value),
                 .scale = float(scale),
                 .window = {window_side(left), window_side(right), bottom_right},
                 .softcap = Softcap::make(softcap, scale),
                 .deterministic = deterministic.value_or(false),
                 .batch_invariant = batch_invariant,
                 .value_is_in_key = is_first_columns_of(key, value)};
  if (is_fp8) result.dtypes.key_value = Dtype::e4m3;
  if (has_fp8_query) result.dtypes.output = Dtype::bf16;
  require(!mask || !(packing || cache), "packed sequences and caches take no mask");
  if (packing) {
    unpack_queries(result, packing->query_offsets, packing->longest_query, query);
    result.key_lengths = unpacked("cu_seqlens_k", packing->key_offsets, packing->longest_key,
                                  result.batch, query, result.keys);
  }
  if (cache && cache->query_offsets)
    unpack_queries(result, *cache->query_offsets, cache->longest_query, query);
  require((cache && cache->pages) || key.size(0) == (packing ? 1 : result.batch),
          "key's shape does not match the others'");
  if (cache) cache->pose(result, key);
  pose_masks(result);
  if (slopes) {
    result.alibi = {
        checked_vector<float>("slopes", *slopes, query, ScalarType::Float, {result.batch, heads}),
        int(slopes->stride(0))};
  }
  if (sinks)
    result.sinks = checked_vector<float>("sinks", *sinks, query, ScalarType::Float, {heads});
  if (seed) {
    result.dropout = Dropout::make(
        checked_vector<uint64_t>("seed", *seed, query, ScalarType::Long, {1}), dropout_p);
  }
  return result;
}

void Call::require_results(const Tensor& out, const Tensor& lse) const {
  const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2);
  require_tensor("out", out, query, query.scalar_type(), {batch, heads, queries, value.size(3)});
  require_tensor("lse", lse, query, ScalarType::Float, {batch, heads, queries, 2});
}

void Call::pose_masks(Problem& problem) const {
  if (mask) problem.mask = checked_mask(*mask, query, problem);
  if (sparsity) sparsity->pose(problem, query);
  if (!summary) return;
  require(mask && !sparsity, "only a dense mask by itself has a summary");
  require_tensor("summary", *summary, query, ScalarType::Short, {summary->numel()});
  // A hook on saved tensors may have copied an expanded mask in full. That needs a new summary.
  if (2 * summary->numel() == passes::summary_bytes(problem.mask) && summary->is_contiguous() &&
      reinterpret_cast<uintptr_t>(summary->data_ptr()) % 16 == 0) {
    problem.mask.place_summary(summary->data_ptr());
  }
}

Request Call::forward_request(bool infers) const {
  return {.pass = Pass::forward,
          .family = forced_family(family),
          .infers = infers,
          .allows_8bit = allows_8bit};
}

Request Call::backward_request(bool mask_needs_grad) const {
  Request request{.pass = Pass::backward, .family = forced_family(family)};
  if (mask_needs_grad) {
    request.mask_gradient = {int(mask->size(0)), int(mask->size(1)), int(mask->size(2)),
                             int(mask->size(3))};
  }
  return request;
}

// The kernels read a mask's keys as neighbours. And TMA loads a bias only if its rows are aligned,
// which is worth a copy where many heads share it.
bool Call::must_copy_mask() const {
  if (!mask || mask->size(3) == 1 || mask->stride(3) == 0) return false;
  if (mask->stride(3) > 1) return true;
  constexpr int kManyHeads = 16, kManyKeys = 128;
  auto size = [&](int dim) { return mask->stride(dim) == 0 ? 1 : mask->size(dim); };
  return mask->scalar_type() == query.scalar_type() && mask->element_size() == kHalfBytes &&
         size(2) > 1 && size(3) > kManyKeys && alignment_of(*mask) < 16 &&
         query.size(0) * query.size(1) >= kManyHeads * size(0) * size(1);
}

void Call::make_mask_readable(Problem& posed) {
  if (!must_copy_mask()) return;
  for (int dim = 0; dim < 3; ++dim) {
    if (mask->stride(dim) == 0) mask = torch::stable::narrow(*mask, dim, 0, 1);
  }
  mask = with_aligned_rows(*mask);
  pose_masks(posed);
}

bool has_no_scores(const Problem& problem) {
  return problem.batch == 0 || problem.heads == 0 || problem.queries == 0 || problem.keys == 0;
}

}  // namespace cute_attn::api
