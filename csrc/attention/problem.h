// What a call computes, apart from where Q, K and V are.
#pragma once

#include "attention/band.h"
#include "attention/cache_options.h"
#include "attention/lengths.h"
#include "attention/mask.h"
#include "attention/score_options.h"
#include "tile/dtype.h"

namespace cute_attn {

// One batch entry: where its rows are in the tensors, and which keys its queries see.
struct Sequence {
  int batch;
  Span queries, keys;
  Band band;
  bool is_packed;

  CUTE_ATTN_HOST_DEVICE constexpr int first_token() const { return queries.entry - queries.length; }
  CUTE_ATTN_HOST_DEVICE constexpr Sequence transposed() const {
    return {batch, keys, queries, band.transposed(), is_packed};
  }
};

struct Dropout {
  // The seed is on the device, so that a replayed CUDA graph draws anew.
  const uint64_t* seed = nullptr;
  uint32_t threshold = 0;  // A weight is dropped if its 16 random bits are less.
  float gain = 1;          // The weights that are kept are multiplied by this.

  static constexpr Dropout make(const uint64_t* seed, double p) {
    return {seed, uint32_t(min(int(p * 65536 + 0.5), 65535)), p < 1 ? float(1 / (1 - p)) : 0};
  }

  bool operator==(const Dropout&) const = default;
};

struct Problem {
  Dtypes dtypes;
  int batch;
  FastDivmod heads;
  FastDivmod group;   // The GQA group: query heads per K/V head.
  int queries, keys;  // These are the longest sequence's, or a cache's capacity.
  int dim, dim_v;     // Both are multiples of 8.
  float scale;
  Window window;

  // Most plain variants are compiled without the mask, dropout, softcap and ALiBi.
  Mask mask = {};
  Dropout dropout = {};
  Softcap softcap = {};
  Alibi alibi = {};
  const float* sinks = nullptr;  // (heads)
  bool deterministic = false;
  bool has_grad_lse = false;
  // A plain backward's LSE is surely over these keys alone. Ring attention's is over more.
  bool has_own_lse = false;
  bool batch_invariant = false;  // See segment.h.
  bool value_is_in_key = false;  // V is a view of K's first columns, as in MLA.
  bool is_second_order = false;  // A tangent kernel also computes the tangents of the gradients.
  Lengths query_lengths = {}, key_lengths = {};
  // A launch that stands by for another computes only the heads on which that one has given up:
  // so many of the last ones, counted through the batch, and whole GQA groups.
  const int* heads_left = nullptr;
  CacheOptions cache = {};

  CUTE_ATTN_HOST_DEVICE constexpr bool is_done(int batch_index, int head) const {
    return heads_left && flat_head(batch - batch_index, -head) > *heads_left;
  }

  CUTE_ATTN_HOST_DEVICE constexpr int kv_head(int head) const { return group.quotient(head); }
  CUTE_ATTN_HOST_DEVICE constexpr int kv_heads() const { return kv_head(heads); }

  CUTE_ATTN_HOST_DEVICE constexpr bool is_packed() const { return query_lengths.starts; }
  CUTE_ATTN_HOST_DEVICE constexpr bool is_cached() const { return key_lengths.counts; }

  constexpr bool is_dense() const { return !is_packed() && !is_cached(); }

  // Returns whether it has a cache that only a decoding kernel can read.
  constexpr bool needs_decoding() const {
    return is_cached() && (is_packed() || dtypes.has_fp8_cache() || cache.key_descale.data ||
                           cache.value_descale.data || cache.left_padding);
  }

  CUTE_ATTN_HOST_DEVICE constexpr Band longest_band() const {
    return Band::of(queries, keys, window);
  }

  // Unless kRagged, the lengths on the device are ignored.
  template <bool kRagged = true>
  CUTE_ATTN_HOST_DEVICE constexpr Sequence sequence(int index) const {
    const Span q = kRagged ? query_lengths.span(index, queries) : Span{index, 0, queries};
    const Span k = kRagged ? key_lengths.span(index, keys) : Span{index, 0, keys};
    return {index, q, k, Band::of(q.length, k.length, window), kRagged && is_packed()};
  }

  CUTE_ATTN_HOST_DEVICE constexpr Sequence sequence(int index, Span q, Span k) const {
    return {index, q, k, Band::of(q.length, k.length, window), is_packed()};
  }

  // This also applies the options of a cache.
  CUTE_ATTN_HOST_DEVICE constexpr Sequence decoded_sequence(int index) const {
    const Span q = query_lengths.span(index, queries);
    Span k = key_lengths.span(index, keys);
    if (cache.appends_queries) k.length = min(k.length + q.length, keys);
    if (cache.left_padding) {
      k.first_row = min(max(cache.left_padding[index], 0), k.length);
      k.length -= k.first_row;
    }
    return sequence(index, q, k);
  }

  CUTE_ATTN_HOST_DEVICE constexpr int64_t flat_head(int batch_index, int head) const {
    return int64_t{batch_index} * heads + head;
  }

  // Arrays with a value for each query are (batch, head, query), or (head, token) if packed.
  CUTE_ATTN_HOST_DEVICE constexpr int64_t first_query_index(const Sequence& of, int head) const {
    return of.is_packed ? int64_t{head} * query_lengths.tokens + of.first_token()
                        : flat_head(of.batch, head) * queries;
  }
  CUTE_ATTN_HOST_DEVICE constexpr int64_t query_count() const {
    return heads * (is_packed() ? query_lengths.tokens : int64_t{batch} * queries);
  }

  // The softmax applies the scale at no cost, unless it would reorder the scores. A tile in which a
  // float mask is not all 0 gets scaled scores, so under batch invariance all tiles must.
  CUTE_ATTN_HOST_DEVICE constexpr bool softmax_can_scale() const {
    return scale > 0 && !(batch_invariant && mask.is_additive());
  }

  // A transform has to see scaled scores.
  CUTE_ATTN_HOST_DEVICE constexpr bool scales_early() const {
    return !softmax_can_scale() || softcap.is_on() || alibi.is_on();
  }

  // Whether a transform's derivative separates the gradient of an additive mask from that of the
  // scaled products.
  constexpr bool has_score_derivative() const { return softcap.is_on(); }

  // Returns whether an option treats the scores of two heads differently.
  constexpr bool tells_heads_apart() const {
    return mask.heads > 1 || mask.bits.heads > 1 || alibi.is_on() || dropout.seed;
  }

  // Returns whether a plain variant that takes these can compute the scores.
  constexpr bool is_plain_with(PlainMask plain, PlainTransform transform, bool drops) const {
    return softmax_can_scale() && (dropout.seed != nullptr) == drops && !cache.drafts.data &&
           mask.is(plain) && softcap.is_on() == (transform == PlainTransform::softcap) &&
           alibi.is_on() == (transform == PlainTransform::alibi);
  }

  // Returns the sizes of a problem whose queries are this one's keys.
  constexpr Problem transposed() const {
    return {.dtypes = dtypes,
            .batch = batch,
            .heads = kv_heads(),
            .queries = keys,
            .keys = queries,
            .query_lengths = key_lengths,
            .key_lengths = query_lengths};
  }

  // Returns the same problem with each address replaced by one that says only "present".
  Problem without_addresses() const {
    Problem bare = *this;
    auto blank = [](auto*&... pointers) {
      ((pointers = reinterpret_cast<decltype(+pointers)>(uintptr_t{pointers ? 256u : 0})), ...);
    };
    blank(bare.mask.data, bare.dropout.seed, bare.alibi.slopes, bare.sinks,
          bare.query_lengths.starts, bare.key_lengths.starts, bare.key_lengths.counts,
          bare.key_lengths.pages, bare.cache.left_padding, bare.cache.key_descale.data,
          bare.cache.value_descale.data, bare.cache.drafts.data, bare.mask.bits.blocks,
          bare.mask.bits.patterns, bare.mask.cells);
    // The count changes from mask to mask, and a plan asks only whether there are partial blocks.
    bare.mask.bits.pattern_count = min(mask.bits.pattern_count, MaskBits::kFirstPartialPattern + 1);
    return bare;
  }

  bool operator==(const Problem&) const = default;
};

}  // namespace cute_attn
