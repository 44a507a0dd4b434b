// The engine of blocked/phases.cuh on mma.sync. Each product runs its own cp.async pipeline, whose
// stages hold 32 of the depth of both operands, in all their parts.
#pragma once

#include "blocked/phases.cuh"
#include "sm80/config.h"
#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"

namespace cute_attn::sm80 {

template <class Element, auto kConfig>
struct BlockedEngine {
  static constexpr bool kComputes = true;
  static constexpr blocked::Config kShape = kConfig.shape;
  static constexpr int kDepth = kConfig.depth, kParts = kShape.parts, kStages = kShape.stages;
  static constexpr int kThreads = 32 * kConfig.warps;
  using Mma = BlockMma<Element, kConfig.warps, kConfig.warps>;

  template <bool kDepthDown, int kSize>
  using Tile = SwizzledTile<Element, kDepthDown ? kDepth : kSize, kDepthDown ? kSize : kDepth>;

  const blocked::Params& params;
  char* shared_memory;

  template <int kColumns>
  CUTE_DEVICE static auto zeros() {
    return Mma::template zeros<kShape.queries, kColumns>();
  }

  template <class Sum>
  CUTE_DEVICE static auto matrix(Sum& sum) {
    return Mma::matrix(sum);
  }

  template <bool kDepthDownA, bool kDepthDownB, class Sum>
  CUTE_DEVICE void multiply(Sum& sum, int input, blocked::Position a, blocked::Position b,
                            int depth) const {
    constexpr int kColumns = 2 * sizeof(Sum) / sizeof(float);
    using A = Tile<kDepthDownA, kShape.queries>;
    using B = Tile<kDepthDownB, kColumns>;
    struct Stage {
      A a[kParts];
      B b[kParts];
    };
    static_assert(kStages * sizeof(Stage) <= kConfig.geometry().shared_bytes,
                  "config.h counts fewer bytes");
    Stage* stages = reinterpret_cast<Stage*>(shared_memory);
    const int steps = tiles_in(depth, kDepth);
    auto load = [&](int step) {
      if (step < steps) {
        Stage& stage = stages[step % kStages];
        CUTE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          load_async<kThreads>(stage.a[part],
                               rows_at(params.inputs[input], advanced<kDepthDownA>(a, step), part));
          load_async<kThreads>(stage.b[part], rows_at(params.inputs[input + 1],
                                                      advanced<kDepthDownB>(b, step), part));
        }
      }
      cp_async_fence();
    };

    __syncthreads();  // The last product's stages are free.
    CUTE_NO_UNROLL
    for (int step = 0; step < kStages - 1; ++step) load(step);
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      load(step + kStages - 1);
      Stage& stage = stages[step % kStages];
      auto multiply_parts = [&](Sum& into, int i, int j) {
        Mma::multiply_add(into, TileView<A, kDepthDownA>{stage.a[i]},
                          TileView<B, kDepthDownB>{stage.b[j]});
      };
      if constexpr (kParts == 1) {
        multiply_parts(sum, 0, 0);
      } else {
        // A long sum in the tensor cores would drift, since they truncate.
        Sum term;
        blocked::for_each_pair<kParts, !kDepthDownB>(
            [&](int i, int j, bool is_first) {
              if (is_first) term = zeros<kColumns>();
              multiply_parts(term, i, j);
            },
            [&] { blocked::add_to(sum, term); });
      }
    }
  }

  template <class Tensor>
  CUTE_DEVICE static void store(Tensor fragment, int, const blocked::Source& target,
                                blocked::Position at, int part) {
    store_pairs(Mma::matrix(fragment), rows_at(target, at, part));
  }

  CUTE_DEVICE static void drain() {}

 private:
  template <bool kDepthDown>
  CUTE_DEVICE static blocked::Position advanced(blocked::Position at, int steps) {
    (kDepthDown ? at.row : at.column) += steps * kDepth;
    return at;
  }

  CUTE_DEVICE static GlobalRows<Element> rows_at(const blocked::Source& source,
                                                 blocked::Position at, int part) {
    const auto [batch, head, row, column] = source.index(at, part);
    return head_rows<Element>(source.operand, batch, head, 0, source.rows, source.columns)
        .from(row)
        .from_column(column);
  }
};

template <class Element, auto kConfig, bool kGeneral>
CUTE_DEVICE void run_blocked(const blocked::Params& params, char* shared_memory) {
  using Engine = BlockedEngine<Element, kConfig>;
  blocked::run_phase<Element, Engine::kShape, kConfig.pass == Pass::backward>(
      params, Engine{params, shared_memory});
}

}  // namespace cute_attn::sm80
