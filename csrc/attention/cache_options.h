// What only attention over a K/V cache has, beside its lengths.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// A stored key or value stands for itself times its descale.
struct Descale {
  const float* data = nullptr;  // (batch, K/V heads)
  int batch_stride = 0, head_stride = 0;

  CUTE_ATTN_HOST_DEVICE constexpr float at(int batch, int kv_head) const {
    return data ? data[batch * batch_stride + kv_head * head_stride] : 1;
  }

  bool operator==(const Descale&) const = default;
};

// e4m3 inputs have these.
struct Descales {
  Descale query, key, value;
};

// Which of its sequence's new tokens each query sees, for a tree of draft tokens. The new tokens
// are the last keys, one for each query.
struct DraftMask {
  const uint8_t* data = nullptr;  // (tokens, at least the most queries of a sequence)
  int64_t stride = 0;

  bool operator==(const DraftMask&) const = default;
};

struct CacheOptions {
  bool appends_queries = false;       // Each packed query has brought a new key with it.
  const int* left_padding = nullptr;  // (batch): so many of the first rows hold no keys.
  Descale key_descale = {}, value_descale = {};
  DraftMask drafts = {};

  bool operator==(const CacheOptions&) const = default;
};

}  // namespace cute_attn
