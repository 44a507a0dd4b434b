// The end of a split-KV forward: merges the splits' partial results. A team of warps takes 128
// columns of a query, and divides the splits. The pass is short, so its time is that of fetching
// its instructions and of one round of loads.
#pragma once

#include "attention/partial_result.cuh"
#include "passes/combine.h"

namespace cute_attn::passes {

// The rows of Partials that hold one query's splits.
struct SplitRows {
  int64_t first, stride;
  int count;
};

// A whole block calls this, and the first warp of each team gets the result.
template <int kInFlight, class Result>
CUTE_DEVICE Result merged(const CombineParams& params, Result result, SplitRows rows, int column,
                          int team) {
  __shared__ Result of_warps[kCombineWarps][32];
  const int member = warp_index() % team;
  CUTE_NO_UNROLL
  for (int first = member; first < rows.count; first += kInFlight * team) {
    Result partials[kInFlight];
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t row = rows.first + min(first + i * team, rows.count - 1) * rows.stride;
      partials[i] = Result::of(params.partials.lse[row], [&](int) {
        return *reinterpret_cast<const float4*>(params.partials.out + row * params.problem.dim_v +
                                                column);
      });
    }
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * team < rows.count) result.absorb(partials[i]);
    }
  }
  if (team == 1) return result;
  of_warps[warp_index()][lane_index()] = result;
  __syncthreads();
  CUTE_NO_UNROLL
  for (int other = 1; other < team && member == 0; ++other)
    result.absorb(of_warps[warp_index() + other][lane_index()]);
  return result;
}

// A block is one team.
template <class Element>
CUTE_DEVICE void combine(const CombineParams& params) {
  const Problem& problem = params.problem;
  int index = blockIdx.x;
  const int column = params.column_tiles.divmod(index) * kCombineColumns + 4 * lane_index();
  const bool exists = column < problem.dim_v;
  const auto result = merged<4>(params, PartialResult<Element>::of_sink(-kInfinity),
                                {index, problem.query_count(), exists ? params.splits : 0}, column,
                                blockDim.x / 32);
  if (warp_index() > 0 || !exists) return;
  if (params.lse && column == 0) params.lse[index] = result.weight.lse();
  const int query = params.queries.divmod(index), head = problem.heads.divmod(index);
  result.store(params.out.row<Element>(index, head, query) + column);
}

// Teams are as large as leaves one for each result, so that only teams of one warp loop. Batch
// invariance needs the order of ChunkSum, which begins with the sink.
template <class Element>
CUTE_DEVICE void combine_listed(const CombineParams& params) {
  const Problem& problem = params.problem;
  const int results = params.list.queues->split_queries * problem.heads * params.column_tiles;
  int team = problem.batch_invariant ? 1 : kCombineWarps;
  while (team > 1 && results > gridDim.x * kCombineWarps / team) team /= 2;

  const int own = warp_index() / team * gridDim.x;
  CUTE_NO_UNROLL
  for (int first = blockIdx.x; first < results; first += gridDim.x * kCombineWarps) {
    int index = min(first + own, results - 1);
    const int column = params.column_tiles.divmod(index) * kCombineColumns + 4 * lane_index();
    const int head = problem.heads.divmod(index);
    const bool exists = first + own < results && column < problem.dim_v;
    const auto [batch, span, query, first_partial, splits] = params.list.split_queries[index];
    const float sink = problem.batch_invariant && problem.sinks ? problem.sinks[head] : -kInfinity;
    const SplitRows rows{first_partial + head * span.length + query, problem.heads * span.length,
                         exists ? splits : 0};
    const auto result =
        merged<4>(params, PartialResult<Element>::of_sink(sink), rows, column, team);
    if (warp_index() % team > 0 || !exists) continue;
    if (params.lse && column == 0) {
      params.lse[problem.first_query_index(problem.sequence(batch, span, {}), head) + query] =
          result.weight.lse();
    }
    result.store(params.out.row<Element>(span.entry, head, span.first_row + query) + column);
  }
}

}  // namespace cute_attn::passes
