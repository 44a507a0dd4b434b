#include "dispatch/blocked.h"

#include "dispatch/tensor_map.h"

namespace cute_attn {
namespace {

using namespace blocked;

class ChunkRunner {
 public:
  ChunkRunner(const Plan& plan, Queue queue)
      : plan_(plan),
        problem_(plan.problem),
        geometry_(plan.variant->geometry),
        chunking_(plan.chunking),
        queue_(queue),
        kernel_(kernel_of(*plan.variant, problem_.dtype, queue.device)) {}

  Source by_query(const Operand& operand, int dim) const {
    return {operand, problem_.batch, problem_.heads, problem_.queries, dim};
  }
  Source by_key(const Operand& operand, int dim) const {
    return {operand, problem_.batch, problem_.kv_heads(), problem_.keys, dim};
  }

  // Scratch that holds these heads, rows and columns of some tensor.
  static Source scratch(void* data, int parts, Range heads, Range rows, Range columns,
                        int row_stride) {
    const int64_t head_stride = int64_t{rows.size()} * row_stride;
    return {{data, heads.size() * head_stride, head_stride, row_stride},
            parts,
            heads.size(),
            rows.size(),
            padded(columns.size(), 8),
            {heads.begin, rows.begin, columns.begin}};
  }

  // What the products read for input `which` of Q, K, dO and V: the tensor, or the chunk's parts of
  // it.
  Source input(int which, const Operand& operand, const Chunk& chunk) const {
    const bool of_queries = which % 2 == 0;
    const int dim = which < 2 ? problem_.dim : problem_.dim_v;
    const Source whole = of_queries ? by_query(operand, dim) : by_key(operand, dim);
    if (geometry_.parts == 1) return whole;
    const Range heads = of_queries ? chunk.heads : chunk.kv_heads(problem_);
    const Range rows = of_queries ? chunk.queries : chunk.keys;
    const Source parts =
        scratch(chunking_.parts[which], geometry_.parts, heads, rows, {0, dim}, dim);
    if (!of_queries || chunk.keys.begin == 0) {
      const SplitParams params{whole, parts, dim / 8, rows.size()};
      run_pass("split", "fp32", tiles_in(heads.size() * rows.size() * (dim / 8), kPassThreads),
               kPassThreads, params, queue_);
    }
    return parts;
  }

  Params params_of(const Chunk& chunk) const {
    Params params{.problem = problem_,
                  .chunk = chunk,
                  .links = plan_.key_links,
                  .tile_keys = geometry_.keys,

                  .is_first = chunk.keys.begin == 0,
                  .is_last = chunk.keys.end == problem_.keys};
    for (int i = 0; i < 2; ++i) {
      params.scores[i] = scratch(chunking_.scores[i], geometry_.parts, chunk.heads, chunk.queries,
                                 chunk.keys, chunking_.score_columns());
    }
    return params;
  }

  Product product(const Source& result, float* partial, Range heads, Range rows,
                  float scale) const {
    return {result, scratch(partial, 1, heads, rows, {0, result.columns}, result.columns), scale,
            tiles_in(result.columns, geometry_.columns)};
  }

  // `tiles` is the count for each tile of rows.
  void launch(Params& params, Phase phase, int tiles, std::initializer_list<Source> inputs) const {
    const Chunk& chunk = params.chunk;
    const bool by_key = phase == Phase::by_key;
    const int resident = card_of(queue_.device).sms * plan_.variant->blocks_per_sm;
    params.phase = phase;
    params.column_tiles = tiles;
    std::ranges::copy(inputs, params.inputs);
    params.schedule = Schedule::make(
        1, (by_key ? chunk.kv_heads(problem_) : chunk.heads).size(),
        tiles * tiles_in((by_key ? chunk.keys : chunk.queries).size(), Config::queries),
        phase != Phase::scores && problem_.sequence(0).band.is_uneven(), !by_key, resident);
    const int blocks = lesser(params.schedule.size(), resident);
    if (plan_.variant->family == Family::sm90) {
      const auto extended = with_tensor_maps(params, inputs.size());
      kernel_.launch(blocks, geometry_.threads, &extended, queue_.stream);
    } else {
      kernel_.launch(blocks, geometry_.threads, &params, queue_.stream);
    }
  }

 private:
  const Plan& plan_;
  const Problem& problem_;
  const Geometry& geometry_;
  const Chunking& chunking_;
  Queue queue_;
  Kernel kernel_;
};

}  // namespace

void run_blocked_forward(const Plan& plan, const ForwardParams& call, Queue queue) {
  const Problem& problem = plan.problem;
  const Chunking& chunking = plan.chunking;
  const ChunkRunner runner(plan, queue);
  chunking.for_each(problem, [&](const Chunk& chunk) {
    const Source q = runner.input(0, call.q, chunk), k = runner.input(1, call.k, chunk);
    Params params = runner.params_of(chunk);
    params.tile_sums = chunking.tile_sums;
    params.row_sums = chunking.row_sums;
    params.row_factors = chunking.row_factors;
    params.lse = call.lse;
    runner.launch(params, Phase::scores, params.key_tiles(), {q, k});

    run_pass("settle", name_of(problem.dtype),
             chunk.heads.size() * tiles_in(chunk.queries.size(), 32),
             32 * lesser(params.key_tiles(), kPassThreads / 32), params, queue);

    const Source v = runner.input(3, call.v, chunk);
    params.products[0] =
        runner.product(runner.by_query(call.out, problem.dim_v), chunking.partial_out, chunk.heads,
                       chunk.queries, problem.dropout.gain);
    runner.launch(params, Phase::by_query, params.products[0].column_tiles, {params.scores[0], v});
  });
}

void run_blocked_backward(const Plan& plan, const BackwardParams& call, Fp32MaskGradient grad_mask,
                          Queue queue) {
  const Problem& problem = plan.problem;
  const Chunking& chunking = plan.chunking;
  const ChunkRunner runner(plan, queue);
  chunking.for_each(problem, [&](const Chunk& chunk) {
    const Source q = runner.input(0, call.q, chunk), k = runner.input(1, call.k, chunk);
    const Source grad_out = runner.input(2, call.grad_out, chunk),
                 v = runner.input(3, call.v, chunk);
    Params params = runner.params_of(chunk);
    const auto [p, grad_scores] = params.scores;
    params.workspace = call.workspace;
    auto compute_scores = [&](bool through_softcap) {
      params.through_softcap = through_softcap;
      runner.launch(params, Phase::scores, params.key_tiles(), {q, k, grad_out, v});
    };
    if (grad_mask.data) {
      compute_scores(false);
      const MaskSumParams sum{params, grad_mask.data, grad_mask.shape};
      run_pass("sum_mask_gradient", "fp32", tiles_in(sum.threads(), kPassThreads), kPassThreads,
               sum, queue);
    }
    if (!grad_mask.data || problem.softcap > 0) compute_scores(true);

    auto& [first, second] = params.products;
    first = runner.product(runner.by_query(call.grad_q, problem.dim), chunking.partial_q,
                           chunk.heads, chunk.queries, problem.scale);
    runner.launch(params, Phase::by_query, first.column_tiles, {grad_scores, k});

    const Range kv_heads = chunk.kv_heads(problem), keys{0, problem.keys};
    first = runner.product(runner.by_key(call.grad_v, problem.dim_v), chunking.partial_v, kv_heads,
                           keys, problem.dropout.gain);
    second = runner.product(runner.by_key(call.grad_k, problem.dim), chunking.partial_k, kv_heads,
                            keys, problem.scale);
    params.links = plan.query_links;
    params.is_first = chunk.queries.begin == 0 && chunk.heads.begin % problem.group == 0;
    params.is_last = chunk.queries.end == problem.queries && chunk.heads.end % problem.group == 0;
    runner.launch(params, Phase::by_key, first.column_tiles + second.column_tiles,
                  {p, grad_out, grad_scores, q});
  });
}

}  // namespace cute_attn
