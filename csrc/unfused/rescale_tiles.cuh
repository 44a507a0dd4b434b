// Between the forward's scores and its product: brings the tiles of each query to one reference,
// and works out the factors of its output and its log-sum-exp.
#pragma once

#include "attention/tile_softmax.cuh"
#include "unfused/parts.cuh"

namespace cute_attn::unfused {

// A whole warp rescales one query's weights in one tile.
template <class Element, int kParts>
CUTE_DEVICE void rescale_weights(const Params& params, Position at, float factor) {
  const Source& weights = params.scores[0];
  const int end = min(at.column + params.tile_keys, weights.first.column + weights.columns);
  at.column += lane_index() * kVector<Element>;
  if (at.column >= end) return;
  Tensor values = read_scores<Element, kParts>(params, 0, at);
  CUTE_UNROLL
  for (int i = 0; i < kVector<Element>; ++i) values.data()[i] *= factor;
  if (kParts > 1 && has_given_up(params)) {
    CUTE_UNROLL
    for (int i = 0; i < kVector<Element>; ++i) weights.in_scratch<float>(at)[i] = values.data()[i];
  } else {
    write_parts<Element, kParts>(values, weights, at);
  }
}

// A lane takes a query, and the warps divide its tiles.
template <class Element, int kParts>
CUTE_DEVICE void rescale_tiles(const Params& params) {
  if (params.has_stand_by && has_given_up(params)) return;
  const Problem& problem = params.problem;
  const Chunk& chunk = params.chunk;
  const int blocks_per_head = ceil_div(chunk.queries.size(), 32), tile_keys = params.tile_keys;
  const int head = chunk.heads.begin + blockIdx.x / blocks_per_head;
  const int wanted = chunk.queries.begin + blockIdx.x % blocks_per_head * 32 + lane_index();
  const int query = min(wanted, chunk.queries.end - 1);
  const int64_t row = params.row_index(head, query);
  const HeadInBatch own = head_in_batch(problem, head);
  const TileWalk walk =
      params.walk<false>(own, tile_of(query, Tiling::queries), Tiling::queries, tile_keys);
  const int warps = blockDim.x / 32, first_tile = tile_of(chunk.keys.begin, tile_keys);
  auto for_each_tile = [&](auto visit) {
    constexpr int kInFlight = 4;
    for (int first = warp_index(); first < params.key_tiles(); first += kInFlight * warps) {
      TileSum tiles[kInFlight] = {};
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int index = first + i * warps;
        if (walk.at(first_tile + index).tile >= 0)
          tiles[i] = params.tile_sums[index * params.rows() + row];
      }
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) visit(first_tile + first + i * warps, tiles[i]);
    }
  };
  __shared__ TileSum highest[kPassThreads / 32][32];
  __shared__ double totals[kPassThreads / 32][32], stored_totals[kPassThreads / 32][32];

  TileSum earlier = params.is_first ? TileSum{} : params.row_sums[row];
  if (params.is_first && problem.sinks) earlier = sink_as_tile(problem.sinks[own.head]);
  TileSum best = earlier;
  for_each_tile([&](int, const TileSum& tile) { best = higher(best, tile); });
  highest[warp_index()][lane_index()] = best;
  __syncthreads();
  best = earlier;
  for (int warp = 0; warp < warps; ++warp) best = higher(best, highest[warp][lane_index()]);

  double total = 0, stored_total = 0;
  for_each_tile([&](int index, const TileSum& tile) {
    const float factor = factor_between(tile, best);
    total += tile.sum * factor;
    stored_total += tile.stored_sum * factor;
    for (unsigned left = __ballot_sync(kWholeWarp, factor != 1 && wanted == query); left;
         left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const Position at{head, wanted - int(lane_index()) + lane, index * tile_keys};
      rescale_weights<Element, kParts>(params, at, __shfl_sync(kWholeWarp, factor, lane));
    }
  });
  totals[warp_index()][lane_index()] = total;
  stored_totals[warp_index()][lane_index()] = stored_total;
  __syncthreads();
  if (warp_index() != 0 || wanted != query) return;

  const float carried = factor_between(earlier, best);
  total = double(earlier.sum) * carried;
  stored_total = double(earlier.stored_sum) * carried;
  for (int warp = 0; warp < warps; ++warp) {
    total += totals[warp][lane_index()];
    stored_total += stored_totals[warp][lane_index()];
  }
  params.row_sums[row] = {best.shift, best.offset, float(total), float(stored_total)};
  params.row_factors[row] = carried;
  params.row_factors[params.rows() + row] = stored_total == 0 ? 0 : float(1 / stored_total);
  if (params.is_last && params.lse && query < own.sequence.band.rows) {
    params.lse[problem.first_query_index(own.sequence, own.head) + query] = lse_of(best, total);
  }
}

}  // namespace cute_attn::unfused
