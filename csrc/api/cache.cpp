#include "api/cache.h"

#include "dispatch/launch.h"

namespace cute_attn::api {

void append_to_cache(const Call& call, const Tensor& key, const Tensor& value) {
  const Problem problem = call.problem();
  const int64_t heads = call.key.size(1), tokens = call.cache->appended;
  auto pair = [&](const char* name, const Tensor& fresh, const Tensor& cache) {
    require_tensor(name, fresh, cache, cache.scalar_type(),
                   {problem.batch, heads, tokens, cache.size(3)});
    return passes::AppendParams::Pair{operand_of(cache), operand_of(fresh), cache.stride(3),
                                      fresh.stride(3), int(cache.size(3))};
  };
  const int64_t rows = problem.batch * heads * tokens;
  require_supported(rows < INT32_MAX / 4, "key has too many rows for one call: ", rows);
  const passes::AppendParams params{
      .pairs = {pair("key", key, call.key), pair("value", value, call.value)},
      .lengths = problem.key_lengths,
      .batch = problem.batch,
      .capacity = problem.keys,
      .heads = int(heads),
      .tokens = int(tokens)};
  if (rows == 0) return;
  const DeviceScope scope(call.query);
  // Throws now what the attention would throw later.
  if (!has_no_scores(problem))
    plan_for(Pass::forward, problem, scope.queue().device, {call.forced_family()});
  run_append(problem.dtypes.query, params, scope.queue());
}

}  // namespace cute_attn::api
