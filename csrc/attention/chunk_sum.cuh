// Merges the results of a row's chunks within one block, as the combine pass would; see chunk.h.
#pragma once

#include "attention/chunk.h"
#include "attention/partial_result.cuh"

namespace cute_attn {

template <int kRows>
struct RowLses {
  SplitLse rows[kRows];

  CUTE_DEVICE SplitLse lse(int r) const { return rows[r]; }
};

// Normalises an output, and returns its rows' LSEs.
template <int kRows, bool kInvariant, class Output>
CUTE_DEVICE RowLses<kRows> normalized(OnlineSoftmax<kRows, kInvariant> softmax,
                                      const Output& output, float gain) {
  softmax.normalize(output, gain);
  RowLses<kRows> lses;
  CUTE_UNROLL
  for (int r = 0; r < kRows; ++r) lses.rows[r] = softmax.lse(r);
  return lses;
}

// Room for a thread's part of an output. The registers have none, so this lives in local memory.
template <class Accumulator>
struct SpilledOutput {
  float4 vectors[sizeof(Accumulator) / sizeof(float4)];

  // An index that the compiler does not know keeps the array out of the registers.
  CUTE_DEVICE float4* data() { return vectors + not_hoisted(0); }
};

// `sink(r)` returns the logit of row r's sink, or -inf. A thread's vectors lie kStride apart.
template <int kRows, int kStride = 1>
class ChunkSum {
  using Softmax = OnlineSoftmax<kRows, true>;
  using Weight = PartialWeight<fp16>;

 public:
  CUTE_DEVICE explicit ChunkSum(float4* sums) : sums_(sums) {}

  // Takes in a finished chunk, and clears the output for the next.
  template <class Output, class Sink>
  CUTE_DEVICE void add(const Softmax& softmax, const Output& output, float gain, Sink sink) {
    merge(normalized(softmax, output, gain), output, sink);
    CUTE_UNROLL
    for (int i = 0; i < kVectors<Output>; ++i) {
      const float* values = output.values + 4 * i;
      sums_[i * kStride] = {values[0], values[1], values[2], values[3]};
    }
    output.for_each([&](int r, int c) { output(r, c) = 0; });
    is_empty_ = false;
  }

  // Takes in the last chunk, leaves the row's result in `output`, and starts afresh.
  template <class Output, class Sink>
  CUTE_DEVICE RowLses<kRows> finish(const Softmax& softmax, const Output& output, float gain,
                                    bool has_sinks, Sink sink) {
    RowLses<kRows> lses = normalized(softmax, output, gain);
    if (is_empty_ && !has_sinks) return lses;  // Merging with nothing changes no bit.
    merge(lses, output, sink);
    float gains[kRows];
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) gains[r] = weights_[r].gain(), lses.rows[r] = weights_[r].lse();
    output.scale_rows(gains);
    is_empty_ = true;
    return lses;
  }

 private:
  template <class Output>
  static constexpr int kVectors = Output::kRows * Output::kColumns / 4;

  template <class Output, class Sink>
  CUTE_DEVICE void merge(const RowLses<kRows>& lses, const Output& output, Sink sink) {
    Weight::Blend blends[kRows];
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (is_empty_) weights_[r] = Weight::of_sink(sink(r));
      blends[r] = weights_[r].absorb(Weight::of(lses.lse(r)));
    }
    // Each vector is one atom: two columns of two rows.
    CUTE_UNROLL
    for (int i = 0; i < kVectors<Output>; ++i) {
      const float4 earlier = is_empty_ ? float4{} : sums_[i * kStride];
      const Weight::Blend* blend = blends + i / (Output::kColumns / 2) * 2;
      float* values = output.values + 4 * i;
      values[0] = blend[0](earlier.x, values[0]), values[1] = blend[0](earlier.y, values[1]);
      values[2] = blend[1](earlier.z, values[2]), values[3] = blend[1](earlier.w, values[3]);
    }
  }

  float4* sums_;
  Weight weights_[kRows];
  bool is_empty_ = true;
};

}  // namespace cute_attn
