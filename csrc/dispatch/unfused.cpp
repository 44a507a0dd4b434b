#include "dispatch/unfused.h"

#include "dispatch/tensor_map.h"
#include "unfused/mask_sum.h"

namespace cute_attn {
namespace {

using namespace unfused;

// Scratch that holds these heads, rows and columns of some tensor.
Source scratch(void* data, int parts, Range heads, Range rows, Range columns, int row_stride,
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

class ChunkRunner {
 public:
  // `inputs` are in the order of Role.
  ChunkRunner(const Plan& plan, std::array<Operand, kUserRoles> inputs, Queue queue)
      : plan_(plan),
        problem_(plan.problem),
        geometry_(plan.variant->geometry),
        chunking_(plan.chunking),
        queue_(queue),
        repack_{.problem = problem_, .workspace = plan.workspace} {
    for (int i = 0; i < kUserRoles; ++i) repack_.tensors[i].whole = whole(inputs[i], Role(i));
    fp64_only_ = is_too_small_to_split(problem_);
    if (!is_fp32() || fp64_only_) return;
    repack_.magnitudes = chunking_.magnitudes;
    pass("sample_units", "fp32", 1, kSampleThreads, repack_);
  }

  template <class Arguments>
  void pass(std::string_view name, std::string_view suffix, int blocks, int threads,
            const Arguments& arguments) const {
    run_pass(name, suffix, blocks, threads, arguments, queue_, "unfused_passes");
  }

  // Stages the chunk's inputs, if they need it.
  Params begin(const Chunk& chunk) {
    int blocks = 0;
    for (int i = 0; i < kUserRoles; ++i) {
      RepackParams::Item& item = repack_.tensors[i];
      item.repacked = item.whole;
      if (!chunking_.repacked[i] || fp64_only_) continue;
      const bool of_queries = is_of_queries(Role(i));
      const Range heads = of_queries ? chunk.heads : chunk.kv_heads(problem_);
      const Range rows = of_queries ? chunk.queries : chunk.keys;
      const int dim = item.whole.columns;
      item.repacked =
          scratch(chunking_.repacked[i], geometry_.parts, heads, rows, {0, dim}, dim, Role(i));
      item.vectors = dim / 8, item.rows = rows.size();
      const bool is_there = of_queries && chunk.keys.begin > 0;
      item.blocks =
          is_there ? 0 : ceil_div(heads.size() * rows.size() * item.vectors, kPassThreads);
      blocks += item.blocks;
    }
    if (blocks > 0) pass("repack", is_fp32() ? "fp32" : "half", blocks, kPassThreads, repack_);

    Params params{.problem = problem_,
                  .chunk = chunk,
                  .skip_list = plan_.key_skip_list,
                  .magnitudes = repack_.magnitudes,
                  .tile_keys = geometry_.keys,
                  .workspace = plan_.workspace,
                  .is_first = chunk.keys.begin == 0,
                  .is_last = chunk.keys.end == problem_.keys};
    const Role roles[] = {plan_.is_backward() ? Role::probabilities : Role::weights,
                          Role::grad_scores};
    for (int i = 0; i < 2; ++i) {
      params.scores[i] = scratch(chunking_.scores[i], geometry_.parts, chunk.heads, chunk.queries,
                                 chunk.keys, chunking_.score_columns(), roles[i]);
    }
    return params;
  }

  // A block takes several tiles of scores at a time, which spreads the cost of finding them. But
  // the blocks need many weights to finish together, and deep operands must be read by blocks that
  // run at the same time.
  int blocks_per_row(const Params& params) const {
    constexpr int kLeastWorkTiles = 8;
    const int64_t rows =
        params.chunk.heads.size() * ceil_div(params.chunk.queries.size(), Config::queries);
    const bool takes_runs = problem_.dim <= 512 && !problem_.longest_band().is_uneven();
    const int most = has_shallow_scores() ? (plan_.is_backward() ? 2 : 4) : takes_runs ? 2 : 1;
    const int64_t run = rows * params.key_tiles() / (kLeastWorkTiles * plan_.blocks);
    return ceil_div(params.key_tiles(), std::clamp<int64_t>(run, 1, most));
  }

  // The result is shaped like the input of this role.
  Product product(const Operand& operand, Role like, float* partial, Range heads, Range rows,
                  float scale) const {
    const Source result = whole(operand, like);
    return {result, scratch(partial, 1, heads, rows, {0, result.columns}, result.columns), scale,
            ceil_div(result.columns, geometry_.columns)};
  }

  // `tiles` is the count for each tile of rows.
  void launch(Params& params, Phase phase, int tiles, std::initializer_list<Role> inputs) const {
    const Chunk& chunk = params.chunk;
    const bool by_key = phase == Phase::by_key;
    params.phase = phase;
    params.column_tiles = tiles;
    const bool uneven = problem_.longest_band().is_uneven();
    const int heads = (by_key ? chunk.kv_heads(problem_) : chunk.heads).size();
    params.schedule = Schedule::make(
        1, heads, tiles * ceil_div((by_key ? chunk.keys : chunk.queries).size(), Config::queries),
        uneven && phase != Phase::scores, !by_key, plan_.blocks);
    // Blocks draw no tile_counter here, so only work that comes longest first evens out.
    constexpr int kHeadsInL2 = 16;
    if (uneven && has_shallow_scores() && heads <= kHeadsInL2) params.schedule.tail_heads = heads;
    const int blocks = min(params.schedule.size(), plan_.blocks);
    auto list = [&](Source* sources, Source RepackParams::Item::* version) {
      for (Role role : inputs) {
        *sources++ = int(role) < kUserRoles ? repack_.tensors[int(role)].*version
                                            : params.scores[role == Role::grad_scores];
      }
    };
    list(params.inputs, &RepackParams::Item::repacked);
    params.input_count = inputs.size();

    // In fp32 the device decides which of the two launches does the work.
    if (!fp64_only_) run_variant(*plan_.variant, blocks, params, queue_);
    if (is_fp32()) {
      Fp64Params in_fp64{params};
      list(in_fp64.originals, &RepackParams::Item::whole);
      pass("fp64_products", plan_.is_backward() ? "backward" : "forward", blocks, kPassThreads,
           in_fp64);
    }
  }

 private:
  static bool is_of_queries(Role role) { return role == Role::query || role == Role::grad_out; }
  bool has_shallow_scores() const { return problem_.dim <= 128; }
  bool is_fp32() const { return problem_.dtypes.is_fp32(); }

  Source whole(const Operand& operand, Role role) const {
    const bool of_queries = is_of_queries(role);
    return {.operand = operand,
            .batch = problem_.batch,
            .heads = of_queries ? problem_.heads : FastDivmod(problem_.kv_heads()),
            .rows = of_queries ? problem_.queries : problem_.keys,
            .columns = role <= Role::key ? problem_.dim : problem_.dim_v,
            .lengths = of_queries ? problem_.query_lengths : problem_.key_lengths,
            .role = role};
  }

  const Plan& plan_;
  const Problem& problem_;
  const Geometry& geometry_;
  const Chunking& chunking_;
  Queue queue_;
  RepackParams repack_;
  bool fp64_only_;
};

}  // namespace

void run_unfused_forward(const Plan& plan, const ForwardParams& call, Queue queue) {
  using enum Role;
  const Problem& problem = plan.problem;
  const Chunking& chunking = plan.chunking;
  ChunkRunner runner(plan, {call.q, call.k, {}, call.v}, queue);
  chunking.for_each(problem, [&](const Chunk& chunk) {
    Params params = runner.begin(chunk);
    params.tile_sums = chunking.tile_sums;
    params.row_sums = chunking.row_sums;
    params.row_factors = chunking.row_factors;
    params.lse = call.lse;
    runner.launch(params, Phase::scores, runner.blocks_per_row(params), {query, key});

    runner.pass("rescale_tiles", name_of(problem.dtypes.query),
                chunk.heads.size() * ceil_div(chunk.queries.size(), 32),
                32 * min(ceil_div(params.key_tiles(), 4), kPassThreads / 32), params);

    params.products[0] = runner.product(call.out, grad_out, chunking.partial_out, chunk.heads,
                                        chunk.queries, problem.dropout.gain);
    runner.launch(params, Phase::by_query, params.products[0].column_tiles, {weights, value});
  });
}

void run_unfused_backward(const Plan& plan, const BackwardParams& call, Fp32MaskGradient grad_mask,
                          Queue queue) {
  using enum Role;
  const Problem& problem = plan.problem;
  const Chunking& chunking = plan.chunking;
  ChunkRunner runner(plan, {call.q, call.k, call.grad_out, call.v}, queue);
  chunking.for_each(problem, [&](const Chunk& chunk) {
    Params params = runner.begin(chunk);
    auto compute_scores = [&](bool through_transforms) {
      params.through_transforms = through_transforms;
      runner.launch(params, Phase::scores, runner.blocks_per_row(params),
                    {query, key, grad_out, value});
    };
    if (grad_mask.data) {
      compute_scores(false);
      const MaskSumParams sum(params, grad_mask.data, grad_mask.shape, plan.blocks);
      runner.pass("sum_mask_gradient", "fp32", ceil_div(sum.threads(), kPassThreads), kPassThreads,
                  sum);
    }
    if (!grad_mask.data || problem.has_score_derivative()) compute_scores(true);

    auto& [first, second] = params.products;
    first = runner.product(call.grad_q, query, chunking.partial_q, chunk.heads, chunk.queries,
                           problem.scale);
    runner.launch(params, Phase::by_query, first.column_tiles, {grad_scores, key});

    const Range kv_heads = chunk.kv_heads(problem), keys{0, problem.keys};
    first = runner.product(call.grad_v, value, chunking.partial_v, kv_heads, keys,
                           problem.dropout.gain);
    second = runner.product(call.grad_k, key, chunking.partial_k, kv_heads, keys, problem.scale);
    params.skip_list = plan.query_skip_list;
    params.is_first = chunk.queries.begin == 0 && chunk.heads.begin % problem.group == 0;
    params.is_last = chunk.queries.end == problem.queries && chunk.heads.end % problem.group == 0;
    runner.launch(params, Phase::by_key, first.column_tiles + second.column_tiles,
                  {probabilities, grad_out, grad_scores, query});
  });
}

}  // namespace cute_attn
