// The epilogue of a decoding variant. Few rows are live, so they are stored straight from
// registers.
#pragma once

#include "attention/softmax.cuh"
#include "schedule/query_tile.h"

namespace cute_attn {

// `output` has been normalised. Under split-KV it is a partial result for the combine pass.
template <class Element, class Tile, class Softmax, class Output>
CUTE_DEVICE void decode_epilogue(const QueryTileParams& params, const Tile& tile,
                                 const Softmax& softmax, const Output& output) {
  const Problem& problem = params.problem;
  const Partials& partials = params.partials;
  const int64_t first = tile.split * problem.query_count() + tile.first_index(problem);
  if (SplitLse* lse = partials.out ? partials.lse : params.lse) {
    softmax.store_lse(lse + first, output, tile.live_rows());
  }
  CUTE_UNROLL
  for (int r = 0; r < Output::kRows; ++r) {
    if (output.row(r) >= tile.live_rows()) continue;
    auto store = [&](auto* row) {
      using Value = std::remove_pointer_t<decltype(row)>;
      struct alignas(2 * sizeof(Value)) Pair {
        Value values[2];
      };
      CUTE_UNROLL
      for (int c = 0; c < Output::kColumns; c += 2) {
        const Pair pair{Value(output(r, c)), Value(output(r, c + 1))};
        if (output.column(c) < problem.dim_v)
          *reinterpret_cast<Pair*>(row + output.column(c)) = pair;
      }
    };
    if (partials.out) {
      store(partials.out + (first + output.row(r)) * problem.dim_v);
    } else {
      store(params.out.row<Element>(tile.sequence.batch, tile.head,
                                    tile.first_query + output.row(r)));
    }
  }
}

}  // namespace cute_attn
