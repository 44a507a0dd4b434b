// Additions from registers to a Workspace's accumulators.
#pragma once

#include "schedule/key_tile.h"
#include "tile/fragment.cuh"

namespace cute_attn {

// Adds a Matrix to rows of atoms that are kDim wide. With runs of 1, an accumulator's instruction
// covers 128 contiguous bytes.
template <int kDim, int kRun, class Term>
CUTE_DEVICE void accumulate(float* rows, const Term& term) {
  float* first = rows + Workspace::offset_of(term.row(0), term.column(0), kDim, kRun);
  term.for_each([&](int r, int c) {
    atomicAdd(first + Workspace::offset_of(term.row_offset(r), term.column_offset(c), kDim, kRun),
              term(r, c));
  });
}

// Calls visit(r, c, sum) for each element of a Matrix that has a dense accumulator.
template <class Values, class Visit>
CUTE_DEVICE void for_each_dense(const Workspace& workspace, const Sequence& sequence, int head,
                                int first_query, const Values& values, Visit visit) {
  CUTE_UNROLL
  for (int r = 0; r < Values::kRows; ++r) {
    const int query = first_query + values.row(r);
    float* row = workspace.dense_row(sequence, head, query) + values.column(0);
    const int columns =
        not_hoisted(query < sequence.band.rows ? workspace.dim - values.column(0) : 0);
    CUTE_UNROLL
    for (int c = 0; c < Values::kColumns; ++c) {
      if (values.column_offset(c) < columns) visit(r, c, row[values.column_offset(c)]);
    }
  }
}

// Adds one step's term of dQ.
template <auto kConfig, bool kGeneral, class Term>
CUTE_DEVICE void accumulate_grad_q(const Workspace& workspace,
                                   const KeyTile<kConfig, kGeneral>& tile, const TileCoord& coord,
                                   const Term& term) {
  if (kGeneral && workspace.dense_tokens) {
    for_each_dense(workspace, tile.sequence, coord.head, coord.first_query, term,
                   [&](int r, int c, float& sum) { atomicAdd(&sum, term(r, c)); });
  } else {
    accumulate<kConfig.dim, 1>(tile.grad_q_rows(workspace, coord), term);
  }
}

}  // namespace cute_attn
