// What a call over a K/V cache has beside a Call.
#pragma once

#include "api/tensors.h"
#include "passes/append.h"

namespace cute_attn::api {

// The call's key and value are then caches: (batch, heads, capacity, dim), or (pages, heads, page
// size, dim).
struct Cache {
  static constexpr const char* kOptionsSchema =
      "Tensor? k_descale=None, Tensor? v_descale=None, Tensor? left_padding=None, "
      "Tensor? score_descale=None";

  Tensor counts;
  std::optional<Tensor> pages;
  std::optional<Tensor> new_key, new_value;
  std::optional<Tensor> key_descale, value_descale, left_padding;
  // It is the product of the queries' and the keys' descales. New keys are still divided by theirs.
  std::optional<Tensor> score_descale;

  // These are for packed queries.
  std::optional<Tensor> query_offsets = {}, drafts = {};
  int64_t longest_query = 0;

  // These are for the others.
  std::optional<Tensor> rotary_cos = {}, rotary_sin = {};
  bool rotary_interleaved = false;

  // Adds the cache to a problem that has its queries. Throws unless they go together.
  void pose(Problem& problem, const Tensor& key) const;
};

// Throws unless a tensor is float32 of (batch, K/V heads).
Descale checked_descale(const char* name, const std::optional<Tensor>& tensor, int64_t batch,
                        const Tensor& key);

// Writes the new keys and values, and rotates the queries.
class Append {
 public:
  // Throws unless the tensors fit the caches, and launches nothing.
  Append(const Cache& cache, const Problem& problem, const Tensor& query, const Tensor& key,
         const Tensor& value);

  // Returns the queries to attend with.
  Tensor run(Executor& executor) const;

 private:
  passes::AppendParams params_;
  Tensor query_;
};

}  // namespace cute_attn::api
