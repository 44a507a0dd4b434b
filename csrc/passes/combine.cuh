// The end of a split-KV forward: merges the splits' partial results. A team of warps takes some
// columns of a query, and divides the splits. The pass is short, so its time is that of fetching
// its instructions and of its rounds of loads.
#pragma once

#include "attention/partial_result.cuh"
#include "passes/combine.h"

namespace cute_attn::passes {

// The rows of Partials that hold one query's splits.
struct SplitRows {
  int64_t first, stride;
  int count;
};

// A warp absorbs up to 32 / kWidth splits in turn, and each lane weighs one of them.
template <class Element, int kWidth>
CUTE_DEVICE void absorb_splits(const CombineParams& params, PartialResult<Element, kWidth>& result,
                               SplitRows rows, int column) {
  constexpr int kMost = 32 / kWidth, kAtOnce = 4;
  using Floats = Run<float, kWidth>;
  using Weight = PartialWeight<Element>;
  const int dim = params.problem.dim_v;
  const SplitLse lse =
      params.partials.lse[rows.first + min(int(lane_index()), rows.count - 1) * rows.stride];
  const float* address = params.partials.out + rows.first * dim + column;
  Floats outputs[kMost];
  CUTE_UNROLL
  for (int i = 0; i < kMost; ++i, address += rows.stride * dim) {
    if (i % kAtOnce == 0 && i >= rows.count) break;
    outputs[i] = i < rows.count ? *reinterpret_cast<const Floats*>(address) : Floats{};
  }

  const auto [own, others] = result.weight.follow_lanes(Weight::of(lse), rows.count);
  CUTE_UNROLL
  for (int i = 0; i < kMost; ++i) {
    if (i % kAtOnce == 0 && i >= rows.count) break;
    const typename Weight::Blend blend{__shfl_sync(kWholeWarp, own, i),
                                       __shfl_sync(kWholeWarp, others, i)};
    result.weight.total = blend(result.weight.total, 1);
    CUTE_UNROLL
    for (int c = 0; c < kWidth; ++c)
      result.sums[0][c] = blend(result.sums[0][c], outputs[i].values[c]);
  }
}

// A whole block calls this, and the first warp of each team gets the result.
template <class Element, int kWidth>
CUTE_DEVICE PartialResult<Element, kWidth> merged(const CombineParams& params, float sink,
                                                  SplitRows rows, int column, int log_team) {
  constexpr int kRound = 32 / kWidth, kLeastShare = 8;
  using Result = PartialResult<Element, kWidth>;
  __shared__ Result of_warps[kCombineWarps][32];
  const int member = uniform(warp_index()) & ((1 << log_team) - 1), count = uniform(rows.count);
  const int share = max(((count - 1) >> log_team) + 1, kLeastShare);
  const int end = min((member + 1) * share, count);
  Result result = Result::of_sink(sink);
  CUTE_NO_UNROLL
  for (int first = member * share; first < end; first += kRound) {
    absorb_splits(params, result,
                  {rows.first + first * rows.stride, rows.stride, min(end - first, kRound)},
                  min(column, params.problem.dim_v - kWidth));
  }
  if (log_team == 0) return result;
  of_warps[warp_index()][lane_index()] = result;
  __syncthreads();
  CUTE_NO_UNROLL
  for (int other = 1; other * share < count && member == 0; ++other)
    result.absorb(of_warps[warp_index() + other][lane_index()]);
  return result;
}

// Where one row of the output comes from, and where it goes. An LSE has the index `row`.
template <class Element>
struct CombinedRow {
  SplitRows splits;
  int head;
  int64_t row;
  Element* output;
};

// find(index, is_early) returns one of so many CombinedRows. Teams are as large as leaves one for
// each result, so that only teams of one warp loop. Batch invariance needs the order of SegmentSum,
// which begins with the sink.
template <class Element, int kWidth, class Find>
CUTE_DEVICE void combine_tiles(const CombineParams& params, int rows, FastDivmod tiles, Find find) {
  const Problem& problem = params.problem;
  const int results = rows * tiles;
  int log_team = problem.batch_invariant ? 0 : kLogCombineWarps;
  while (log_team > 0 && results > gridDim.x * kCombineWarps >> log_team) --log_team;

  const int warp = uniform(warp_index()), turns = ceil_div(results, gridDim.x * kCombineWarps);
  const int first = ((warp >> log_team) * gridDim.x + blockIdx.x) * turns;
  CUTE_NO_UNROLL
  for (int turn = 0; turn < turns && blockIdx.x < results; ++turn) {
    int index = min(first + turn, results - 1);
    const int column = (tiles.divmod(index) * 32 + lane_index()) * kWidth;
    auto [splits, head, row, output] = find(index, /*is_early=*/turn == 0);
    if (first + turn >= results) splits.count = 0;
    follow_previous_launch();
    const float sink = problem.batch_invariant && problem.sinks ? problem.sinks[head] : -kInfinity;
    const auto result = merged<Element, kWidth>(params, sink, splits, column, log_team);
    if (warp & ((1 << log_team) - 1) || splits.count == 0 || column >= problem.dim_v) continue;
    if (params.lse && column == 0) params.lse[row] = result.weight.lse();
    result.store(output + column);
  }
  follow_previous_launch();
}

// Narrow tiles spread few results over more SMs, and let a lane load more splits at once.
template <class Element, class Find>
CUTE_DEVICE void combine_rows(const CombineParams& params, int rows, Find find) {
  if (int64_t{rows} * params.narrow_tiles <=
      gridDim.x * (params.problem.batch_invariant ? kCombineWarps : 2)) {
    combine_tiles<Element, 1>(params, rows, params.narrow_tiles, find);
  } else {
    combine_tiles<Element, kWideLane>(params, rows, params.wide_tiles, find);
  }
}

template <class Element>
CUTE_DEVICE void combine(const CombineParams& params) {
  const Problem& problem = params.problem;
  combine_rows<Element>(params, problem.query_count(), [&](int row, bool) {
    int batch = row;
    const int query = params.queries.divmod(batch), head = problem.heads.divmod(batch);
    return CombinedRow<Element>{{row, problem.query_count(), params.splits},
                                head,
                                row,
                                params.out.row<Element>(batch, head, query)};
  });
}

// The list was complete before the decoding kernel began, so this reads it while that still runs.
// Until the wait for that kernel, L1 may be stale. Later, a warp finds its query there.
template <class Element>
CUTE_DEVICE void combine_listed(const CombineParams& params) {
  const Problem& problem = params.problem;
  const int rows = __ldcg(&params.list.queues->split_queries) * problem.heads;
  combine_rows<Element>(params, uniform(rows), [&](int index, bool is_early) {
    const int head = problem.heads.divmod(index);
    const int4* halves = reinterpret_cast<const int4*>(params.list.split_queries + index);
    const auto [batch, span, query, first_partial, splits] =
        is_early
            ? __builtin_bit_cast(SplitQuery, array<int4, 2>{__ldcg(halves), __ldcg(halves + 1)})
            : params.list.split_queries[index];
    return CombinedRow<Element>{
        {first_partial + head * span.length + query, problem.heads * span.length, splits},
        head,
        problem.first_query_index(problem.sequence(batch, span, {}), head) + query,
        params.out.row<Element>(span.entry, head, span.first_row + query)};
  });
}

}  // namespace cute_attn::passes
