#include "api/cache.h"

namespace cute_attn::api {

passes::AppendParams checked_append(const Call& call, const Problem& problem, const Tensor& key,
                                    const Tensor& value) {
  const int64_t heads = call.key.size(1), tokens = call.cache->appended;
  auto pair = [&](const char* name, const Tensor& fresh, const Tensor& cache) {
    require_tensor(name, fresh, cache, cache.scalar_type(),
                   {problem.batch, heads, tokens, cache.size(3)});
    return passes::AppendParams::Pair{operand_of(cache), operand_of(fresh), cache.stride(3),
                                      fresh.stride(3), int(cache.size(3))};
  };
  const int64_t rows = problem.batch * heads * tokens;
  require_supported(rows < INT32_MAX / 4, "key has too many rows for one call: ", rows);
  return {.pairs = {pair("key", key, call.key), pair("value", value, call.value)},
          .lengths = problem.key_lengths,
          .batch = problem.batch,
          .capacity = problem.keys,
          .heads = int(heads),
          .tokens = int(tokens)};
}

}  // namespace cute_attn::api
