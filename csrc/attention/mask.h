// The user's mask, and the summary of it that lets kernels skip tiles.
//
// The summarize pass packs the mask into bits, and notes what each cell of 32 queries x 16 keys
// contains. From the cells, a second pass builds a SkipList for a kernel's own tile size. Bits,
// cells and lists all broadcast as the mask does.
//
// A sparse mask takes the summary's place. A dense mask beside it is a bias, and has no summary.
#pragma once

#include "attention/mask_bits.h"

namespace cute_attn {

// What a kernel must do about the mask in one tile: nothing, hide scores by the summary's bits, add
// the mask's values, or apply a key mask. A sparse mask's bits apply to every tile that is not
// open.
enum class TileKind { open, bits, values, keys };

// The masks of which a plain variant may take one kind. `bits` is any other bool mask, dense or
// sparse. `bias` is an additive one whose tiles TMA can load, beside a sparse mask or alone.
// `boolean` is a bool mask of any kind, or none.
enum class PlainMask { none, keys, bits, bias, boolean };

struct Mask {
  enum class Type { none, boolean, element, fp32 };  // `element` is the dtype of Q.

  static constexpr int kCellQueries = 32, kCellKeys = 16;

  Type type = Type::none;
  const void* data;
  // A stride of 0 broadcasts. The stride of the keys is 0 or 1.
  int64_t batch_stride, head_stride, query_stride, key_stride;
  FastDivmod repeat;   // So many consecutive batch entries use one of the mask's.
  int batches, heads;  // A size is 1 where the mask broadcasts.
  int alignment;  // Each row starts at a multiple of so many bytes. It is 0 if the keys broadcast.

  int cell_rows, cell_columns;  // These count the cells of one (batch, head) plane.
  uint8_t* cells = nullptr;     // (plane, cell row, cell column); MaskFlags.
  MaskBits bits = {};

  CUTE_ATTN_HOST_DEVICE constexpr bool is_sparse() const { return bits.blocks; }
  constexpr bool exists() const { return type != Type::none || is_sparse(); }

  constexpr void size_summary(int queries, int keys) {
    cell_rows = query_stride ? ceil_div(queries, kCellQueries) : 1;
    cell_columns = key_stride ? ceil_div(keys, kCellKeys) : 1;
    bits = {.repeat = repeat,
            .batches = batches,
            .heads = heads,
            .pattern_count = batches * heads,
            .block_rows = max(cell_rows, 1) * kCellQueries,
            .block_keys = max(cell_columns, 1) * kCellKeys};
  }

  // A summary starts with the bits, and the cells follow.
  void place_summary(void* memory) {
    bits.patterns = static_cast<uint16_t*>(memory);
    cells = reinterpret_cast<uint8_t*>(bits.patterns + cell_count() * kCellQueries);
  }

  constexpr bool skips_by_query() const { return is_sparse() ? bits.row_blocks > 1 : query_stride; }
  constexpr bool skips_by_key() const { return is_sparse() ? bits.key_blocks > 1 : key_stride; }

  CUTE_ATTN_HOST_DEVICE constexpr int64_t cell_count() const {
    return bits.planes() * cell_rows * cell_columns;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int64_t offset(int batch, int head, int query, int key) const {
    return repeat.quotient(batch) * batch_stride + head * head_stride + query * query_stride +
           key * key_stride;
  }

  CUTE_ATTN_HOST_DEVICE constexpr bool is_summarized() const { return bits.patterns; }

  // Returns whether the summary shows these keys to be hidden from a query's whole cell or block.
  CUTE_ATTN_HOST_DEVICE constexpr bool hides(int64_t plane, int query, Range keys) const {
    if (is_sparse()) return !(bits.flags(plane, {query, query + 1}, keys) & kVisible);
    const uint8_t* row =
        cells +
        (plane * cell_rows + min(tile_of(query, kCellQueries), cell_rows - 1)) * cell_columns;
    int flags = 0;
    for (int key = keys.begin; key < keys.end; key += kCellKeys)
      flags |= row[min(tile_of(key, kCellKeys), cell_columns - 1)];
    return !(flags & kVisible);
  }

  CUTE_ATTN_HOST_DEVICE constexpr bool is_additive() const { return type > Type::boolean; }

  // A key mask differs from key to key, but is the same for all queries.
  CUTE_ATTN_HOST_DEVICE constexpr bool is_key_mask() const {
    return type != Type::none && query_stride == 0 && key_stride != 0;
  }

  // Whether TMA can load tiles of it.
  CUTE_ATTN_HOST_DEVICE constexpr bool is_tileable() const {
    return type == Type::element && alignment == 16;
  }

  constexpr bool is(PlainMask plain) const {
    if (plain == PlainMask::boolean) return !is_additive();
    if (is_key_mask()) return plain == PlainMask::keys && !is_sparse();
    if (is_additive()) return plain == PlainMask::bias && is_tileable();
    return plain == (exists() ? PlainMask::bits : PlainMask::none);
  }

  CUTE_ATTN_HOST_DEVICE constexpr bool needs_bits(TileKind kind) const {
    return is_sparse() ? kind != TileKind::open : kind == TileKind::bits;
  }

  // Returns the kind to assume for a tile that no skip list has classified.
  CUTE_ATTN_HOST_DEVICE constexpr TileKind any_tile() const {
    return type == Type::none      ? (is_sparse() ? TileKind::bits : TileKind::open)
           : is_key_mask()         ? TileKind::keys
           : type == Type::boolean ? TileKind::bits
                                   : TileKind::values;
  }

  // Returns the kind of a tile whose cells or blocks have these flags.
  CUTE_ATTN_HOST_DEVICE constexpr TileKind kind_of(uint32_t flags) const {
    if (is_sparse() && is_additive()) return any_tile();
    return !(flags & (kValued | kHidden)) ? TileKind::open
           : is_key_mask()                ? TileKind::keys
           : flags & kValued              ? TileKind::values
                                          : TileKind::bits;
  }

  bool operator==(const Mask&) const = default;
};

}  // namespace cute_attn
