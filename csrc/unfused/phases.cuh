// The phases of unfused attention, written once over the Engine of engine.cuh.
#pragma once

#include "unfused/product_phase.cuh"
#include "unfused/score_phase.cuh"

namespace cute_attn::unfused {

// The scores may have an engine of their own, with other stages.
template <class Element, Tiling kTiling, bool kBackward, bool kGeneral = true, class ScoreEngine,
          class Engine>
CUTE_DEVICE void run_phase(const Params& params, ScoreEngine score_engine, Engine engine) {
  if (params.phase == Phase::scores) {
    score_phase<Element, kTiling, kBackward, kGeneral>(params, score_engine);
  } else if (params.phase == Phase::by_query) {
    product_phase<Element, kTiling, false, kTiling.keys>(params, engine);
  } else if constexpr (kBackward) {
    static_assert(kTiling.keys == kTiling.queries || !kGeneral, "a skip list has one height");
    product_phase<Element, kTiling, true, kTiling.queries>(params, engine);
  }
}

}  // namespace cute_attn::unfused
