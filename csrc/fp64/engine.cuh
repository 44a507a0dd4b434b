// The engine of unfused/phases.cuh for fp32 calls that split products would not serve: fp64 tensor
// cores, fed straight from the user's tensors and from floats in scratch. It is exact over all of
// fp32's range, on every card, and several times slower.
#pragma once

#include "schedule/gqa_packing.h"
#include "unfused/phases.cuh"

namespace cute_attn::fp64 {

using namespace unfused;

struct Engine : EngineDefaults {
  static constexpr bool kStoresFloats = true;
  static constexpr Tiling kTiling{.columns = 128, .parts = kFp32Parts};

  const Fp64Params& params;
  bool works_alone;  // A tile has no more rows than one warp, so each warp takes tiles of its own.

  CUTE_DEVICE Worker worker() const {
    if (!works_alone) return EngineDefaults::worker();
    return {warp_index() * gridDim.x + blockIdx.x, kPassThreads / 32 * gridDim.x};
  }

  template <int kColumns>
  CUTE_DEVICE auto zeros() const {
    Fragment<float, 1, kColumns / 8> sum;
    matrix(sum).for_each([&](int r, int c) { matrix(sum)(r, c) = 0; });
    return sum;
  }

  template <class Sum>
  CUTE_DEVICE auto matrix(Sum& sum) const {
    return as_matrix<Tiling::queries, 16>(sum, first_row(), 0);
  }

  template <bool kDepthDownA, bool kDepthDownB, int kTermDepth = 64, class Sum>
  CUTE_DEVICE void multiply(Sum& sum, int input, Position a, Position b, int depth,
                            float /*unit*/) const {
    constexpr int kAtoms = 4;  // So many atoms of 8 columns are summed at a time.
    const Source &left = params.originals[input], &right = params.originals[input + 1];
    if (!reaches<kDepthDownA>(left, a, first_row())) return;
    const Matrix result = matrix(sum);
    CUTE_NO_UNROLL
    for (int first = 0; first < kTiling.columns && reaches<kDepthDownB>(right, b, first);
         first += 8 * kAtoms) {
      double sums[2][2 * kAtoms] = {};
      CUTE_NO_UNROLL
      for (int k = 0; k < depth; k += 16) {
        float lefts[2][4], rights[kAtoms][4];
        load<kDepthDownA>(lefts, left, a, first_row(), k);
        load<kDepthDownB>(rights, right, b, first, k);
        CUTE_UNROLL
        for (int i = 0; i < 4 * 2 * kAtoms; ++i) {
          const int atom = i % kAtoms, r = i / kAtoms % 2, step = i / kAtoms / 2;
          multiply_add_fp64(sums[r][2 * atom], sums[r][2 * atom + 1], lefts[r][step],
                            rights[atom][step]);
        }
      }
      result.for_each([&](int r, int c) {
        if (c / (2 * kAtoms) * 8 * kAtoms == first)
          result(r, c) += float(sums[r][c % (2 * kAtoms)]);
      });
    }
  }

 private:
  CUTE_DEVICE int first_row() const {
    return works_alone ? 0 : warp_index() * GqaPacking::kWarpRows;
  }

  // Whether the operand has a row, or a column, this far along the product's M or N.
  template <bool kDepthDown>
  CUTE_DEVICE static bool reaches(const Source& source, Position at, int along) {
    return kDepthDown ? at.column + along - source.first.column < source.columns
                      : at.row + along - source.first.row < source.length(at.head);
  }

  // For each 8 rows along M or N, loads a lane's four of the 16 values of depth from `k` on. An
  // instruction takes one of them from each lane of a quad, which reorders the sum but not its
  // terms.
  template <bool kDepthDown, int kCount>
  CUTE_DEVICE static void load(float (&values)[kCount][4], const Source& source, Position at,
                               int along, int k) {
    along += lane_index() / kQuad, k += lane_index() % kQuad * 4;
    if constexpr (kDepthDown) {
      const int columns = source.first.column + source.columns - at.column - along;
      CUTE_UNROLL
      for (int step = 0; step < 4; ++step) {
        const float* row = source.find<float>({at.head, at.row + k + step, at.column + along});
        CUTE_UNROLL
        for (int i = 0; i < kCount; ++i) values[i][step] = row && 8 * i < columns ? row[8 * i] : 0;
      }
    } else {
      CUTE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const float* found = source.find<float>({at.head, at.row + along + 8 * i, at.column + k});
        const float4 x = found ? *reinterpret_cast<const float4*>(found) : float4{};
        values[i][0] = x.x, values[i][1] = x.y, values[i][2] = x.z, values[i][3] = x.w;
      }
    }
  }
};

template <bool kBackward>
CUTE_DEVICE void run_engine(const Fp64Params& params) {
  const Range rows = params.phase == Phase::by_key ? params.chunk.keys : params.chunk.queries;
  Engine engine{{}, params, rows.size() <= GqaPacking::kWarpRows};
  if (has_given_up(params)) run_phase<fp16, Engine::kTiling, kBackward>(params, engine, engine);
}

}  // namespace cute_attn::fp64
