#include "api/cache.h"

namespace cute_attn::api {
namespace {

int capacity_of(const Cache& cache, const Tensor& key) {
  const int64_t pages = !cache.pages ? 1 : key.size(0) > 0 ? cache.pages->size(1) : 0;
  const int64_t keys = key.size(2) * pages;
  require_supported(keys < kMaxLength, "the cache holds ", keys, " keys a sequence; the limit is ",
                    kMaxLength - 1);
  return keys;
}

Lengths lengths_of(const Cache& cache, int64_t batch, const Tensor& key) {
  const int64_t appended = cache.new_key && !cache.query_offsets ? cache.new_key->size(2) : 0;
  require(appended < kMaxLength, "cannot append ", appended, " keys");
  Lengths result{
      .counts = checked_vector<int>("cache_seqlens", cache.counts, key, ScalarType::Int, {batch}),
      .appended = int(appended)};
  if (!cache.pages) return result;
  const Tensor& pages = *cache.pages;
  require(pages.dim() == 2, "the op takes a 2-d block_table");
  result.pages =
      checked_vector<int>("block_table", pages, key, ScalarType::Int, {batch, pages.size(1)});
  result.pages_stride = pages.stride(0);
  result.page_size = std::min<int64_t>(key.size(2), kMaxLength);
  result.page_count = std::min<int64_t>(key.size(0), INT32_MAX);
  return result;
}

DraftMask checked_drafts(const Tensor& tensor, const Problem& problem, const Tensor& key) {
  require(tensor.dim() == 2 && tensor.size(1) >= problem.queries,
          "the op takes a 2-d draft_mask with a column for each query of a sequence");
  return {checked_vector<uint8_t>("draft_mask", tensor, key, ScalarType::Bool,
                                  {problem.query_lengths.tokens, tensor.size(1)}),
          tensor.stride(0)};
}

passes::RowCopy row_copy(const Tensor& source, const Tensor& target) {
  const int64_t rows = source.size(0) * source.size(1) * source.size(2);
  require_supported(rows < INT32_MAX / 4, "there are too many new rows for one call: ", rows);
  return {operand_of(source),  operand_of(target),  source.stride(3),    target.stride(3),
          int(source.size(3)), int(source.size(1)), int(source.size(2)), int(rows)};
}

passes::Rotary checked_rotary(const Cache& cache, const Tensor& query) {
  const Tensor &cos = *cache.rotary_cos, &sin = *cache.rotary_sin;
  require(cos.dim() == 2 && 0 < cos.size(0) && cos.size(0) < INT32_MAX &&
              2 * cos.size(1) <= query.size(3) && cos.is_contiguous() && sin.is_contiguous(),
          "the op takes contiguous rotary tables of (positions, up to half the head dim)");
  const bool is_fp32 = cos.scalar_type() == ScalarType::Float;
  for (const Tensor* table : {&cos, &sin}) {
    require_tensor("a rotary table", *table, query,
                   is_fp32 ? ScalarType::Float : query.scalar_type(), {cos.size(0), cos.size(1)});
  }
  return {cos.data_ptr(),   sin.data_ptr(),           int(cos.size(0)),
          int(cos.size(1)), cache.rotary_interleaved, is_fp32};
}

}  // namespace

Descale checked_descale(const char* name, const std::optional<Tensor>& tensor, int64_t batch,
                        const Tensor& key) {
  if (!tensor) return {};
  require_tensor(name, *tensor, key, ScalarType::Float, {batch, key.size(1)});
  require_supported(
      tensor->stride(0) * (batch - 1) + tensor->stride(1) * (key.size(1) - 1) < INT32_MAX, name,
      " has too large strides");
  return {static_cast<const float*>(tensor->data_ptr()), int(tensor->stride(0)),
          int(tensor->stride(1))};
}

void Cache::pose(Problem& problem, const Tensor& key) const {
  require(new_key.has_value() == new_value.has_value() && (!new_key || new_key->dim() == 4),
          "the op takes both a 4-d new key and value, or neither");
  require(rotary_cos.has_value() == rotary_sin.has_value() && (new_key || !rotary_cos),
          "the op takes both rotary tables and a new key, or no table");
  const int64_t batch = problem.batch;
  problem.key_lengths = lengths_of(*this, batch, key);
  problem.keys = capacity_of(*this, key);
  problem.cache = {.appends_queries = query_offsets && new_key,
                   .key_descale = checked_descale("k_descale", key_descale, batch, key),
                   .value_descale = checked_descale("v_descale", value_descale, batch, key)};
  if (left_padding) {
    problem.cache.left_padding =
        checked_vector<int>("left_padding", *left_padding, key, ScalarType::Int, {batch});
  }
  if (drafts) problem.cache.drafts = checked_drafts(*drafts, problem, key);
}

Append::Append(const Cache& cache, const Problem& problem, const Tensor& query, const Tensor& key,
               const Tensor& value)
    : params_{problem}, query_(query) {
  const int64_t tokens = (cache.query_offsets ? query : *cache.new_key).size(2);
  auto checked_copy = [&](const char* name, const Tensor& fresh, const Tensor& target) {
    require_tensor(name, fresh, query, query.scalar_type(),
                   {query.size(0), target.size(1), tokens, target.size(3)});
    return row_copy(fresh, target);
  };
  params_.keys = checked_copy("key", *cache.new_key, key);
  params_.values = checked_copy("value", *cache.new_value, value);
  if (!cache.rotary_cos) return;
  params_.rotary = checked_rotary(cache, query);
  query_ = empty_in_order_of(query, query.size(3));
  params_.queries = row_copy(query, query_);
}

Tensor Append::run(Executor& executor) const {
  if (params_.problem.batch > 0) passes::run_append(params_, executor);
  return query_;
}

}  // namespace cute_attn::api
