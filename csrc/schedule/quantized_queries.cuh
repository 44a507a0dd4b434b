// How an 8-bit forward brings its queries from global to shared memory. It quantises them itself,
// which saves a pass over them.
#pragma once

#include "attention/int8.cuh"
#include "attention/softmax.cuh"
#include "schedule/quantized_params.h"

namespace cute_attn {

// The four lanes that have a row of an MMA's result also read that row of Q. Each takes runs of 16
// channels, which make one vector of 8 bits.
template <class Element, int kDim>
class QuadQuery {
  static constexpr int kRun = 16, kRuns = ceil_div(kDim, kRun* kQuad);
  static constexpr int kWidth = kVector<Element>, kVectors = kRun / kWidth;
  using Vector = cutlass::AlignedArray<Element, kWidth>;

 public:
  QuadQuery() = default;

  // What lies past the end reads as 0.
  template <class Tile>
  CUTE_DEVICE QuadQuery(const QuantizedParams& params, const Tile& tile, int row) {
    const Span& span = tile.sequence.queries;
    const Element* start =
        params.q.row<Element>(span.entry, tile.head, span.first_row + tile.first_query + row);
    const int columns = row < tile.live_rows() ? params.problem.dim : 0;
    CUTE_UNROLL
    for (int i = 0; i < kRuns * kVectors; ++i) {
      const auto* vector = reinterpret_cast<const uint4*>(start + column(i));
      vectors_[i] = column(i) < columns ? __ldcg(vector) : uint4{};
    }
  }

  // Writes the row to a tile of 8 bits, and returns its scale. Only e4m3 can be negated.
  template <class Tile>
  CUTE_DEVICE float store(Tile& tile, int row, bool negates) const {
    float scale = 1;
    if constexpr (kVectors > 1) scale = int8_scale(peak());
    CUTE_UNROLL
    for (int i = 0; i < kRuns * kVectors; i += kVectors) {
      if (kDim % (kRun * kQuad) != 0 && column(i) >= kDim) continue;
      auto& target = tile.cursor(row, column(i)).template at<uint4>(0, 0);
      if constexpr (kVectors > 1) {
        const uint2 low = as_int8(floats(i), scale), high = as_int8(floats(i + 1), scale);
        target = {low.x, low.y, high.x, high.y};
      } else {
        const auto [x, y, z, w] = vectors_[i];
        const uint32_t signs = negates ? 0x80808080 : 0;
        target = {x ^ signs, y ^ signs, z ^ signs, w ^ signs};
      }
    }
    return scale;
  }

  // `channels` has kMostChannels finite values.
  CUTE_DEVICE float dot(const float* channels) const {
    float sum = 0;
    CUTE_UNROLL
    for (int i = 0; i < kRuns * kVectors; ++i) {
      const Channels own = floats(i), others = channels_at(channels + column(i));
      CUTE_UNROLL
      for (int c = 0; c < kWidth; ++c) sum = fmaf(own[c], others[c], sum);
    }
    return lanes_sum<kQuad>(sum);
  }

 private:
  CUTE_DEVICE static int column(int i) {
    return (i / kVectors * kQuad + lane_index() % kQuad) * kRun + i % kVectors * kWidth;
  }

  CUTE_DEVICE Channels floats(int i) const { return as_channels<Element>(vectors_[i]); }

  // The bits of magnitudes order as integers, and NaN's come last.
  CUTE_DEVICE float peak() const {
    uint32_t pair = 0;
    CUTE_UNROLL
    for (int i = 0; i < 4 * kRuns * kVectors; ++i)
      pair = __vmaxu2(pair, (&vectors_[i / 4].x)[i % 4] & 0x7fff7fff);
    uint32_t bits = max(pair >> 16, pair & 0xffff);
    CUTE_UNROLL
    for (int step = 1; step < kQuad; step *= 2)
      bits = max(bits, __shfl_xor_sync(kWholeWarp, bits, step));
    return float(Element::bitcast(bits));
  }

  uint4 vectors_[kRuns * kVectors];
};

// A whole warp loads the queries of its `rows`, which is any Matrix that has them as its rows.
// Returns each one's scale.
template <class Element, class Tile, class Rows, class Target>
CUTE_DEVICE auto load_quantized_queries(const QuantizedParams& params, const Tile& tile,
                                        const Rows& rows, Target& target, bool negates = false) {
  QuadQuery<Element, Target::kColumns> queries[Rows::kRows];
  CUTE_UNROLL
  for (int r = 0; r < Rows::kRows; ++r) queries[r] = {params, tile, rows.row(r)};
  array<float, Rows::kRows> scales;
  CUTE_UNROLL
  for (int r = 0; r < Rows::kRows; ++r) scales[r] = queries[r].store(target, rows.row(r), negates);
  return scales;
}

// Returns the LSEs of a normalised softmax, with what K's mean would have added to them.
template <class Element, int kDim, class Tile, class Rows, class Softmax>
CUTE_DEVICE auto lses_with_mean(const QuantizedParams& params, const Tile& tile, const Rows& rows,
                                const Softmax& softmax) {
  const Quantized& quantized = params.quantized;
  const float* means =
      quantized.key_means + quantized.first_channel(tile.sequence.batch, tile.kv_head);
  RowLses<Rows::kRows> lses;
  CUTE_UNROLL
  for (int r = 0; r < Rows::kRows; ++r) {
    SplitLse& lse = lses.rows[r] = softmax.lse(r);
    const float dot = QuadQuery<Element, kDim>(params, tile, not_hoisted(rows.row(r))).dot(means);
    if (lse.rest != -kInfinity) lse.shift = fmaf(dot, params.problem.scale, lse.shift);
  }
  return lses;
}

}  // namespace cute_attn
