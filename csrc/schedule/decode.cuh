// What a decoding variant does otherwise: it views its scores by query, and stores from registers.
#pragma once

#include "attention/softmax.cuh"
#include "schedule/query_tile.h"

namespace cute_attn {

// A warp's scores under GQA packing, whose rows are numbered as if the warp held one head.
template <class Scores>
struct PackedScores : Scores {
  static_assert(Scores::kRows == 2, "a warp has 16 rows");
  int step;  // It is 0 if a thread's two rows are the same query of two heads.

  CUTE_DEVICE PackedScores(const Scores& scores, const GqaPacking& gqa)
      : Scores(scores), step(Scores::row_offset(1) & (gqa.rows - 1)) {
    this->first_row &= -GqaPacking::kWarpRows | (gqa.rows - 1);
  }

  CUTE_DEVICE int row_offset(int r) const { return r * step; }
  CUTE_DEVICE int row(int r) const { return this->first_row + row_offset(r); }
};

template <bool kDecodes, class Scores>
CUTE_DEVICE auto as_packed(const Scores& scores, const GqaPacking& gqa) {
  if constexpr (kDecodes) {
    return PackedScores<Scores>(scores, gqa);
  } else {
    return scores;
  }
}

// Stores the LSE of a tile's row where `stores_lse`, and calls store(start of the row's output).
// Under split-KV both are partial results, for the combine pass.
template <class Element, class Tile, class Store>
CUTE_DEVICE void store_decoded_row(const QueryTileParams& params, const Tile& tile, int row,
                                   bool stores_lse, SplitLse lse, Store store) {
  const Problem& problem = params.problem;
  const Partials& partials = params.partials;
  const int64_t index = tile.split * problem.query_count() + tile.first_index(problem) + row;
  SplitLse* lses = partials.out ? partials.lse : params.lse;
  if (lses && stores_lse) lses[index] = lse;
  if (partials.out) {
    store(partials.out + index * problem.dim_v);
  } else {
    store(params.out.row<Element>(tile.sequence.batch, tile.head, tile.first_query + row));
  }
}

// `output` has been normalised.
template <class Element, class Tile, class Softmax, class Output>
CUTE_DEVICE void decode_epilogue(const QueryTileParams& params, Work work, const Softmax& softmax,
                                 const Output& output) {
  CUTE_UNROLL
  for (int r = 0; r < Output::kRows; ++r) {
    const Tile tile(params, work, output.row(r));
    if (output.row(r) >= tile.live_rows()) continue;
    auto store = [&](auto* row) {
      using Value = std::remove_pointer_t<decltype(row)>;
      struct alignas(2 * sizeof(Value)) Pair {
        Value values[2];
      };
      CUTE_UNROLL
      for (int c = 0; c < Output::kColumns; c += 2) {
        const Pair pair{Value(output(r, c)), Value(output(r, c + 1))};
        if (output.column(c) < params.problem.dim_v)
          *reinterpret_cast<Pair*>(row + output.column(c)) = pair;
      }
    };
    store_decoded_row<Element>(params, tile, output.row(r), lane_index() % kQuad == 0,
                               softmax.lse(r), store);
  }
}

}  // namespace cute_attn
