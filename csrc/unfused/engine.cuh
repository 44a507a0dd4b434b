// What the phases ask of a family's Engine, and what they all do with it. Beside EngineDefaults:
//
//   zeros<N>(), matrix(sum)   a 128 x N accumulator; each warp holds 16 whole rows
//   multiply<kA, kB>(sum, input, a, b, depth, unit)
//                             sum += inputs[input] inputs[input + 1] from positions a and b on; a
//                             flag says that the operand's rows run along the depth
//   store(fragment, which, source, index)
#pragma once

#include "tile/fragment.cuh"
#include "unfused/parts.cuh"

namespace cute_attn::unfused {

struct Worker {
  unsigned index, count;
};

struct EngineDefaults {
  static constexpr bool kComputes = true;  // It is false for a role that only loads.
  // If set, scores go to scratch as floats, without `store`.
  static constexpr bool kStoresFloats = false;

  // Returns this worker's place among those that divide the schedule.
  CUTE_DEVICE static Worker worker() { return {blockIdx.x, gridDim.x}; }

  // Calls `products`, which multiplies so much depth in all.
  template <class Products>
  CUTE_DEVICE static void in_ping_pong(int /*depth*/, Products products) {
    products();
  }

  // All products of scores until the next call have these queries.
  CUTE_DEVICE static void hold_queries(Position, int /*depth*/) {}

  // An engine may hold a work tile's results back until this is called, after the next one's
  // products.
  CUTE_DEVICE static void flush() {}

  // Sends all results, and waits for them.
  CUTE_DEVICE static void drain() {}
};

// Returns the unit of the product of inputs[input] and inputs[input + 1].
template <Tiling kTiling, class Engine>
CUTE_DEVICE float product_unit(const Params& params, int input) {
  if (kTiling.parts == 1 || Engine::kStoresFloats) return 1;
  return unit_of(params.inputs[input].role, params) *
         unit_of(params.inputs[input + 1].role, params);
}

// Calls visit(work) for this worker's tiles of the schedule. Going back and forth over the workers
// evens out work that comes longest first.
template <class Engine, class Visitor>
CUTE_DEVICE void for_each_work(const Engine& engine, const Schedule& schedule, Visitor visit) {
  const Worker worker = engine.worker();
  CUTE_NO_UNROLL
  for (int first = 0, wave = 0; first < schedule.size(); first += worker.count, ++wave) {
    const int index = first + (wave % 2 ? worker.count - 1 - worker.index : worker.index);
    if (index < schedule.size()) visit(schedule.at(index));
    if constexpr (Engine::kComputes) __syncwarp();  // Otherwise ptxas takes the loop for divergent.
  }
}

// Calls visit(r, c, pair) for each pair of neighbours that exists in an fp32 tensor.
template <class Sum, class Visitor>
CUTE_DEVICE void for_each_float_pair(const Sum& sum, const Source& source, Position at,
                                     Visitor visit) {
  const Source::Index index = source.index(at);
  CUTE_UNROLL
  for (int r = 0; r < Sum::kRows; ++r) {
    float* row = source.operand.row<float>(index.batch, index.head, index.row + sum.row(r)) +
                 index.column + sum.column(0);
    const int columns = index.row + sum.row(r) < source.row_limit()
                            ? source.columns - index.column - sum.column(0)
                            : 0;
    CUTE_UNROLL
    for (int c = 0; c < Sum::kColumns; c += 2) {
      if (sum.column_offset(c) < columns)
        visit(r, c, *reinterpret_cast<float2*>(row + sum.column_offset(c)));
    }
  }
}

template <class Sum>
CUTE_DEVICE void store_floats(const Sum& sum, const Source& target, Position at) {
  for_each_float_pair(sum, target, at,
                      [&](int r, int c, float2& pair) { pair = {sum(r, c), sum(r, c + 1)}; });
}

}  // namespace cute_attn::unfused
