// The passes before an 8-bit forward, in their order. attention/quantized.h has the formats.
#pragma once

#include "passes/channels.cuh"
#include "tile/fragment.cuh"

namespace cute_attn::passes {

// The rows of one tile of a sequence's keys.
struct TileRows {
  int batch, head, first, count;
  Span span;

  CUTE_DEVICE TileRows(const QuantizeParams& params, int index) {
    const Problem& problem = params.problem;
    const TileNumbering& numbering = params.quantized.key_tiles;
    const TileNumbering::Place place = numbering.find(problem.key_lengths, problem.batch, index);
    batch = place.batch, head = place.head, first = place.tile * numbering.rows;
    span = problem.key_lengths.span(batch, problem.keys);
    count = first < 0 ? 0 : min(span.length - first, int{numbering.rows});
  }

  template <class Element>
  CUTE_DEVICE auto of(const Operand& operand) const {
    Element* start =
        operand.row<Element>(span.entry, head, span.first_row) + first * operand.row_stride;
    return [start, stride = operand.row_stride](int row) { return start + row * stride; };
  }
};

// A block takes K or V in one head of one sequence. The results are right whatever is subtracted,
// so a sample's mean will do.
template <class Element>
CUTE_DEVICE void sample_means(const QuantizeParams& params) {
  constexpr int kSamples = 256;
  const Problem& problem = params.problem;
  const Quantized& quantized = params.quantized;
  const bool of_values = quantized.channels && blockIdx.x % 2;
  int batch = quantized.channels ? blockIdx.x / 2 : blockIdx.x;
  const int head = quantized.key_tiles.heads.divmod(batch);
  const Span keys = problem.key_lengths.span(batch, problem.keys);
  const int samples = min(keys.length, kSamples);

  const Operand& operand = of_values ? params.v : params.k;
  const RowLanes lanes(of_values ? problem.dim_v : problem.dim);
  float2 sums[Channels::kElements] = {};  // These are of the values, and of their squares.
  lanes.for_each_row(
      samples,
      [&](int i) {
        const int key = keys.length > kSamples ? int64_t{i} * keys.length / kSamples : i;
        return operand.row<Element>(keys.entry, head, keys.first_row + key);
      },
      [&](int, const uint4& vector) {
        const Channels x = as_channels<Element>(vector);
        CUTE_UNROLL
        for (int c = 0; c < Channels::kElements; ++c) sums[c].x += x[c], sums[c].y += x[c] * x[c];
      });
  const float2 all =
      lanes.across_rows(sums, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
  const float mean = all.x / max(samples, 1), square = all.y / max(samples, 1);

  const int64_t channel = quantized.first_channel(batch, head) + threadIdx.x;
  if (of_values) {
    // A mean under a quarter of the deviation is mostly the sample's noise, and is left in.
    const float used = 17 * mean * mean > square ? mean : 0;
    // e4m3 has range to spare, so a generous guess at the peak saves a pass to find it.
    const float peak = 32 * sqrtf(square - used * used);
    quantized.channels[channel] = {used,
                                   kLeastScale < peak && peak < kInfinity ? peak : kLeastScale};
    if (threadIdx.x == 0) *params.is_outgrown = false;
  } else {
    quantized.key_means[channel] = mean;
  }
}

// Returns the middle of the thread's channel in a tile, and how far its values lie from that.
template <class Element>
CUTE_DEVICE float2 channel_range(const TileRows& rows, const Operand& operand, int dim) {
  // Minima and maxima are exact in 16 bits, where an instruction takes two.
  using Pair = conditional_t<is_same_v<Element, fp16>, __half2, __nv_bfloat162>;
  using Pairs = Pair[Channels::kElements / 2];
  const RowLanes lanes(dim);
  Pairs highs, negated_lows;
  CUTE_UNROLL
  for (int i = 0; i < Channels::kElements / 2; ++i)
    highs[i] = negated_lows[i] = {-kInfinity, -kInfinity};
  lanes.for_each_row(rows.count, rows.of<Element>(operand), [&](int, const uint4& vector) {
    const Pairs& x = reinterpret_cast<const Pairs&>(vector);
    CUTE_UNROLL
    for (int i = 0; i < Channels::kElements / 2; ++i)
      highs[i] = __hmax2_nan(highs[i], x[i]), negated_lows[i] = __hmax2_nan(negated_lows[i], -x[i]);
  });
  Pair own[Channels::kElements];
  CUTE_UNROLL
  for (int i = 0; i < Channels::kElements / 2; ++i) {
    own[2 * i] = {highs[i].x, negated_lows[i].x}, own[2 * i + 1] = {highs[i].y, negated_lows[i].y};
  }
  const Pair all = lanes.across_rows(own, [](Pair a, Pair b) { return __hmax2_nan(a, b); });
  const float high = float(all.x) / 2, low = -float(all.y) / 2;
  return {high + low, high - low};
}

// A block takes a tile of keys. It reads them twice, and the second time finds them in a cache.
template <class Element>
CUTE_DEVICE void quantize_keys(const QuantizeParams& params) {
  const Problem& problem = params.problem;
  const Quantized& quantized = params.quantized;
  const TileRows rows(params, blockIdx.x);
  if (rows.count <= 0) {
    if (threadIdx.x == 0) quantized.key_scales[blockIdx.x] = {kLeastScale, 0};
    return;
  }
  const int64_t channel = quantized.first_channel(rows.batch, rows.head) + threadIdx.x;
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
  lanes.for_each_row(rows.count, rows.of<Element>(params.k), [&](int row, const uint4& vector) {
    if (lanes.column() >= quantized.dim) return;
    *reinterpret_cast<uint2*>(target(row) + lanes.column()) =
        as_int8(as_channels<Element>(vector) - own_origins, scale);
  });
}

// A thread takes four channels of 16 keys, and two lanes fill a sector. A value beyond its
// channel's peak raises that.
template <class Element>
CUTE_DEVICE void transpose_tile(const QuantizeParams& params, int tile) {
  constexpr int kAcross = 4, kDown = 16;
  using Row = cutlass::AlignedArray<Element, kAcross>;
  const Quantized& quantized = params.quantized;
  const TileRows rows(params, tile);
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
    auto of_channel = [&](int c) {
      cutlass::Array<Element, kDown> values;
      CUTE_UNROLL
      for (int depth = 0; depth < kDown; ++depth) values[depth] = loaded[column_at_depth(depth)][c];
      return values;
    };
    auto store = [&](int c, const cutlass::Array<e4m3, kDown>& values) {
      *reinterpret_cast<uint4*>(quantized.value_tile(tile) +
                                swizzled_offset(quantized.dim_v, keys, column + c, first)) =
          reinterpret_cast<const uint4&>(values);
    };

    if constexpr (is_same_v<Element, e4m3>) {
      CUTE_UNROLL
      for (int c = 0; c < kAcross; ++c) store(c, of_channel(c));
    } else {
      ValueChannel* channels =
          quantized.channels + quantized.first_channel(rows.batch, rows.head) + column;
      const auto own =
          *reinterpret_cast<const cutlass::AlignedArray<ValueChannel, kAcross, 16>*>(channels);
      CUTE_UNROLL
      for (int c = 0; c < kAcross; ++c) {
        const auto [mean, peak] = own[c];
        using Floats = cutlass::Array<float, kDown>;
        Floats values = cutlass::minus<Floats>{}(
            cutlass::NumericArrayConverter<float, Element, kDown>{}(of_channel(c)), mean);
        if (count < kDown) {
          CUTE_UNROLL
          for (int depth = 0; depth < kDown; ++depth)
            values[depth] = column_at_depth(depth) < count ? values[depth] : 0;
        }
        store(c, cutlass::NumericArrayConverter<e4m3, float, kDown>{}(
                     values * __fdividef(kLargestE4m3, peak)));
        float reach = 0;
        CUTE_UNROLL
        for (int depth = 0; depth < kDown; ++depth) reach = fmaxf(reach, fabsf(values[depth]));
        if (reach > peak) {
          atomicMax(reinterpret_cast<unsigned*>(&channels[c].peak), __float_as_uint(reach));
          *params.is_outgrown = true;
        }
      }
    }
  }
}

template <class Element>
CUTE_DEVICE void transpose_values(const QuantizeParams& params) {
  if (params.repeats && !*params.is_outgrown) return;
  CUTE_NO_UNROLL
  for (int tile = blockIdx.x; tile < params.quantized.key_tiles.count; tile += gridDim.x)
    transpose_tile<Element>(params, tile);
}

}  // namespace cute_attn::passes
