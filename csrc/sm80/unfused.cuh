// The engine of unfused/phases.cuh on mma.sync. Each product runs its own cp.async pipeline, whose
// stages hold 32 of the depth of both operands, in all their parts.
#pragma once

#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"
#include "sm80/unfused.h"
#include "unfused/phases.cuh"

namespace cute_attn::sm80 {

template <class Element, auto kConfig>
struct UnfusedEngine : unfused::EngineDefaults {
  static constexpr unfused::Tiling kTiling = kConfig.tiling;
  static constexpr int kDepth = kConfig.depth, kParts = kTiling.parts, kStages = kTiling.stages;
  static constexpr int kThreads = 32 * kConfig.warps;
  using Mma = BlockMma<Element, kConfig.warps, kConfig.warps>;

  template <bool kDepthDown, int kSize>
  using Tile = SwizzledTile<Element, kDepthDown ? kDepth : kSize, kDepthDown ? kSize : kDepth>;

  const unfused::Params& params;
  char* shared_memory;

  template <int kColumns>
  CUTE_DEVICE static auto zeros() {
    return Mma::template zeros<kTiling.queries, kColumns>();
  }

  template <class Sum>
  CUTE_DEVICE static auto matrix(Sum& sum) {
    return Mma::matrix(sum);
  }

  template <bool kDepthDownA, bool kDepthDownB, int kTermDepth = 64, class Sum>
  CUTE_DEVICE void multiply(Sum& sum, int input, unfused::Position a, unfused::Position b,
                            int depth, float unit) const {
    constexpr int kColumns = 2 * sizeof(Sum) / sizeof(float);
    using A = Tile<kDepthDownA, kTiling.queries>;
    using B = Tile<kDepthDownB, kColumns>;
    struct Stage {
      A a[kParts];
      B b[kParts];
    };
    static_assert(kStages * sizeof(Stage) <= kConfig.spec().shared_bytes,
                  "the spec counts fewer bytes");
    Stage* stages = reinterpret_cast<Stage*>(shared_memory);
    const auto first_a = params.inputs[input].index(a), first_b = params.inputs[input + 1].index(b);
    const int steps = ceil_div(depth, kDepth);
    auto load = [&](int step) {
      if (step < steps) {
        Stage& stage = stages[step % kStages];
        CUTE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          load_async<kThreads>(stage.a[part], rows_at(params.inputs[input],
                                                      advanced<kDepthDownA>(first_a, step, part)));
          load_async<kThreads>(stage.b[part], rows_at(params.inputs[input + 1],
                                                      advanced<kDepthDownB>(first_b, step, part)));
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
        unfused::add_split_product<kDepth, kTermDepth>(
            sum, unit,
            [&](Sum& term, int i, int j, Range, bool accumulates) {
              if (!accumulates) term = zeros<kColumns>();
              multiply_parts(term, i, j);
            },
            [](Sum&) {});
      }
    }
  }

  template <class Tensor>
  CUTE_DEVICE static void store(Tensor fragment, int, const unfused::Source& target,
                                unfused::Source::Index at) {
    store_pairs(Mma::matrix(fragment), rows_at(target, at));
  }

 private:
  template <bool kDepthDown>
  CUTE_DEVICE static auto advanced(unfused::Source::Index at, int steps, int part) {
    (kDepthDown ? at.row : at.column) += steps * kDepth;
    at.batch += part;
    return at;
  }

  CUTE_DEVICE static GlobalRows<Element> rows_at(const unfused::Source& source,
                                                 unfused::Source::Index at) {
    const auto [batch, head, row, column] = at;
    return head_rows<Element>(source.operand, {batch, 0, source.row_limit()}, head, source.columns)
        .from(row)
        .from_column(column);
  }
};

template <class Types, auto kConfig, bool kGeneral>
CUTE_DEVICE void run_unfused(const unfused::Params& params, char* shared_memory) {
  using Element = unfused::Part<Uniform<Types>>;
  using Engine = UnfusedEngine<Element, kConfig>;
  if (Engine::kParts > 1 && unfused::has_given_up(params)) return;
  const Engine engine{{}, params, shared_memory};
  unfused::run_phase<Element, Engine::kTiling, kConfig.pass == Pass::backward>(params, engine,
                                                                               engine);
}

}  // namespace cute_attn::sm80
