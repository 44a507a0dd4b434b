#include "unfused/binder.h"

namespace cute_attn::unfused {
namespace {

using enum Role;

bool has_queries(Role role) { return role == query || role == grad_out; }
int dim_of(const Problem& problem, Role role) { return role <= key ? problem.dim : problem.dim_v; }

Range heads_of(const Problem& problem, const Chunk& chunk, Role role) {
  return has_queries(role) ? chunk.heads : chunk.kv_heads(problem);
}
Range rows_of(const Chunk& chunk, Role role) {
  return has_queries(role) ? chunk.queries : chunk.keys;
}

// Describes a tensor of the user's that has the shape of the input `like`.
Source whole(const Problem& problem, const Operand& operand, Role like) {
  const bool of_queries = has_queries(like);
  return {.operand = operand,
          .batch = problem.batch,
          .heads = of_queries ? problem.heads : FastDivmod(problem.kv_heads()),
          .rows = of_queries ? problem.queries : problem.keys,
          .columns = dim_of(problem, like),
          .lengths = of_queries ? problem.query_lengths : problem.key_lengths,
          .role = like};
}

Source whole_input(const Tensors& call, Role role) {
  const Operand* const operands[] = {&call.q, &call.k, &call.grad_out, &call.v};
  return whole(call.problem, *operands[int(role)], role);
}

// Describes scratch that holds these heads, rows and columns of some tensor.
Source in_scratch(void* data, int parts, Range heads, Range rows, Range columns, int row_stride,
                  Role role = {}) {
  const int64_t head_stride = int64_t{rows.size()} * row_stride;
  return {.operand = {data, heads.size() * head_stride, head_stride, row_stride},
          .batch = parts,
          .heads = heads.size(),
          .rows = rows.size(),
          .columns = round_up(columns.size(), 8),
          .first = {heads.begin, rows.begin, columns.begin},
          .role = role};
}

}  // namespace

int Binder::repack_blocks(const Problem& problem, const Chunk& chunk, Role role) const {
  const bool is_there_already = has_queries(role) && chunk.keys.begin > 0;
  if (!scratch.repacked[int(role)] || fp64_only || is_there_already) return 0;
  const int rows = heads_of(problem, chunk, role).size() * rows_of(chunk, role).size();
  return ceil_div(rows * (dim_of(problem, role) / 8), kPassThreads);
}

RepackParams Binder::sample_params(const Bindings& bind) const {
  RepackParams params{.problem = bind.call.problem,
                      .magnitudes = bind(scratch.magnitudes),
                      .workspace = bind(workspace),
                      .heads_left = bind.call.problem.batch * bind.call.problem.heads};
  for (int i = 0; i < kUserRoles; ++i) params.tensors[i].whole = whole_input(bind.call, Role(i));
  return params;
}

RepackParams Binder::repack_params(const Bindings& bind, const Chunk& chunk) const {
  RepackParams params = sample_params(bind);
  params.heads_left -= chunk.kv_heads(params.problem).begin * params.problem.group;
  for (int i = 0; i < kUserRoles; ++i) {
    RepackParams::Item& item = params.tensors[i];
    item.repacked = repacked(bind, chunk, Role(i));
    if (!scratch.repacked[i]) continue;
    item.vectors = item.whole.columns / 8;
    item.rows = item.repacked.rows;
    item.blocks = repack_blocks(params.problem, chunk, Role(i));
  }
  return params;
}

Params Binder::phase_params(const Bindings& bind, const PhaseLaunch& launch) const {
  const Problem& problem = bind.call.problem;
  const Chunk& chunk = launch.chunk;
  const bool by_key = launch.phase == Phase::by_key;
  auto scores_as = [&](int which, Role role) {
    return in_scratch(bind(scratch.scores[which]), tiling.parts, chunk.heads, chunk.queries,
                      chunk.keys, chunking.score_columns(), role);
  };
  Params params{
      .problem = problem,
      .phase = launch.phase,
      .chunk = chunk,
      .schedule = launch.schedule,
      .column_tiles = launch.column_tiles,
      .skip_list = bind(by_key ? skip_lists.queries : skip_lists.keys),
      .magnitudes = fp64_only ? nullptr : bind(scratch.magnitudes),
      .has_stand_by = has_stand_by,
      .scores = {scores_as(0, backward ? probabilities : weights), scores_as(1, grad_scores)},
      .tile_keys = tiling.keys,
      .tile_sums = bind(scratch.tile_sums),
      .row_sums = bind(scratch.row_sums),
      .lse = backward ? nullptr : bind.call.lse,
      .workspace = bind(workspace),
      .through_transforms = launch.through_transforms,
      .sums_delta = sums_delta,
      .delta_terms = bind(delta_terms),
      .is_first = chunk.keys.begin == 0,
      .is_last = chunk.keys.end == problem.keys,
      .row_factors = bind(scratch.row_factors)};
  if (by_key) {
    params.is_first = chunk.queries.begin == 0 && chunk.heads.begin % problem.group == 0;
    params.is_last = chunk.queries.end == problem.queries && chunk.heads.end % problem.group == 0;
  }
  for (Role role : input_roles(launch.phase)) {
    params.inputs[params.input_count++] =
        int(role) < kUserRoles ? repacked(bind, chunk, role) : params.scores[role == grad_scores];
  }
  if (launch.phase != Phase::scores) set_products(bind, params);
  return params;
}

Fp64Params Binder::fp64_params(const Bindings& bind, const PhaseLaunch& launch) const {
  Fp64Params params{phase_params(bind, launch)};
  for (int i = 0; i < params.input_count; ++i) {
    const Role role = params.inputs[i].role;
    params.originals[i] = int(role) < kUserRoles ? whole_input(bind.call, role) : params.inputs[i];
  }
  return params;
}

Source Binder::repacked(const Bindings& bind, const Chunk& chunk, Role role) const {
  const Problem& problem = bind.call.problem;
  if (!scratch.repacked[int(role)] || fp64_only) return whole_input(bind.call, role);
  const int dim = dim_of(problem, role);
  return in_scratch(bind(scratch.repacked[int(role)]), tiling.parts, heads_of(problem, chunk, role),
                    rows_of(chunk, role), {0, dim}, dim, role);
}

// Each pair of inputs is one product.
std::span<const Role> Binder::input_roles(Phase phase) const {
  static constexpr Role kScores[] = {query, key, grad_out, value}, kOut[] = {weights, value};
  static constexpr Role kGradQ[] = {grad_scores, key};
  static constexpr Role kGradVAndK[] = {probabilities, grad_out, grad_scores, query};
  if (phase == Phase::scores) return {kScores, backward ? 4u : 2u};
  if (phase == Phase::by_query) return backward ? kGradQ : kOut;
  return kGradVAndK;
}

void Binder::set_products(const Bindings& bind, Params& params) const {
  const Tensors& call = bind.call;
  const Problem& problem = call.problem;
  auto product = [&](const Operand& result, Role like, Scratch<float> partial, float scale) {
    const int dim = dim_of(problem, like);
    // The partial sums of dK and dV outlast the chunks of all keys.
    const Range rows = has_queries(like) ? params.chunk.queries : Range{0, problem.keys};
    return Product{
        whole(problem, result, like),
        in_scratch(bind(partial), 1, heads_of(problem, params.chunk, like), rows, {0, dim}, dim),
        scale, ceil_div(dim, tiling.columns)};
  };
  if (!backward) {
    params.products[0] = product(call.out, grad_out, scratch.partial_out, problem.dropout.gain);
  } else if (params.phase == Phase::by_query) {
    params.products[0] = product(call.grad_q, query, scratch.partial_q, problem.scale);
  } else {
    params.products[0] = product(call.grad_v, value, scratch.partial_v, problem.dropout.gain);
    params.products[1] = product(call.grad_k, key, scratch.partial_k, problem.scale);
  }
}

}  // namespace cute_attn::unfused
