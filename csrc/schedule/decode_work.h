// The work tile of a decoding kernel: GQA-packed queries, and some or all of their keys.
//
// Where all sequences are alike, a block derives its work from an index. Otherwise the list_work
// pass, which sees the real lengths, cuts each sequence as it needs and lists the pieces.
#pragma once

#include "attention/call.h"
#include "schedule/gqa_packing.h"
#include "schedule/schedule.h"
#include "schedule/skip_list.h"

namespace cute_attn {

struct alignas(16) DecodeWork {
  int batch;  // It is negative after the last work tile.
  Span queries, keys;
  int kv_head, head, heads;  // The tile holds `heads` query heads, from `head` on.
  int first_query, log_rows;
  Range tiles;        // These are the tiles of keys.
  int first_partial;  // It is the row of Partials for head 0's query 0, or -1 if there is no split.
  bool takes_sinks;   // Only one split may count them.
  bool is_read_once;  // No other work tile reads these keys.

  // Returns the work on all the keys that one tile of a sequence sees.
  CUTE_ATTN_HOST_DEVICE static constexpr DecodeWork whole(const Problem& problem,
                                                          const Sequence& sequence,
                                                          const GqaPacking& gqa, int pack,
                                                          int query_tile, int tile_keys) {
    return {.batch = sequence.batch,
            .queries = sequence.queries,
            .keys = sequence.keys,
            .head = pack * gqa.heads,
            .heads = min(gqa.heads, problem.group - pack * gqa.heads),
            .first_query = query_tile * gqa.rows(),
            .log_rows = gqa.log_rows,
            .tiles = sequence.band.tiles_seen_by(tile_range(query_tile, gqa.rows()), tile_keys),
            .first_partial = -1,
            .takes_sinks = !problem.batch_invariant,
            .is_read_once = gqa.tiles() == 1};
  }

  // All K/V heads are cut alike, so work is described for the first, and then moved to its own.
  CUTE_ATTN_HOST_DEVICE constexpr DecodeWork for_kv_head(const Problem& problem, int index) const {
    DecodeWork work = *this;
    work.kv_head = index, work.head += index * problem.group;
    return work;
  }

  CUTE_ATTN_HOST_DEVICE constexpr bool is_end() const { return batch < 0; }
  CUTE_ATTN_HOST_DEVICE constexpr bool is_split() const { return first_partial >= 0; }
};

// The normalised results of the splits of the keys, which the combine pass merges. A sequence has
// (split, head, query) rows of them; without a list, all sequences have (split, batch, head,
// query).
struct Partials {
  float* out;  // A row has dim_v columns.
  SplitLse* lse;
};

// A query whose keys the list has split.
struct alignas(16) SplitQuery {
  int batch;
  Span queries;
  int query;
  int first_partial, splits;
};

// Work that is bound by the tensor cores and work that is bound by memory have a queue each. Every
// block draws from its own queue first, so that both kinds run at the same time.
struct WorkQueues {
  static constexpr int kCount = 2, kOfProducts = 0, kOfMemory = 1;

  int sizes[kCount];  // They count each K/V head.
  int first_blocks;   // So many blocks own the first queue.
  // So many blocks start on the work tile of their place in the queue, which saves them an atomic.
  // That is only for a single wave, because a block whose SM is held up would delay its tile.
  int dealt[kCount];
  int drawn[kCount];
  int split_queries;
};

struct WorkList {
  WorkQueues* queues = nullptr;  // It is null if there is no list.
  DecodeWork* work;              // One queue follows the other. Longer work comes first.
  SplitQuery* split_queries;
  FastDivmod kv_heads;
};

struct DecodeParams : ForwardCall {
  WorkList list;
  Partials partials;
  float* segment_sums;  // See GlobalSums.
  SkipList key_skip_list;
  // These apply without a list.
  Schedule schedule;
  GqaPacking gqa;
  FastDivmod packs, splits;

  // Returns the parameters of a dense call, in a form from which the compiler sees that they are.
  // Even an absent option costs a short call a branch, and often a miss in the cache of constants.
  CUTE_ATTN_HOST_DEVICE constexpr DecodeParams as_dense() const {
    DecodeParams dense = *this;
    dense.problem.query_lengths = dense.problem.key_lengths = {};
    dense.problem.cache = {};
    dense.list.queues = nullptr;
    return dense;
  }

  CUTE_ATTN_HOST_DEVICE constexpr DecodeWork work_at(int index, int tile_keys) const {
    if (list.queues) {
      const int kv_head = list.kv_heads.divmod(index);
      return list.work[index].for_kv_head(problem, kv_head);
    }
    auto [batch, kv_head, tile] = schedule.at(index);
    const int pack = packs.divmod(kv_head), split = splits.divmod(tile);
    DecodeWork work =
        DecodeWork::whole(problem, problem.decoded_sequence(batch), gqa, pack, tile, tile_keys);
    work.tiles = even_split(work.tiles, split, splits);
    work.takes_sinks = split == 0;
    if (partials.out)
      work.first_partial = (split * problem.batch + batch) * problem.heads * problem.queries;
    return work.for_kv_head(problem, kv_head);
  }
};

}  // namespace cute_attn
