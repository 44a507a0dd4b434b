#include "passes/quantize.h"

#include "launch/cost.h"
#include "passes/image.h"

namespace cute_attn::passes {
namespace {

bool has_int8_scores(const Job& job) { return job.variant.arithmetic == Arithmetic::int8; }
bool has_fp8_values(const Job& job) { return job.variant.family == Family::sm90; }

// The rows are (batch, head, row, dim), or (head, token, dim) if packed.
Operand int8_rows(void* data, const Lengths& lengths, int heads, int longest, int dim) {
  if (lengths.starts) return Lengths::ragged_view({data, 0, int64_t{lengths.tokens} * dim, dim}, 1);
  const int64_t of_head = int64_t{longest} * dim;
  return {data, heads * of_head, of_head, dim};
}

}  // namespace

QuantizeSetup::QuantizeSetup(const Job& job, Plan& plan) {
  const Problem& problem = job.problem;
  layout_ = {.key_tiles = TileNumbering::make(problem.key_lengths, problem.batch,
                                              problem.kv_heads(), problem.keys, job.variant.keys),
             .dim = round_up(problem.dim, 16),
             .dim_v = job.variant.dim_v};
  const int64_t tiles = layout_.key_tiles.count, dim = layout_.dim;
  const int64_t kv_heads = int64_t{problem.batch} * problem.kv_heads();
  Arena& scratch = plan.scratch;
  if (has_int8_scores(job)) {
    k_ = scratch.allocate<int8_t>(problem.transposed().query_count() * dim);
    centres_ = scratch.allocate<int8_t>(tiles * dim);
    key_scales_ = scratch.allocate<KeyScale>(tiles + kLargestGroup);
    key_means_ = scratch.allocate<float>(kv_heads * kMostChannels);
    if (has_fp8_values(job)) {
      channels_ = scratch.allocate<ValueChannel>(kv_heads * kMostChannels);
      is_outgrown_ = scratch.allocate<int>(1);
    }
  }
  if (has_fp8_values(job))
    values_ = scratch.allocate<uint8_t>(tiles * job.variant.keys * layout_.dim_v);

  auto launch = [&](std::string_view name, int64_t blocks, bool repeats = false) {
    plan.launch(pass_kernel(name, name_of(problem.dtypes.query), kQuantizeThreads), blocks,
                [*this, repeats](const Bindings& bind) { return pass_params(bind, repeats); });
  };
  if (k_) launch("sample_means", (channels_ ? 2 : 1) * kv_heads), launch("quantize_keys", tiles);
  if (values_) launch("transpose_values", tiles);
  if (channels_)
    launch("transpose_values", std::min<int64_t>(tiles, 4 * job.card.sms), /*repeats=*/true);
}

QuantizeParams QuantizeSetup::pass_params(const Bindings& bind, bool repeats) const {
  const Problem& problem = bind.call.problem;
  return {bind.call,
          {layout_.key_tiles, layout_.dim, layout_.dim_v, bind(key_scales_), bind(centres_),
           bind(values_), bind(key_means_), bind(channels_)},
          int8_rows(bind(k_), problem.key_lengths, problem.kv_heads(), problem.keys, layout_.dim),
          bind(is_outgrown_),
          repeats};
}

QuantizedParams QuantizeSetup::params(const Bindings& bind, QueryTileParams given) const {
  const QuantizeParams pass = pass_params(bind);
  if (k_) given.k = pass.int8_k;
  return {given, pass.quantized};
}

double time_to_quantize(const Job& job) {
  const Problem& problem = job.problem;
  const double keys = problem.transposed().query_count();
  const double values = has_fp8_values(job) ? keys * problem.dim_v : 0;
  if (!has_int8_scores(job))
    return cost::model.time_of_a_pass + cost::time_of_bytes(job.card, 2 * values);
  // An element is read in 16 bits and written in 8.
  const double bytes = 3 * (keys * problem.dim + values);
  // A block of these passes waits for memory several times in a row, so each counts twice.
  const int passes = 2 + has_fp8_values(job);
  const double time =
      2 * passes * cost::model.time_of_a_pass + cost::time_of_bytes(job.card, bytes);
  // A mask that the estimates take for full may well hide half of the tiles, and of the gain.
  return time * (problem.mask.exists() && cost::share_of_tiles(job) == 1 ? 2 : 1) +
         cost::model.least_gain_of_8_bits;
}

}  // namespace cute_attn::passes
