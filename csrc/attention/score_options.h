// The options that transform a score. score_transforms.cuh has their arithmetic.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// A plain variant may be compiled with one of them, and then serves only the calls that have it.
enum class PlainTransform { none, softcap, alibi };

// score = cap * tanh(scale * q . k / cap)
struct Softcap {
  float cap = 0;
  float inner = 0;  // This is scale / cap.

  static constexpr Softcap make(double cap, double scale) {
    return {float(cap), cap > 0 ? float(scale / cap) : 0};
  }
  CUTE_ATTN_HOST_DEVICE constexpr bool is_on() const { return cap > 0; }

  bool operator==(const Softcap&) const = default;
};

// score -= slope * |the key's distance from the query's diagonal|
struct Alibi {
  const float* slopes = nullptr;  // (batch, heads)
  int batch_stride = 0;

  CUTE_ATTN_HOST_DEVICE constexpr bool is_on() const { return slopes; }

  bool operator==(const Alibi&) const = default;
};

}  // namespace cute_attn
