// Brings a chunk's inputs into scratch, where the products cannot read them in place: fp32 is split
// into parts, and a cache is gathered.
#pragma once

#include "unfused/parts.cuh"

namespace cute_attn::unfused {

constexpr int kRepackWidth = kVector<fp16>;

// The bits of a magnitude order as it does, with NaN on top, so an integer reduction serves.
CUTE_DEVICE float warp_peak(float magnitude) {
  return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(magnitude)));
}

CUTE_DEVICE void raise_peak(float& peak, float magnitude) {
  const unsigned bits = __float_as_uint(warp_peak(magnitude));
  if (lane_index() == 0 && bits > __float_as_uint(peak)) {
    atomicMax(reinterpret_cast<unsigned*>(&peak), bits);
  }
}

// One block chooses the units, each quarter of it from a sample of one tensor.
CUTE_DEVICE void sample_units(const RepackParams& params) {
  constexpr int kThreads = kSampleThreads / kUserRoles;
  // Finding a row takes most of the time, so a thread draws several vectors from each.
  constexpr int kRows = 2, kVectors = 4;
  constexpr int kMostExponents = 64;
  __shared__ float peaks[kUserRoles];
  const int role = threadIdx.x / kThreads;
  const Source& source = params.tensors[role].whole;
  if (threadIdx.x < kUserRoles) peaks[threadIdx.x] = 0;
  __syncthreads();
  float4 drawn[kRows][kVectors] = {};
  CUTE_UNROLL
  for (unsigned i = 0; i < kRows; ++i) {
    if (!source.operand.data) break;
    // Multiples of irrational fractions of 2^32 spread evenly.
    const unsigned n = i * kThreads + threadIdx.x % kThreads;
    const int head = __umulhi(n * 0x9e3779b9, source.batch * source.heads);
    const auto* row = reinterpret_cast<const float4*>(
        source.find<float>({head, int(__umulhi(n * 0x6a09e667, source.length(head))), 0}));
    CUTE_UNROLL
    for (unsigned j = 0; j < kVectors; ++j) {
      if (row) drawn[i][j] = row[__umulhi((n * kVectors + j) * 0xbb67ae85, source.columns / 4)];
    }
  }
  float peak = 0;
  CUTE_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const float4& x = drawn[i / kVectors][i % kVectors];
    peak = fmaxf(peak, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
  }
  raise_peak(peaks[role], peak);
  __syncthreads();
  if (threadIdx.x != 0) return;

  Magnitudes found = {};
  int exponents = 0;  // If the units are far from 1, their products would leave fp32's range.
  CUTE_UNROLL
  for (int i = 0; i < kUserRoles; ++i) {
    const int exponent = peaks[i] == 0 ? 0 : (__float_as_int(peaks[i]) >> 23) - 127;
    exponents += abs(exponent);
    found.units[i] = ldexpf(1, exponent - kPeakExponent);
  }
  found.heads_left = exponents > kMostExponents ? params.heads_left : 0;
  *params.magnitudes = found;
}

// Returns whether two fp16 parts hold these values well enough. The whole block calls it. Normal
// data has the odd value near 0, whose lost digits are far below its neighbours' rounding. Two such
// values side by side, or two far smaller ones in a few rows, suggest a row or column of another
// magnitude.
template <class Values>
CUTE_DEVICE bool fit_parts(const Values& values) {
  int doubts = 0;
  bool has_tiny = false;
  CUTE_UNROLL
  for (int i = 0; i < kRepackWidth; ++i) {
    const float magnitude = fabsf(values.data()[i]);
    if (!(magnitude < 65000.f)) doubts += 2;
    doubts += magnitude < 0x1p-14f;
    has_tiny |= magnitude < 0x1p-30f;
  }
  return __syncthreads_count(has_tiny) < 2 && doubts < 2;
}

// A thread takes eight values. Rows that a sequence lacks become zeros, as far as a tile reaches.
template <class Value>
CUTE_DEVICE void repack(const RepackParams& params) {
  constexpr int kLongestTile = 256;
  if (is_same_v<Value, float> && __syncthreads_or(params.magnitudes->heads_left)) return;
  int role = 0, block = blockIdx.x;
  while (block >= params.tensors[role].blocks) block -= params.tensors[role++].blocks;
  const auto& [whole, repacked, vectors, rows, blocks] = params.tensors[role];
  int index = block * kPassThreads + threadIdx.x;
  const int column = vectors.divmod(index) * kRepackWidth, row = rows.divmod(index);
  const Position at{repacked.first.head + index, repacked.first.row + row, column};
  const bool needed =
      index < repacked.heads && at.row < round_up(whole.length(at.head), kLongestTile);
  const auto* source = reinterpret_cast<const float4*>(needed ? whole.find<Value>(at) : nullptr);

  if constexpr (!is_same_v<Value, float>) {
    if (needed)
      *reinterpret_cast<float4*>(repacked.in_scratch<Value>(at)) = source ? *source : float4{};
  } else {
    Magnitudes& known = *params.magnitudes;
    const float4 low = source ? source[0] : float4{}, high = source ? source[1] : float4{};
    const float loaded[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const float gain = 1 / known.units[role];
    Tensor values = make_tensor<float>(Int<kRepackWidth>{});
    Tensor nonzero = make_tensor<float>(Int<kRepackWidth>{});
    float peak = 0;
    CUTE_UNROLL
    for (int i = 0; i < kRepackWidth; ++i) {
      values.data()[i] = loaded[i] * gain;
      nonzero.data()[i] = loaded[i] == 0 ? 1 : values.data()[i];
      peak = fmaxf(peak, fabsf(loaded[i]));
    }
    if (!fit_parts(nonzero)) known.heads_left = params.heads_left;
    if (needed) write_parts<fp16, kFp32Parts>(values, repacked, at);
    if (role < int(Role::grad_out) || !params.workspace.stats) return;

    // The backward bounds dS by these.
    raise_peak(known.peaks[role], peak);
    if (role != int(Role::grad_out)) return;
    float delta = 0;
    if (source && column == 0) {
      const auto [sequence, head] = head_in_batch(params.problem, at.head);
      const Workspace& workspace = params.workspace;
      delta = fabsf(workspace.stat(workspace.first_tile(sequence, head), at.row, 2));
      if (!(delta < 0x1p100f)) known.heads_left = params.heads_left;
    }
    raise_peak(known.delta_peak, delta);
  }
}

}  // namespace cute_attn::unfused
