// Between the forward's scores and its product: brings the tiles of each query to one reference,
// and works out the factors of its output and its log-sum-exp.
#pragma once

#include "attention/softmax.cuh"
#include "blocked/parts.cuh"

namespace cute_attn::blocked {

// log2 of what turns weights under `from` into weights under `to`. Mostly 0, or else whole.
CUTE_DEVICE float exponent_between(const TileSum& from, const TileSum& to) {
  return (from.shift - to.shift) * kLog2e + (from.offset - to.offset);
}

CUTE_DEVICE float factor_between(const TileSum& from, const TileSum& to) {
  return from.sum == 0 ? 1 : fast_exp2(exponent_between(from, to));
}

template <class Element, int kParts>
CUTE_DEVICE void rescale_weights(const Source& weights, Position at, int count, float factor) {
  const int end = lesser(at.column + count, weights.first.column + weights.columns);
#pragma unroll 4
  for (; at.column < end; at.column += kVector<Element>) {
    Tensor values = read_parts<Element, kParts>(weights, at);
    CUTE_UNROLL
    for (int i = 0; i < kVector<Element>; ++i) values.data()[i] *= factor;
    write_parts<Element, kParts>(values, weights, at);
  }
}

// A lane takes a query. Every warp finds the reference, and they share the tiles that differ from
// it.
template <class Element, int kParts>
CUTE_DEVICE void settle(const Params& params) {
  const Problem& problem = params.problem;
  const Chunk& chunk = params.chunk;
  const int blocks_per_head = tiles_in(chunk.queries.size(), 32), tile_keys = params.tile_keys;
  const int head = chunk.heads.begin + blockIdx.x / blocks_per_head;
  const int wanted = chunk.queries.begin + blockIdx.x % blocks_per_head * 32 + lane_index();
  const int query = lesser(wanted, chunk.queries.end - 1);
  const int64_t row = params.row_index(head, query);
  const TileWalk walk =
      params.walk<false>(head, tile_of(query, Config::queries), Config::queries, tile_keys);
  auto for_each_tile = [&](auto visit) {
    for (Visit at = walk.first(); walk.has(at); at = walk.before(at.tile)) {
      visit(
          at.tile,
          params.tile_sums[(at.tile - tile_of(chunk.keys.begin, tile_keys)) * params.rows() + row]);
    }
  };

  TileSum earlier = params.is_first ? TileSum{} : params.row_sums[row];
  if (params.is_first && problem.sinks) {
    const float sink = problem.sinks[problem.heads.remainder(head)];
    const auto [shift, offset] = tile_reference(sink);
    earlier = {shift, offset, exp2f((sink - shift) * kLog2e - offset)};
  }
  __syncthreads();  // Warp 0 overwrites row_sums.
  if (wanted != query) return;

  TileSum best = earlier;
  for_each_tile([&](int, const TileSum& tile) {
    if (tile.sum != 0 && (best.sum == 0 || exponent_between(tile, best) > 0)) best = tile;
  });
  const float carried = factor_between(earlier, best);
  double total = double(earlier.sum) * carried;
  for_each_tile([&](int index, const TileSum& tile) {
    const float factor = factor_between(tile, best);
    total += tile.sum * factor;
    if (factor != 1 && index % (blockDim.x / 32) == warp_index()) {
      rescale_weights<Element, kParts>(params.scores[0], {head, query, index * tile_keys},
                                       tile_keys, factor);
    }
  });

  if (warp_index() != 0) return;
  params.row_sums[row] = {best.shift, best.offset, float(total)};
  params.row_factors[row] = carried;
  params.row_factors[params.rows() + row] = total == 0 ? 0 : float(1 / total);
  if (params.is_last && params.lse) {
    // Split near 0 too: in fp32 the rounding of one float would show in the gradients.
    const double rest = best.offset * 0.6931471805599453 + log(total);
    const float shift = best.shift != 0 || total == 0 ? 0 : float(rest);
    params.lse[int64_t{head} * problem.queries + query] = {best.shift + shift, float(rest - shift)};
  }
}

}  // namespace cute_attn::blocked
