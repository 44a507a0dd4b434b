// The passes before an 8-bit forward, in their order. attention/quantized.h has the formats.
//
// An integer cannot hold NaN or an infinity, so those make their scale NaN or infinite instead.
#pragma once

#include "passes/channels.cuh"
#include "tile/fragment.cuh"

namespace cute_attn::passes {

// The rows of one tile of a sequence's queries or keys.
struct TileRows {
  int batch, head, first, count;
  Span span;

  CUTE_DEVICE TileRows(const Tiling& tiling, const Lengths& lengths, int batches, int longest) {
    const Tiling::Place place = tiling.find(lengths, batches, blockIdx.x);
    batch = place.batch, head = place.head, first = place.tile * tiling.rows;
    span = lengths.span(batch, longest);
    count = first < 0 ? 0 : min(span.length - first, int{tiling.rows});
  }

  template <class Element>
  CUTE_DEVICE auto of(const Operand& operand) const {
    Element* start =
        operand.row<Element>(span.entry, head, span.first_row) + first * operand.row_stride;
    return [start, stride = operand.row_stride](int row) { return start + row * stride; };
  }
};

CUTE_DEVICE TileRows key_rows(const QuantizeParams& params) {
  const Problem& problem = params.problem;
  return {params.quantized.key_tiles, problem.key_lengths, problem.batch, problem.keys};
}

CUTE_DEVICE float int8_scale(float peak) { return max_or_nan(peak / kLargestInt8, kLeastScale); }

CUTE_DEVICE void store_int8(int8_t* target, const Channels& values, float scale) {
  const auto rounded = cutlass::NumericArrayConverter<int8_t, float, Channels::kElements>{}(
      values * __frcp_rn(scale));
  *reinterpret_cast<uint2*>(target) = reinterpret_cast<const uint2&>(rounded);
}

CUTE_DEVICE Channels channels_at(const float* first) {
  return *reinterpret_cast<const cutlass::AlignedArray<float, Channels::kElements, 16>*>(first);
}

// A block takes one K/V head of one sequence. The results are right whatever is subtracted, so a
// sample's mean will do.
template <class Element>
CUTE_DEVICE void sample_means(const QuantizeParams& params) {
  constexpr int kSamples = 256;
  const Problem& problem = params.problem;
  const Quantized& quantized = params.quantized;
  int batch = blockIdx.x;
  const int head = quantized.key_tiles.heads.divmod(batch);
  const Span keys = problem.key_lengths.span(batch, problem.keys);
  const int samples = min(keys.length, kSamples);

  // These are the mean and the mean square of the thread's channel.
  auto moments = [&](const Operand& operand, int dim) {
    const RowLanes lanes(dim);
    Channels sums = {}, squares = {};
    lanes.for_each_row<Element>(
        samples,
        [&](int i) {
          const int key = keys.length > kSamples ? int64_t{i} * keys.length / kSamples : i;
          return operand.row<Element>(keys.entry, head, keys.first_row + key);
        },
        [&](int, const Channels& row) { sums = sums + row, squares = squares + row * row; });
    auto mean = [&](const Channels& own) {
      return lanes.across_rows(own, cutlass::plus<float>{}) / max(samples, 1);
    };
    return float2{mean(sums), mean(squares)};
  };

  const int64_t channel = quantized.first_channel(batch, head) + threadIdx.x;
  quantized.key_means[channel] = moments(params.k, problem.dim).x;
  if (!quantized.channels) return;
  // A mean under a quarter of the deviation is mostly the sample's noise, and is left in.
  const auto [mean, square] = moments(params.v, problem.dim_v);
  quantized.channels[channel] = {17 * mean * mean > square ? mean : 0, kLeastScale};
}

// Returns the middle of the thread's channel in a tile, and how far its values lie from that.
template <class Element>
CUTE_DEVICE float2 channel_range(const TileRows& rows, const Operand& operand, int dim) {
  const RowLanes lanes(dim);
  Channels highs, negated_lows;
  highs.fill(-kInfinity), negated_lows.fill(-kInfinity);
  lanes.for_each_row<Element>(
      rows.count, rows.of<Element>(operand), [&](int row, const Channels& x) {
        if (row >= rows.count) return;
        CUTE_UNROLL
        for (int c = 0; c < Channels::kElements; ++c)
          highs[c] = max_or_nan(highs[c], x[c]), negated_lows[c] = fmaxf(negated_lows[c], -x[c]);
      });
  const float high = lanes.across_rows(highs, max_or_nan) / 2;
  const float low = -lanes.across_rows(negated_lows, max_or_nan) / 2;
  return {high + low, high - low};
}

// A block takes a tile of keys. It reads them twice, and the second time finds them in a cache. It
// also adds its values to their channels' peaks.
template <class Element>
CUTE_DEVICE void quantize_keys(const QuantizeParams& params) {
  const Problem& problem = params.problem;
  const Quantized& quantized = params.quantized;
  const TileRows rows = key_rows(params);
  if (rows.count <= 0) {
    if (threadIdx.x == 0) quantized.key_scales[blockIdx.x] = {kLeastScale, 0};
    return;
  }
  const int64_t channel = quantized.first_channel(rows.batch, rows.head) + threadIdx.x;
  if (quantized.channels) {
    ValueChannel& own = quantized.channels[channel];
    const auto [middle, reach] = channel_range<Element>(rows, params.v, problem.dim_v);
    const unsigned peak = __float_as_uint(fabsf(middle - own.mean) + reach) & INT32_MAX;
    if (threadIdx.x < problem.dim_v) atomicMax(reinterpret_cast<unsigned*>(&own.peak), peak);
  }

  const float mean = quantized.key_means[channel];
  const auto [middle, reach] = channel_range<Element>(rows, params.k, problem.dim);
  const float centre_scale = int8_scale(block_peak(middle - mean));
  const float centre = rintf((middle - mean) / centre_scale);
  if (threadIdx.x < quantized.dim)
    quantized.centres[int64_t{blockIdx.x} * quantized.dim + threadIdx.x] = __float2int_rn(centre);

  __shared__ __align__(16) float origins[kMostChannels];
  const float origin = origins[threadIdx.x] = fmaf(centre, centre_scale, mean);
  const float scale = int8_scale(block_peak(fabsf(middle - origin) + reach));
  if (threadIdx.x == 0) quantized.key_scales[blockIdx.x] = {scale, centre_scale};

  const RowLanes lanes(problem.dim);
  const Channels own_origins = channels_at(origins + lanes.column());
  const auto target = rows.of<int8_t>(params.int8_k);
  lanes.for_each_row<Element>(rows.count, rows.of<Element>(params.k),
                              [&](int row, const Channels& x) {
                                if (row < rows.count && lanes.column() < quantized.dim)
                                  store_int8(target(row) + lanes.column(), x - own_origins, scale);
                              });
}

// A block takes a tile of keys, and a thread four channels of 16 keys. Two lanes fill a sector.
template <class Element>
CUTE_DEVICE void transpose_values(const QuantizeParams& params) {
  constexpr int kAcross = 4, kDown = 16;
  using Row = cutlass::AlignedArray<Element, kAcross>;
  const Quantized& quantized = params.quantized;
  const TileRows rows = key_rows(params);
  const auto source = rows.of<Element>(params.v);
  const int keys = quantized.key_tiles.rows, across = quantized.dim_v / kAcross;
  for (int task = threadIdx.x; task < keys / kDown * across; task += kQuantizeThreads) {
    const int column = task / 2 % across * kAcross;
    const int first = (task / 2 / across * 2 + task % 2) * kDown;
    const int count = column < params.problem.dim_v ? rows.count - first : 0;
    Row loaded[kDown] = {};
    CUTE_UNROLL
    for (int key = 0; key < kDown; ++key) {
      if (key < count) loaded[key] = *reinterpret_cast<const Row*>(source(first + key) + column);
    }
    CUTE_UNROLL
    for (int c = 0; c < kAcross; ++c) {
      cutlass::Array<Element, kDown> of_channel;
      CUTE_UNROLL
      for (int depth = 0; depth < kDown; ++depth)
        of_channel[depth] = loaded[column_at_depth(depth)][c];
      auto& target =
          *reinterpret_cast<uint4*>(quantized.value_tile(blockIdx.x) +
                                    swizzled_offset(quantized.dim_v, keys, column + c, first));
      if constexpr (is_same_v<Element, e4m3>) {
        target = reinterpret_cast<const uint4&>(of_channel);
      } else {
        const auto [mean, peak] =
            quantized.channels[quantized.first_channel(rows.batch, rows.head) + column + c];
        const float gain = __fdividef(kLargestE4m3, peak);
        auto values = cutlass::NumericArrayConverter<float, Element, kDown>{}(of_channel);
        CUTE_UNROLL
        for (int depth = 0; depth < kDown; ++depth) values[depth] = (values[depth] - mean) * gain;
        const auto rounded = cutlass::NumericArrayConverter<e4m3, float, kDown>{}(values);
        target = reinterpret_cast<const uint4&>(rounded);
      }
    }
  }
}

// A block takes a tile of queries.
template <class Element>
CUTE_DEVICE void quantize_queries(const QuantizeParams& params) {
  const Problem& problem = params.problem;
  const Quantized& quantized = params.quantized;
  const TileRows rows(params.query_tiles, problem.query_lengths, problem.batch, problem.queries);
  const RowLanes lanes(problem.dim);
  const Channels means =
      channels_at(quantized.key_means +
                  quantized.first_channel(rows.batch, problem.kv_head(rows.head)) + lanes.column());
  const auto target = rows.of<int8_t>(params.int8_q);
  QueryScale* scales = quantized.query_scales + rows.first +
                       problem.first_query_index(problem.sequence(rows.batch), rows.head);
  lanes.for_each_row<Element>(
      rows.count, rows.of<Element>(params.q), [&](int row, const Channels& x) {
        float peak = 0, dot = 0;
        CUTE_UNROLL
        for (int c = 0; c < Channels::kElements; ++c)
          peak = max_or_nan(peak, fabsf(x[c])), dot = fmaf(x[c], means[c], dot);
        const QueryScale own{int8_scale(lanes.along_row(peak, max_or_nan)),
                             lanes.along_row(dot, cutlass::plus<float>{})};
        if (row >= rows.count || lanes.column() >= quantized.dim) return;
        store_int8(target(row) + lanes.column(), x, own.scale);
        if (lanes.column() == 0) scales[row] = own;
      });
}

}  // namespace cute_attn::passes
