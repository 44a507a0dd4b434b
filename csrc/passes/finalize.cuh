// After the backward: scales the dQ accumulators and rounds them into the gradient.
#pragma once

#include "passes/config.h"
#include "primitives/numeric.cuh"

namespace cute_attn::passes {

// A thread takes what one quad added to one atom: eight columns of two rows.
template <class Element, int kRun>
CUTE_DEVICE void finalize_quad(const float* atom, int quad, float scale,
                               Element* const (&rows)[2]) {
  float4 loaded[4];
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int offset = kRun == 1 ? Workspace::offset_in_atom(4 * quad, i, kRun)
                                 : Workspace::offset_in_atom(4 * quad + i, 0, kRun);
    loaded[i] = *reinterpret_cast<const float4*>(atom + offset);
  }
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    Tensor values = make_tensor<float>(Int<Workspace::kAtomColumns>{});
    CUTE_UNROLL
    for (int column = 0; column < Workspace::kAtomColumns; ++column) {
      const int lane = column / 2, value = 2 * half + column % 2;
      const int index = kRun == 1 ? 4 * value + lane : 4 * lane + value;
      values.data()[column] = reinterpret_cast<const float*>(loaded)[index] * scale;
    }
    Tensor result = rounded<Element>(values);
    if (rows[half])
      *reinterpret_cast<uint4*>(rows[half]) = *reinterpret_cast<uint4*>(result.data());
  }
}

template <class Element>
CUTE_DEVICE void finalize(const BackwardParams& params) {
  constexpr int kQuads = kQueriesPerBlock / 2, kAtomsAcross = kFinalizeThreads / kQuads;
  const Problem& problem = params.problem;
  const Workspace& workspace = params.workspace;
  // Last head first: the backward ended there, and left it in L2.
  const auto [sequence, head, first, first_tile] = query_block(params, gridDim.x - 1 - blockIdx.x);
  if (first < 0 || first >= sequence.band.rows) return;
  const Span span = sequence.queries;
  const int quad = threadIdx.x / kAtomsAcross % 8;
  const int strip = first + threadIdx.x / kAtomsAcross / 8 * Workspace::kAtomRows;

  for (int column = threadIdx.x % kAtomsAcross * Workspace::kAtomColumns; column < problem.dim;
       column += kAtomsAcross * Workspace::kAtomColumns) {
    auto target = [&](int query) -> Element* {
      if (query >= sequence.band.rows) return nullptr;
      return params.grad_q.row<Element>(span.entry, head, span.first_row + query) + column;
    };
    Element* const rows[2] = {target(strip + quad), target(strip + quad + 8)};
    const float* atom = workspace.grad_q_strip(first_tile, strip) +
                        Workspace::atom_offset(0, column, workspace.dim);
    if (workspace.run == 1) {
      finalize_quad<Element, 1>(atom, quad, problem.scale, rows);
    } else {
      finalize_quad<Element, 4>(atom, quad, problem.scale, rows);
    }
  }
}

}  // namespace cute_attn::passes
