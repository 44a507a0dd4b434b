// Additions from registers to a Workspace's accumulators.
#pragma once

#include "schedule/workspace.h"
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

}  // namespace cute_attn
