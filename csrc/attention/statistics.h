// The statistics of the softmax that pass from one kernel to another.
#pragma once

namespace cute_attn {

// A query's log-sum-exp is shift + rest. The shift is 0 unless the row's maximum is so far from 0
// that one float could not hold both it and the logarithm of the sum.
struct alignas(8) SplitLse {
  float shift, rest;
};

// What the backward needs of each query in a tile, as one contiguous copy.
template <int kQueries>
struct alignas(16) QueryStats {
  float shift[kQueries];     // See SplitLse.
  float log2_sum[kQueries];  // SplitLse::rest in base 2; +inf where the query sees no key.
  float delta[kQueries];     // dO . O, less the gradient of the LSE.
};

constexpr int kStatsPerQuery = sizeof(QueryStats<4>) / sizeof(float) / 4;

// What the tangent kernels need of a query: the members of QueryStats, and the tangents of the LSE
// and of delta.
struct alignas(16) TangentStats {
  float log2_sum, tangent_lse, delta, tangent_delta;
  float shift;
};

// The weights of one query in one tile are exp(score - shift) / 2^offset. `sum` is 0 if the query
// sees none of the tile's keys. The LSE comes from `sum`, and the output's divisor from
// `stored_sum`; weigh_tile explains the difference.
struct alignas(16) TileSum {
  float shift, offset, sum, stored_sum;
};

}  // namespace cute_attn
