// The operands of an 8-bit forward. Passes leave K and V in scratch, and the kernel quantises Q.
//
//   query = its scale * int8
//   key   = K's mean + its tile's centre + its tile's scale * int8
//   value = its channel's mean + its channel's scale * e4m3
//
// K's mean moves all scores of a query alike, so only the LSE needs it. A centre is an int8 row
// with a scale of its own, and moves a query's scores in one tile alike. Neighbouring keys of a
// trained model have much in common, so centres take much of the range off int8.
#pragma once

#include "attention/problem.h"

namespace cute_attn {

constexpr int kMostChannels = 256;
constexpr int kLargestGroup = 16;  // Kernels read the scales of so many tiles at a time.
constexpr float kLargestInt8 = 127, kLargestE4m3 = 448;

// The product of two such scales is still positive, and so leaves a hidden score at -inf.
constexpr float kLeastScale = 0x1p-60f;

// Numbers the tiles of rows of all sequences and heads. Each sequence starts a tile of its own, and
// ends with an empty one, on which a walk that has nothing to visit can take its step.
struct TileNumbering {
  FastDivmod rows, per_head, heads;
  int count;

  static constexpr TileNumbering make(const Lengths& lengths, int batch, int heads, int longest,
                                      int rows) {
    if (!lengths.starts) {
      const int per_head = ceil_div(longest, rows) + 1;
      return {rows, per_head, heads, batch * heads * per_head};
    }
    const int per_head = lengths.tokens / rows + 2 * batch;
    return {rows, per_head, heads, heads * per_head};
  }

  CUTE_ATTN_HOST_DEVICE constexpr int first(const Lengths& lengths, int batch, int head) const {
    return lengths.starts ? head * per_head + rows.quotient(lengths.starts[batch]) + 2 * batch
                          : (batch * heads + head) * per_head;
  }

  struct Place {
    int batch, head, tile;
  };

  // Tiles before the first packed sequence get a negative place in it.
  CUTE_ATTN_HOST_DEVICE constexpr Place find(const Lengths& lengths, int batch, int index) const {
    const int head = per_head.quotient(index), tile = per_head.remainder(index);
    if (!lengths.starts) return {heads.quotient(head), heads.remainder(head), tile};
    const int own = first_where({1, batch}, [&](int i) { return first(lengths, i, 0) > tile; }) - 1;
    return {own, head, tile - first(lengths, own, 0)};
  }
};

struct alignas(8) KeyScale {
  float keys, centre;
};

struct alignas(8) ValueChannel {
  float mean;
  float peak;  // No value lies further from the mean. This distance is stored as kLargestE4m3.
};

// The int8 rows of K are an ordinary operand. What a kernel does not use is null.
struct Quantized {
  TileNumbering key_tiles;
  int dim;    // An int8 row has so many columns, which is a multiple of 16.
  int dim_v;  // A tile of V has so many channels.

  KeyScale* key_scales;  // (tile)
  int8_t* centres;       // (tile, dim)
  // wgmma cannot transpose 8 bits, so each tile is a SwizzledTile of (channel, key). Its keys are
  // in the order of column_at_depth.
  uint8_t* values;

  float* key_means;        // (batch, K/V head, kMostChannels)
  ValueChannel* channels;  // (batch, K/V head, kMostChannels)

  CUTE_ATTN_HOST_DEVICE constexpr int64_t first_channel(int batch, int kv_head) const {
    return (int64_t{batch} * key_tiles.heads + kv_head) * kMostChannels;
  }
  CUTE_ATTN_HOST_DEVICE constexpr uint8_t* value_tile(int tile) const {
    return values + int64_t{tile} * (dim_v * key_tiles.rows);
  }
};

}  // namespace cute_attn
