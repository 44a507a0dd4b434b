// Writes new keys and values behind what a cache holds, and applies rotary embedding to the keys
// and the queries. A warp takes a key and its value, or a query.
#pragma once

#include <cuda_fp8.h>

#include "passes/append.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

// A token's sequence, and its place among that one's new tokens, which is negative if it has none.
struct NewToken {
  int batch, index;
};

// A warp reads the user's offsets as the pack pass does: each is raised to those before it.
CUTE_DEVICE NewToken find_packed_token(const Problem& problem, int token) {
  int start = 0;
  for (int first = 0; first <= problem.batch; first += 32) {
    const int i = first + lane_index();
    const int offset = i <= problem.batch ? problem.query_lengths.starts[i] : 0;
    const int earlier = __ffs(__ballot_sync(kWholeWarp, offset > token)) - 1;
    start =
        max(start, __reduce_max_sync(kWholeWarp, lane_index() < unsigned(earlier) ? offset : 0));
    if (earlier < 0) continue;
    const int batch = first + earlier - 1;
    return {batch, batch >= 0 && token - start < problem.queries ? token - start : -1};
  }
  return {0, -1};
}

// Calls store(column, value) for each column of a row. It is not rotated if `position` is negative.
template <class Element, class Store>
CUTE_DEVICE void read_row(const RowCopy& copy, const Element* row, const Rotary& rotary,
                          int position, Store store) {
  constexpr int kInFlight = 4;
  auto at = [&](int column) { return row[column * copy.source_column_stride]; };
  const int pairs = position < 0 ? 0 : rotary.pairs;
  for (int pair = lane_index(); pair < pairs; pair += 32) {
    const int64_t index = int64_t{min(position, rotary.positions - 1)} * pairs + pair;
    auto of = [&](const void* table) {
      return rotary.is_fp32 ? static_cast<const float*>(table)[index]
                            : float(static_cast<const Element*>(table)[index]);
    };
    const int first = rotary.is_interleaved ? 2 * pair : pair;
    const int second = first + (rotary.is_interleaved ? 1 : pairs);
    const float x = at(first), y = at(second), cos = of(rotary.cos), sin = of(rotary.sin);
    store(first, Element(x * cos - y * sin));
    store(second, Element(x * sin + y * cos));
  }
  for (int first = 2 * pairs + lane_index(); first < copy.dim; first += 32 * kInFlight) {
    Element values[kInFlight];
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) values[i] = at(min(first + 32 * i, copy.dim - 1));
    CUTE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + 32 * i < copy.dim) store(first + 32 * i, values[i]);
    }
  }
}

// Rows past the capacity, or on a page that does not exist, are dropped.
template <class Element, class Stored>
CUTE_DEVICE void append_row(const AppendParams& params, int index) {
  const Problem& problem = params.problem;
  const int token = params.keys.tokens.divmod(index), head = params.keys.heads.divmod(index);
  const auto [batch, place] =
      problem.is_packed() ? find_packed_token(problem, token) : NewToken{index, token};
  if (place < 0) return;
  const int position = problem.key_lengths.cached(batch, problem.keys) + place;
  if (position >= problem.keys) return;
  // The key comes last, so that it holds where the cache of values is a view of that of keys.
  CUTE_NO_UNROLL
  for (bool is_key : {false, true}) {
    const RowCopy& copy = is_key ? params.keys : params.values;
    const Descale& descale = is_key ? problem.cache.key_descale : problem.cache.value_descale;
    const float divisor = descale.at(batch, head);
    Stored* target = problem.key_lengths.row<Stored>(copy.target, batch, head, position);
    if (!target) return;
    read_row(copy, copy.source.row<Element>(index, head, token), params.rotary,
             is_key ? position : -1, [&](int column, Element value) {
               // The conversion to e4m3 saturates.
               target[column * copy.target_column_stride] =
                   Stored(descale.data ? float(value) / divisor : float(value));
             });
    __syncwarp();
  }
}

template <class Element>
CUTE_DEVICE void rotate_query(const AppendParams& params, int index) {
  const Problem& problem = params.problem;
  const RowCopy& copy = params.queries;
  const int token = copy.tokens.divmod(index), head = copy.heads.divmod(index);
  // Queries without an order among them all stand at the end of the cache.
  const bool is_ordered = min(problem.window.left, problem.window.right) < Window::kOpen;
  const int position = problem.key_lengths.cached(index, problem.keys) + (is_ordered ? token : 0);
  Element* target = copy.target.row<Element>(index, head, token);
  read_row(copy, copy.source.row<Element>(index, head, token), params.rotary, position,
           [&](int column, Element value) { target[column] = value; });
}

template <class Element>
CUTE_DEVICE void append(const AppendParams& params) {
  const int index = blockIdx.x * kAppendWarps + warp_index(), query = index - params.keys.rows;
  if (query >= 0) {
    if (query < params.queries.rows) rotate_query<Element>(params, query);
  } else if (kIsCoarse<Element> && params.problem.dtypes.has_fp8_cache()) {
    append_row<Element, __nv_fp8_e4m3>(params, index);
  } else {
    append_row<Element, Element>(params, index);
  }
}

}  // namespace cute_attn::passes
