#include "passes/list_work.h"

#include "attention/segment.h"
#include "launch/cost.h"
#include "passes/image.h"

namespace cute_attn::passes {
namespace {

// The list has room for any lengths without a split, and for a bounded number of splits.
ListLimits limits_of(const Job& job) {
  constexpr int64_t kMostPartialBytes = 64 << 20, kMostFurtherTiles = 1 << 15;
  const Problem& problem = job.problem;
  const int queries = job.variant.queries, keys = job.variant.keys;
  const int64_t tokens = problem.query_count() / problem.heads;
  const int64_t whole =
      std::min(int64_t{problem.batch} * GqaPacking::make(problem, problem.queries, queries).tiles(),
               problem.group * (tokens / queries + problem.batch));
  const int64_t splits =
      !WorkEstimate::may_split(problem)
          ? 1
          : ceil_div(problem.keys, problem.batch_invariant ? kSegmentKeys : keys);
  const int64_t work_tiles = std::min(whole * splits, whole + kMostFurtherTiles);
  const int64_t partial_rows = std::min<int64_t>(
      splits * problem.query_count(), kMostPartialBytes / (sizeof(float) * problem.dim_v));
  return {.blocks = int(std::min<int64_t>(work_tiles * problem.kv_heads(), job.resident_blocks())),
          .tile_queries = queries,
          .tile_keys = keys,
          .work_tiles = int(work_tiles),
          .partial_rows = splits > 1 ? int(partial_rows) : 0};
}

KeyPrefetch prefetch_of(const ForwardCall& call) {
  constexpr int kBytes = 9 << 20;  // The memory delivers so many before the list is ready.
  const Problem& problem = call.problem;
  if (!problem.is_cached()) return {};
  auto side = [size = bytes_of(problem.dtypes.key_value)](Operand x, int dim) {
    return KeyPrefetch::Side{
        {x.data, x.batch_stride * size, x.head_stride * size, x.row_stride * size}, dim * size};
  };
  const auto k = side(call.k, problem.dim),
             v = side(call.v, problem.value_is_in_key ? 0 : problem.dim_v);
  const int heads = problem.batch * problem.kv_heads();
  const int keys =
      min(kBytes / (k.row_bytes + v.row_bytes), kClearingBlocks * kPackThreads) / heads;
  return {{k, v}, max(keys, 1), keys * heads};
}

}  // namespace

PlannedWorkList plan_list_work(const Job& job, Plan& plan, double steps_to_start) {
  using cost::model;
  const Problem& problem = job.problem;
  const ListLimits limits = limits_of(job);
  const PlannedWorkList list{
      limits, plan.scratch.allocate<WorkQueues>(1),
      plan.scratch.allocate<DecodeWork>(limits.work_tiles),
      plan.scratch.allocate<SplitQuery>(limits.partial_rows / (2 * problem.heads)),
      problem.kv_heads()};
  const auto sequences =
      plan.scratch.allocate<SequenceWork>(problem.batch > kSequencesInShared ? problem.batch : 0);
  if (problem.is_packed()) plan_offsets(problem, plan);

  const int step_bytes = limits.tile_keys * bytes_of(problem.dtypes.key_value) *
                         (problem.dim + (problem.value_is_in_key ? 0 : problem.dim_v));
  const ListCosts costs{float(steps_to_start),
                        float(model.cost_of_partials * sizeof(float) * problem.dim_v / step_bytes),
                        float(model.listed_straggling), float(model.memory_queue_share)};
  const GqaPacking of_one = GqaPacking::make(problem, 1, limits.tile_queries),
                   of_most = GqaPacking::make(problem, problem.queries, limits.tile_queries);
  plan.launch(pass_kernel("list", "work", kPackThreads), 1 + kClearingBlocks,
              [=](const Bindings& bind) {
                return ListWorkParams{pack_params(bind, /*by_keys=*/false),
                                      list.bound(bind),
                                      bind(sequences),
                                      limits,
                                      costs,
                                      of_one,
                                      of_most,
                                      prefetch_of(bind.call)};
              });
  return list;
}

}  // namespace cute_attn::passes
