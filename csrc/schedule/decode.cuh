// What all decoding kernels do alike: how they find work, turn products into scores, and store.
#pragma once

#include "attention/quantized_softmax.cuh"
#include "attention/score.cuh"
#include "attention/segment_sum.cuh"
#include "schedule/decode_tile.h"

namespace cute_attn {

// These return an index for DecodeParams::work_at, or -1 if the list has no work left.
CUTE_DEVICE int draw_from(WorkQueues& queues) {
  int queue = int(blockIdx.x) >= queues.first_blocks;
  CUTE_NO_UNROLL
  for (int tries = 0; tries < WorkQueues::kCount; ++tries, queue ^= 1) {
    const int dealt = queues.dealt[queue], size = queues.sizes[queue];
    const int index = dealt < size ? dealt + atomicAdd(&queues.drawn[queue], 1) : size;
    if (index < size) return queue * queues.sizes[0] + index;
  }
  return -1;
}

// A block that is dealt no work tile gets -1, and must draw.
CUTE_DEVICE int dealt_from(const WorkQueues& queues) {
  const int block = blockIdx.x, index = block - queues.first_blocks;
  if (index < 0) return block < queues.dealt[0] ? block : -1;
  return index < queues.dealt[1] ? queues.sizes[0] + index : -1;
}

// A whole block calls run(work) for each of its work tiles. Without a list it has one. `mailbox`
// is a word of shared memory that holds nothing between work tiles. Without a list,
// `blocks_of_a_tile` neighbours get the same.
template <auto kConfig, class Run>
CUTE_DEVICE void for_each_decode_work(const DecodeParams& params, void* mailbox, Run run,
                                      unsigned blocks_of_a_tile = 1) {
  WorkQueues* queues = params.list.queues;
  int index = queues ? dealt_from(*queues) : blockIdx.x / blocks_of_a_tile;
  CUTE_NO_UNROLL
  do {
    if (index >= 0) run(params.work_at(index, kConfig.keys));
    if (!queues) return;
    if (threadIdx.x == 0) index = draw_from(*queues);
    if constexpr (kConfig.spec().threads > 32) {
      __syncthreads();
      if (threadIdx.x == 0) *static_cast<int*>(mailbox) = index;
      __syncthreads();
      index = *static_cast<int*>(mailbox);
      __syncthreads();
    }
    index = uniform(index);
  } while (index >= 0);
}

// A warp's scores under GQA packing, whose rows are numbered as if the warp held one head.
template <class Scores>
struct PackedScores : Scores {
  static_assert(Scores::kRows == 2, "a warp has 16 rows");
  int step;  // It is 0 if a thread's two rows are the same query of two heads.

  CUTE_DEVICE PackedScores(const Scores& scores, int rows)
      : Scores(scores), step(Scores::row_offset(1) & (rows - 1)) {
    this->first_row &= -GqaPacking::kWarpRows | (rows - 1);
  }

  CUTE_DEVICE int row_offset(int r) const { return r * step; }
  CUTE_DEVICE int row(int r) const { return this->first_row + row_offset(r); }
};

// The ScoreRule of one warp, with the options of a cache. `tile` is seen from the warp's first row.
template <class Element, auto kConfig, bool kGeneral>
class DecodeRule : public ScoreRule<Element, kGeneral, false, kConfig.spec().mask> {
  using Base = ScoreRule<Element, kGeneral, false, kConfig.spec().mask>;

 public:
  CUTE_DEVICE DecodeRule(const Problem& problem, const DecodeTile<kConfig, kGeneral>& tile,
                         int first_row)
      : Base(problem, tile.sequence.band, queries(tile, first_row), kConfig.keys),
        problem_(problem),
        sequence_(tile.sequence),
        rows_(1 << tile.work.log_rows),
        descale_(problem.cache.key_descale.at(tile.work.batch, tile.work.kv_head)) {}

  template <class Scores, class MaskTile = NoMaskTile>
  [[nodiscard]] CUTE_DEVICE float apply(const Scores& scores, const TileCoord& coord,
                                        MaskTile mask_tile = {}) const {
    if constexpr (kConfig.spec().is_8bit()) {
      // Beside products this quick, a further multiplication for each score would show. But the
      // softmax can apply only a positive scale.
      const float scale = problem_.scale * descale_;
      const bool is_positive = scale >= 0x1p-120f;
      if (!is_positive) scores.scale(scale);
      this->hide(PackedScores<Scores>(scores, rows_), coord);
      return is_positive ? scale : 1;
    }
    if (problem_.cache.key_descale.data) scores.scale(descale_);
    const PackedScores<Scores> packed(scores, rows_);
    const float scale = Base::apply(packed, coord, mask_tile);
    const Band& band = sequence_.band;
    if (kGeneral && problem_.cache.drafts.data &&
        coord.first_key + kConfig.keys > band.columns - band.rows) {
      mask_drafts(packed, problem_.cache.drafts, sequence_, coord);
    }
    return scale;
  }

  // Returns what a normalised output is multiplied by.
  CUTE_DEVICE static float gain(const Problem& problem, const DecodeWork& work) {
    return (kGeneral ? problem.dropout.gain : 1) *
           problem.cache.value_descale.at(work.batch, work.kv_head);
  }

 private:
  CUTE_DEVICE static Range queries(const DecodeTile<kConfig, kGeneral>& tile, int first_row) {
    const int first = tile.first_query + first_row;
    return tile.sequence.band.clipped({first, first + GqaPacking::kWarpRows});
  }

  const Problem& problem_;
  Sequence sequence_;
  int rows_;
  float descale_;
};

// Stores the LSE of a tile's row where `stores_lse`, and calls store(start of the row's output).
// Under split-KV both are partial results, for the combine pass.
template <class Element, class Tile, class Store>
CUTE_DEVICE void store_decoded_row(const DecodeParams& params, const Tile& tile, int row,
                                   bool stores_lse, SplitLse lse, Store store) {
  const Problem& problem = params.problem;
  const DecodeWork& work = tile.work;
  const int query = tile.first_query + row;
  if (work.is_split()) {
    const int64_t index = work.first_partial + tile.head * work.queries.length + query;
    if (stores_lse) params.partials.lse[index] = lse;
    store(params.partials.out + index * problem.dim_v);
  } else {
    if (params.lse && stores_lse)
      params.lse[problem.first_query_index(tile.sequence, tile.head) + query] = lse;
    store(tile.template query_row<Element>(params.out, row));
  }
}

// `output` has been normalised.
template <class Element, class Tile, class Lses, class Output>
CUTE_DEVICE void decode_epilogue(const DecodeParams& params, const DecodeWork& work,
                                 const Lses& lses, const Output& output) {
  CUTE_UNROLL
  for (int r = 0; r < Output::kRows; ++r) {
    const Tile tile(params, work, output.row(r));
    if (output.row(r) >= tile.live_rows()) continue;
    auto store = [&](auto* row) {
      using Value = std::remove_pointer_t<decltype(row)>;
      struct alignas(2 * sizeof(Value)) Pair {
        Value values[2];
      };
      CUTE_UNROLL
      for (int c = 0; c < Output::kColumns; c += 2) {
        const Pair pair{Value(output(r, c)), Value(output(r, c + 1))};
        if (output.column(c) < params.problem.dim_v)
          *reinterpret_cast<Pair*>(row + output.column(c)) = pair;
      }
    };
    store_decoded_row<Element>(params, tile, output.row(r), output.column(0) == 0, lses.lse(r),
                               store);
  }
}

// The softmax of a warp's rows over one work tile. It has segments if the problem is
// batch-invariant, and also where they keep an FP8 accumulator's sums short; see promotion.cuh.
// `tile` is seen from the warp's first row.
template <auto kConfig, bool kGeneral, int kThreads>
class DecodeSoftmax {
  using Tile = DecodeTile<kConfig, kGeneral>;
  static constexpr bool kFp8 = kConfig.spec().is_8bit();

 public:
  using Running =
      conditional_t<kFp8, QuantizedSoftmax<2, kExactFp8Weights>, OnlineSoftmax<2, true>>;

  Running running;

  template <class Output>
  CUTE_DEVICE DecodeSoftmax(const DecodeParams& params, const Tile& tile, const Output& output)
      : problem_(params.problem), segments_({params.segment_sums}) {
    if constexpr (!kFp8) {
      if (problem_.sinks && tile.work.takes_sinks) running.add_sink(sinks(tile, output));
    }
  }

  // Returns the first tile of keys in this one's segment.
  CUTE_DEVICE int segment_begin(Visit visit) const {
    return kFp8 || problem_.batch_invariant ? first_tile_of_segment(visit.tile, kConfig.keys) : 0;
  }

  // Returns the softmax of the segment that this closes.
  CUTE_DEVICE Running restart() {
    const Running closed = running;
    running = {};
    return closed;
  }

  // `closed` is the softmax of the segment that `output` holds. A warp without queries has nothing
  // to keep.
  template <class Output>
  CUTE_DEVICE void add_segment(const Running& closed, const Tile& tile, const Output& output) {
    if (any_lane(output.row(0) < tile.live_rows()))
      segments_.add(closed, output, gain(tile), sinks(tile, output));
  }

  // Normalises the output. The combine pass adds the sinks of batch-invariant splits.
  template <class Output>
  CUTE_DEVICE RowLses<2> finish(const Tile& tile, const Output& output) {
    const bool adds_sinks = problem_.batch_invariant && problem_.sinks && !tile.work.is_split();
    return segments_.finish(running, output, gain(tile), adds_sinks, sinks(tile, output));
  }

 private:
  CUTE_DEVICE float gain(const Tile& tile) const {
    return DecodeRule<fp16, kConfig, kGeneral>::gain(problem_, tile.work);
  }

  template <class Output>
  CUTE_DEVICE auto sinks(const Tile& tile, const Output& output) const {
    return [&](int r) { return tile.sink(problem_, output.row(r)); };
  }

  const Problem& problem_;
  SegmentSum<GlobalSums<kThreads>, Running> segments_;
};

}  // namespace cute_attn
