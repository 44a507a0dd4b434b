// The Python front explains mistakes in arguments. The checks of them here only keep a direct call
// of an op inside its tensors; the limits of the kernels are stated here alone.
#include "api/call.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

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
  const uint64_t offsets = reinterpret_cast<uintptr_t>(tensor.data_ptr()) |
                           (stride(0) | stride(1) | stride(2)) * tensor.element_size() | 16;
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
            .alignment = stride(3) == 1 ? int(offsets & -offsets) : 0};
  mask.size_summary(problem.queries, problem.keys);
  return mask;
}

template <class Value>
const Value* checked_vector(const char* name, const Tensor& tensor, const Tensor& query,
                            ScalarType dtype, std::initializer_list<int64_t> sizes) {
  require_tensor(name, tensor, query, dtype, sizes);
  require(sizes.end()[-1] <= 1 || tensor.stride(sizes.size() - 1) == 1, name, " is not contiguous");
  return static_cast<const Value*>(tensor.data_ptr());
}

// Turns a problem over one long sequence into one over the sequences that are packed in it.
void unpack(Problem& problem, const Packing& packing, const Tensor& query) {
  const int64_t offsets = packing.query_offsets.numel();
  require(problem.batch == 1 && offsets > 0, "the op takes a batch of 1, and at least one offset");
  require_supported(offsets * (problem.heads + 1) < INT32_MAX / 16,
                    "there are too many sequences for one call: ", offsets - 1);
  auto lengths = [&](const char* name, const Tensor& starts, int tokens) {
    return Lengths{checked_vector<int>(name, starts, query, ScalarType::Int, {offsets}), tokens};
  };
  auto longest = [](int64_t promised, int tokens) {
    return std::min<int64_t>(std::max<int64_t>(promised, 1), tokens);
  };
  problem.batch = offsets - 1;
  problem.query_lengths = lengths("cu_seqlens_q", packing.query_offsets, problem.queries);
  problem.key_lengths = lengths("cu_seqlens_k", packing.key_offsets, problem.keys);
  problem.queries = longest(packing.longest_query, problem.queries);
  problem.keys = longest(packing.longest_key, problem.keys);
}

}  // namespace

Lengths Cache::lengths(int64_t batch, const Tensor& key) const {
  require(0 <= appended && appended < kMaxLength, "cannot append ", appended, " keys");
  Lengths result{
      .counts = checked_vector<int>("cache_seqlens", counts, key, ScalarType::Int, {batch}),
      .appended = int(appended)};
  if (!pages) return result;
  require(pages->dim() == 2, "the op takes a 2-d block_table");
  result.pages =
      checked_vector<int>("block_table", *pages, key, ScalarType::Int, {batch, pages->size(1)});
  result.pages_stride = pages->stride(0);
  result.page_size = std::min<int64_t>(key.size(2), kMaxLength);
  result.page_count = std::min<int64_t>(key.size(0), INT32_MAX);
  return result;
}

int Cache::capacity(const Tensor& key) const {
  const int64_t keys = key.size(2) * (!pages ? 1 : key.size(0) > 0 ? pages->size(1) : 0);
  require_supported(keys < kMaxLength, "the cache holds ", keys, " keys a sequence; the limit is ",
                    kMaxLength - 1);
  return keys;
}

Problem Call::problem() const {
  require(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, "the op takes 4-d tensors");
  require(query.is_cuda(), "query is not on the CUDA device of the others");
  const ScalarType dtype = query.scalar_type();
  const Dtype kernel_dtype = checked_dtype("query", query);
  const int64_t batch = query.size(0), heads = query.size(1), kv_heads = key.size(1);
  const int64_t entries = cache && cache->pages ? key.size(0) : batch;
  require_tensor("key", key, query, dtype, {entries, kv_heads, key.size(2), query.size(3)});
  require_tensor("value", value, query, dtype, {entries, kv_heads, key.size(2), value.size(3)});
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
                 .deterministic = deterministic.value_or(false)};
  require(!mask || !(packing || cache), "packed sequences and caches take no mask");
  if (packing) unpack(result, *packing, query);
  if (cache) {
    result.key_lengths = cache->lengths(batch, key);
    result.keys = cache->capacity(key);
  }
  if (mask) result.mask = checked_mask(*mask, query, result);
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

Request Call::forward_request(bool infers) const {
  return {.pass = Pass::forward, .family = forced_family(family), .infers = infers};
}

Request Call::backward_request(bool mask_needs_grad) const {
  Request request{.pass = Pass::backward, .family = forced_family(family)};
  if (mask_needs_grad) {
    request.mask_gradient = {int(mask->size(0)), int(mask->size(1)), int(mask->size(2)),
                             int(mask->size(3))};
  }
  return request;
}

bool Call::must_copy_mask() const { return mask && mask->size(3) > 1 && mask->stride(3) > 1; }

void Call::make_mask_readable(Problem& posed) {
  if (!must_copy_mask()) return;
  for (int dim = 0; dim < 3; ++dim) {
    if (mask->stride(dim) == 0) mask = torch::stable::narrow(*mask, dim, 0, 1);
  }
  mask = as_contiguous(*mask);
  posed.mask = checked_mask(*mask, query, posed);
}

bool has_no_scores(const Problem& problem) {
  return problem.batch == 0 || problem.heads == 0 || problem.queries == 0 || problem.keys == 0;
}

}  // namespace cute_attn::api
