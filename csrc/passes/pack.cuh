// Runs before attention over packed sequences. The first block makes the user's offsets safe and
// lists the work tiles. The others clear the results of tokens that belong to no sequence.
#pragma once

#include <cub/block/block_scan.cuh>

#include "passes/pack.h"
#include "tile/numeric.cuh"

namespace cute_attn::passes {

// Calls emit(i, value(0) op ... op value(i)) for each i below `count`. Values are not negative.
template <class Value, class Op, class Emit>
CUTE_DEVICE void scan(int count, Value value, Op op, Emit emit) {
  using Scan = cub::BlockScan<int, kPackThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  for (int first = 0, carried = 0; first < count; first += kPackThreads) {
    const int index = first + threadIdx.x;
    int own, all;
    Scan(storage).InclusiveScan(index < count ? value(index) : 0, own, op, all);
    if (index < count) emit(index, op(carried, own));
    carried = op(carried, all);
    __syncthreads();
  }
}

CUTE_DEVICE int clamped(int offset, const Lengths& lengths) {
  return min(max(offset, 0), lengths.tokens);
}

CUTE_DEVICE void list_tiles(const PackParams& params) {
  constexpr int kRanks = 64;  // The counting sort tells so many lengths apart.
  __shared__ int places[kRanks];
  const auto& [problem, schedule, by_keys] = params.pass;
  auto band_of = [&](int batch) {
    const Band band = problem.sequence(batch).band;
    return by_keys ? band.transposed() : band;
  };
  auto add = [](int a, int b) { return a + b; };
  if (threadIdx.x < kRanks) places[threadIdx.x] = 0;
  // A sequence has at least one tile, because queries without keys need their preprocess too.
  auto tiles_of = [&](int batch) { return max(ceil_div(band_of(batch).rows, params.height), 1); };
  scan(problem.batch, tiles_of, add, [&](int batch, int end) { params.tile_ends[batch] = end; });

  // The longest tiles have rank 0.
  auto rank_of = [&](PackedTile tile) {
    const int seen = band_of(tile.batch).seen_by(tile_range(tile.tile, params.height)).size();
    return kRanks - 1 - int((kRanks - 1.f) * seen / (by_keys ? problem.queries : problem.keys));
  };
  // The dQ semaphores need each sequence's tiles to start in order, in the tail too.
  const bool keeps_order = by_keys && problem.deterministic;
  for (int index = threadIdx.x; index < schedule.tiles; index += kPackThreads) {
    const int batch =
        first_where({0, problem.batch}, [&](int i) { return params.tile_ends[i] > index; });
    // The tiles that fill up the list come after all others, so they own no pre- or postprocess.
    PackedTile tile{problem.batch - 1, tiles_of(problem.batch - 1)};
    if (batch < problem.batch) {
      const int first = batch > 0 ? params.tile_ends[batch - 1] : 0;
      tile = {batch,
              schedule.last_tile_first ? params.tile_ends[batch] - 1 - index : index - first};
    }
    schedule.packed_tiles[index] = tile;
    if (keeps_order) schedule.packed_tiles[schedule.tiles + index] = tile;
    atomicAdd(&places[rank_of(tile)], 1);
  }
  if (keeps_order) return;
  __syncthreads();
  scan(
      kRanks, [&](int rank) { return places[rank]; }, add,
      [&](int rank, int end) { places[rank] = end; });
  for (int index = threadIdx.x; index < schedule.tiles; index += kPackThreads) {
    const PackedTile tile = schedule.packed_tiles[index];
    schedule.packed_tiles[schedule.tiles + atomicSub(&places[rank_of(tile)], 1) - 1] = tile;
  }
}

// Strays are the tokens before the first offset and after the last. A sequence that is longer than
// promised leaves more rows unwritten, so everything is cleared then.
CUTE_DEVICE void clear_strays(const PackParams& params, const PackParams::Result& result) {
  const Problem& problem = params.pass.problem;
  const Lengths& lengths = result.of_keys ? problem.key_lengths : problem.query_lengths;
  auto offset = [&](int i) { return clamped(params.offsets[result.of_keys][i], lengths); };
  bool too_long = false;
  for (int batch = threadIdx.x; batch < problem.batch; batch += kPackThreads) {
    too_long |=
        offset(batch + 1) - offset(batch) > (result.of_keys ? problem.keys : problem.queries);
  }
  const Range owned{offset(0), __syncthreads_or(too_long) ? 0 : offset(problem.batch)};
  const int64_t words = int64_t{lengths.tokens - owned.size()} * result.heads * result.words;
  for (int64_t i = (blockIdx.x - 1) * kPackThreads + threadIdx.x; i < words;
       i += (gridDim.x - 1) * kPackThreads) {
    const int stray = i / result.words / result.heads;
    const int token = stray < owned.begin ? stray : stray + owned.size();
    result.operand.row<uint64_t>(0, i / result.words % result.heads, token)[i % result.words] =
        result.filling;
  }
}

CUTE_DEVICE void clear_strays(const PackParams& params) {
  for (const PackParams::Result& result : params.results) {
    if (result.operand.data) clear_strays(params, result);
  }
}

CUTE_DEVICE void make_offsets_safe(const PackParams& params) {
  const Problem& problem = params.pass.problem;
  CUTE_NO_UNROLL
  for (int side = 0; side < 2 && params.offsets[side]; ++side) {
    const Lengths& lengths = side ? problem.key_lengths : problem.query_lengths;
    scan(
        problem.batch + 1, [&](int i) { return clamped(params.offsets[side][i], lengths); },
        [](int a, int b) { return max(a, b); },
        [&](int i, int start) { const_cast<int*>(lengths.starts)[i] = start; });
  }
}

CUTE_DEVICE void pack(const PackParams& params) {
  const Schedule& schedule = params.pass.schedule;
  if (blockIdx.x > 0) return clear_strays(params);
  if (schedule.tile_counter && threadIdx.x == 0) *schedule.tile_counter = 0;
  make_offsets_safe(params);
  if (schedule.packed_tiles) list_tiles(params);
}

}  // namespace cute_attn::passes
