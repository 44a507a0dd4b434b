// The parameters and the launches of quantize.cuh.
#pragma once

#include "launch/plan.h"
#include "schedule/quantized_params.h"

namespace cute_attn::passes {

constexpr int kQuantizeThreads = kMostChannels;  // Each can stand for one channel.

struct QuantizeParams : ForwardCall {
  Quantized quantized;
  Operand int8_k;
  int* is_outgrown;  // A value lay beyond the peak that its channel was given.
  bool repeats;      // The pass over V runs a second time, if so.
};

// Plans the passes that a variant's arithmetic needs. They read the safe offsets of packed
// sequences, so they must follow the pack pass.
class QuantizeSetup {
 public:
  QuantizeSetup(const Job& job, Plan& plan);

  QuantizedParams params(const Bindings& bind, QueryTileParams given) const;

 private:
  QuantizeParams pass_params(const Bindings& bind, bool repeats = false) const;

  Quantized layout_;
  Scratch<int8_t> k_, centres_;
  Scratch<KeyScale> key_scales_;
  Scratch<uint8_t> values_;
  Scratch<float> key_means_;
  Scratch<ValueChannel> channels_;
  Scratch<int> is_outgrown_;
};

// Returns the time of those passes, and for int8 the least that it must save.
double time_to_quantize(const Job& job);

}  // namespace cute_attn::passes
