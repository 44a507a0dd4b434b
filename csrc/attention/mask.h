// The user's mask, and the summary of it that lets kernels skip tiles.
//
// The summarize pass packs the mask into bits, and notes what each cell of 32 queries x 16 keys
// contains. From the cells, a second pass builds a SkipList for a kernel's own tile size. Bits,
// cells and lists all broadcast as the mask does.
//
// A SparseMask takes the summary's place. A dense mask beside it is a bias, which is not
// summarised.
#pragma once

#include "attention/sparse_mask.h"

namespace cute_attn {

// What a kernel must do about the mask in one tile: nothing, hide scores by the summary's bits, add
// the mask's values, or apply a key mask. A SparseMask applies to every tile that is not open.
enum class TileKind { open, bits, values, keys };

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
  uint16_t* bits;               // (plane, cell column, query); set where a key is visible.
  uint8_t* cells;               // (plane, cell row, cell column); MaskFlags.

  SparseMask sparse = {};

  CUTE_ATTN_HOST_DEVICE constexpr bool is_sparse() const { return kSparseKernels && sparse.blocks; }
  constexpr bool exists() const { return type != Type::none || is_sparse(); }

  constexpr void size_summary(int queries, int keys) {
    cell_rows = query_stride ? ceil_div(queries, kCellQueries) : 1;
    cell_columns = key_stride ? ceil_div(keys, kCellKeys) : 1;
  }

  // Each plane has a summary and a skip list of its own.
  CUTE_ATTN_HOST_DEVICE constexpr int plane_heads() const {
    return is_sparse() ? sparse.heads : heads;
  }
  CUTE_ATTN_HOST_DEVICE constexpr int64_t planes() const {
    return int64_t{is_sparse() ? sparse.batches : batches} * plane_heads();
  }
  constexpr bool skips_by_query() const {
    return is_sparse() ? sparse.row_blocks > 1 : query_stride;
  }
  constexpr bool skips_by_key() const { return is_sparse() ? sparse.key_blocks > 1 : key_stride; }

  CUTE_ATTN_HOST_DEVICE constexpr int padded_queries() const { return cell_rows * kCellQueries; }
  CUTE_ATTN_HOST_DEVICE constexpr int64_t cell_count() const {
    return planes() * cell_rows * cell_columns;
  }

  // The last tile of the last plane may overhang by up to 256 queries and keys.
  constexpr int64_t word_count() const {
    return cell_count() * kCellQueries + int64_t{256 / kCellKeys} * padded_queries() + 256;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int64_t plane(int batch, int head) const {
    if (is_sparse()) return sparse.plane(batch, head);
    return int64_t{batches > 1 ? repeat.quotient(batch) : 0} * heads + (heads > 1 ? head : 0);
  }

  CUTE_ATTN_HOST_DEVICE constexpr int64_t offset(int batch, int head, int query, int key) const {
    return repeat.quotient(batch) * batch_stride + head * head_stride + query * query_stride +
           key * key_stride;
  }

  CUTE_ATTN_HOST_DEVICE constexpr bool is_summarized() const { return cells || is_sparse(); }

  // Returns whether the summary shows these keys to be hidden from a query's whole cell or block.
  CUTE_ATTN_HOST_DEVICE constexpr bool hides(int64_t plane, int query, Range keys) const {
    if (is_sparse()) return !(sparse.flags(plane, {query, query + 1}, keys) & kVisible);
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
