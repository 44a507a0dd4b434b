// Runs before a decoding kernel whose sequences differ: cuts them into pieces by their real
// lengths, and lists those, longest first. One block does this. The others prefetch keys, and
// clear strays as in pack.cuh.
//
// Atomics decide only where a piece is listed. Where a sequence is cut depends on the lengths
// alone, so a call gives the same bits each time.
#pragma once

#include "attention/segment.h"
#include "passes/list_work.h"
#include "passes/pack.cuh"

namespace cute_attn::passes {

// The decoding kernel waits for each of this pass's instructions, and an estimate needs no exact
// division.
CUTE_DEVICE float ratio(float a, float b) { return __fdividef(a, b); }
CUTE_DEVICE float rounded_up(float a, float b) { return ceilf(ratio(a, b) - 1e-4f); }

// What it comes to if no piece has more than some number of steps.
struct Cutting {
  float work_tiles = 0, partial_rows = 0;
  float longest = 0, squares = 0;  // These are of the pieces' steps.

  CUTE_DEVICE void operator+=(const Cutting& other) {
    work_tiles += other.work_tiles, partial_rows += other.partial_rows;
    longest = fmaxf(longest, other.longest), squares += other.squares;
  }
};

class WorkLister {
  static constexpr int kWarps = kPackThreads / 32;
  static constexpr int kRanksOfAQueue = 64, kRanks = WorkQueues::kCount * kRanksOfAQueue;

 public:
  struct Shared {
    SequenceWork sequences[kSequencesInShared];
    float3 steps_of_warps[kWarps];
    float4 cuttings[kWarps][32];
    int rank_ends[kRanks];
    int partial_rows, split_queries;
  };

  CUTE_DEVICE WorkLister(const ListWorkParams& params, Shared& shared)
      : params_(params),
        problem_(params.pass.problem),
        limits_(params.limits),
        shared_(shared),
        sequences_(params.sequences ? params.sequences : shared.sequences) {}

  CUTE_DEVICE void run() {
    if (threadIdx.x < kRanks) shared_.rank_ends[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared_.partial_rows = shared_.split_queries = 0;
    const auto [of_products, of_memory, longest_whole] = measure_sequences();
    const auto [most_steps, longest] = best_cut(of_products + of_memory, longest_whole);
    place_sequences(most_steps, longest);
    if (threadIdx.x == kPackThreads - 1) open_queues(of_products, of_memory, longest);
    const int count = shared_.rank_ends[kRanks - 1];
    for (int index = threadIdx.x; index < count; index += kPackThreads) list_piece(index);
  }

 private:
  // Returns the steps of all the work in either queue, and those of the longest tile.
  CUTE_DEVICE float3 measure_sequences() {
    float3 own = {};
    for (int batch = threadIdx.x; batch < problem_.batch; batch += kPackThreads) {
      const Sequence sequence = problem_.decoded_sequence(batch);
      const Band& band = sequence.band;
      const GqaPacking gqa = packing_of(band.rows);
      auto steps_of = [&](int tile) {
        return band.tiles_seen_by(tile_range(tile, gqa.rows()), limits_.tile_keys).size();
      };
      const int first = steps_of(0), last = steps_of(gqa.query_tiles - 1);
      const SequenceWork work{
          sequence.queries, sequence.keys,        gqa,
          max(first, last), (first + last) / 2.f, band.tiles_seen_by({0, band.rows}, kSegmentKeys)};
      sequences_[batch] = work;
      (is_bound_by_memory(work) ? own.y : own.x) += work.mean_steps * gqa.tiles();
      own.z = fmaxf(own.z, work.steps);
    }
    shared_.steps_of_warps[warp_index()] = {lanes_sum<32>(own.x), lanes_sum<32>(own.y),
                                            lanes_max<32>(own.z)};
    __syncthreads();
    own = shared_.steps_of_warps[lane_index() % kWarps];
    return {lanes_sum<kWarps>(own.x), lanes_sum<kWarps>(own.y), lanes_max<kWarps>(own.z)};
  }

  CUTE_DEVICE GqaPacking packing_of(int queries) const {
    if (queries == 1) return params_.packing_of_one;
    if (queries == problem_.queries) return params_.packing_of_most;
    return GqaPacking::make(problem_, queries, limits_.tile_queries);
  }

  CUTE_DEVICE bool is_bound_by_memory(const SequenceWork& work) const {
    constexpr int kMostRows = 48;
    return int64_t{work.queries.length} * problem_.group <= kMostRows;
  }

  CUTE_DEVICE int splits_of(const SequenceWork& work, float most_steps) const {
    if (work.steps <= most_steps) return 1;
    return problem_.batch_invariant ? work.segments.size() : rounded_up(work.steps, most_steps);
  }

  // Each lane tries one limit on a piece's steps. Returns the best, and its longest piece.
  CUTE_DEVICE float2 best_cut(float all_steps, float longest_whole) {
    const ListCosts& costs = params_.costs;
    const float blocks = ratio(limits_.blocks, params_.list.kv_heads),
                share = ratio(all_steps, blocks);
    // Such short tiles even out uncut, and the search would take long, since there are many.
    if (longest_whole <= share / 2) return {kInfinity, longest_whole};
    // The limits fall from twice a block's share to an eighth. Lane 0 has none, and always fits.
    const float most_steps =
        lane_index() == 0
            ? kInfinity
            : ceilf(fmaxf(share, 2 * costs.work_tile) * fast_exp2(1.13f - 0.135f * lane_index()));
    Cutting cutting;
    CUTE_NO_UNROLL
    for (int batch = warp_index(); batch < problem_.batch; batch += kWarps) {
      const SequenceWork& work = sequences_[batch];
      const float splits = splits_of(work, most_steps), tiles = work.gqa.tiles();
      cutting += {tiles * splits, splits > 1 ? splits * work.queries.length * problem_.heads : 0,
                  rounded_up(work.steps, splits),
                  ratio(tiles * work.mean_steps * work.mean_steps, splits)};
    }
    shared_.cuttings[warp_index()][lane_index()] = {cutting.work_tiles, cutting.partial_rows,
                                                    cutting.longest, cutting.squares};
    __syncthreads();
    cutting = {};
    CUTE_NO_UNROLL
    for (int warp = 0; warp < min(kWarps, problem_.batch); ++warp) {
      const auto [work_tiles, partial_rows, longest, squares] =
          shared_.cuttings[warp][lane_index()];
      cutting += {work_tiles, partial_rows, longest, squares};
    }

    // Pieces come in whole waves at worst, and otherwise even out but for some straggling.
    const float longest = cutting.longest + costs.work_tile;
    const float in_waves = rounded_up(cutting.work_tiles, blocks) * longest;
    const float evened = share + costs.work_tile * ratio(cutting.work_tiles, blocks) +
                         costs.straggling * ratio(cutting.squares, fmaxf(all_steps, 1));
    const float time = fminf(in_waves, fmaxf(evened, longest)) +
                       costs.partial_row * ratio(cutting.partial_rows, limits_.blocks);
    const bool fits = lane_index() == 0 || (cutting.work_tiles <= limits_.work_tiles &&
                                            cutting.partial_rows <= limits_.partial_rows);
    const unsigned order = fits ? __float_as_uint(time) & ~31u | lane_index() : ~0u;
    const int best = __reduce_min_sync(kWholeWarp, order) % 32;
    return {__shfl_sync(kWholeWarp, most_steps, best),
            __shfl_sync(kWholeWarp, cutting.longest, best)};
  }

  // A counting sort, in which a sequence's pieces stay together, because they share keys in L2.
  CUTE_DEVICE void place_sequences(float most_steps, float longest) {
    auto add = [](int a, int b) { return a + b; };
    auto place = [&](int batch) {
      SequenceWork& work = sequences_[batch];
      const int splits = splits_of(work, most_steps), pieces = work.gqa.tiles() * splits;
      const int length =
          (kRanksOfAQueue - 1) * fminf(ratio(work.steps, splits * fmaxf(longest, 1)), 1);
      work.splits = splits;
      work.rank = (1 + is_bound_by_memory(work)) * kRanksOfAQueue - 1 - length;
      work.place = atomicAdd(&shared_.rank_ends[work.rank], pieces);
      if (splits > 1) {
        const int queries = work.queries.length;
        work.first_partial = atomicAdd(&shared_.partial_rows, splits * problem_.heads * queries);
        work.first_split_query = atomicAdd(&shared_.split_queries, queries);
      }
      return pieces;
    };
    scan(problem_.batch, place, add, [&](int batch, int end) { sequences_[batch].end = end; });
    scan(
        kRanks, [&](int rank) { return shared_.rank_ends[rank]; }, add,
        [&](int rank, int end) { shared_.rank_ends[rank] = end; });
  }

  CUTE_DEVICE void open_queues(float of_products, float of_memory, float longest) const {
    const int kv_heads = params_.list.kv_heads,
              first_size = shared_.rank_ends[kRanksOfAQueue - 1] * kv_heads;
    const float blocks = limits_.blocks,
                share = ratio((of_products + of_memory) * kv_heads, blocks);
    of_memory *= params_.costs.memory_queue_share;
    const float by_work = blocks * ratio(of_products, fmaxf(of_products + of_memory, 1));
    // The longest pieces must not need a further wave for want of the other queue's blocks.
    const float waves = floorf(ratio(1.1f * share, fmaxf(longest, 1)));
    const float by_waves =
        rounded_up(shared_.rank_ends[kRanksOfAQueue / 4] * kv_heads, fmaxf(waves, 1));
    const int first_blocks = fminf(fmaxf(by_work, by_waves), blocks);
    const int size = shared_.rank_ends[kRanks - 1] * kv_heads, second_size = size - first_size;
    const bool deals = size <= limits_.blocks;
    *params_.list.queues = {.sizes = {first_size, second_size},
                            .first_blocks = first_blocks,
                            .dealt = {deals * min(first_size, first_blocks),
                                      deals * min(second_size, limits_.blocks - first_blocks)},
                            .drawn = {},
                            .split_queries = shared_.split_queries};
  }

  CUTE_DEVICE void list_piece(int index) const {
    const int batch =
        first_where({0, problem_.batch}, [&](int i) { return sequences_[i].end > index; });
    const SequenceWork& of = sequences_[batch];
    const GqaPacking& gqa = of.gqa;
    const unsigned piece = index - (of.end - gqa.tiles() * of.splits);
    const int split = piece / gqa.tiles(), tile = piece - split * gqa.tiles();
    const int from_last = tile_of(tile, gqa.packs), pack = tile - from_last * gqa.packs;
    DecodeWork work =
        DecodeWork::whole(problem_, problem_.sequence(batch, of.queries, of.keys), gqa, pack,
                          gqa.query_tiles - 1 - from_last, limits_.tile_keys);
    if (of.splits > 1) {
      work.first_partial = of.first_partial + split * problem_.heads * of.queries.length;
      if (problem_.batch_invariant) {
        const Range segment =
            tile_range(of.segments.end - 1 - split, tile_of(kSegmentKeys, limits_.tile_keys));
        const int begin = max(work.tiles.begin, segment.begin),
                  end = min(work.tiles.end, segment.end);
        work.tiles = begin < end ? Range{begin, end} : Range{0, 0};
      } else {
        work.tiles = even_split(work.tiles, split, of.splits);
        work.takes_sinks = split == 0;
      }
      const int end = min(work.first_query + gqa.rows(), of.queries.length);
      CUTE_NO_UNROLL
      for (int query = work.first_query + split; query < end && pack == 0; query += of.splits) {
        params_.list.split_queries[of.first_split_query + query] = {batch, of.queries, query,
                                                                    of.first_partial, of.splits};
      }
    }
    params_.list.work[(of.rank > 0 ? shared_.rank_ends[of.rank - 1] : 0) + of.place + piece] = work;
  }

  const ListWorkParams& params_;
  const Problem& problem_;
  const ListLimits& limits_;
  Shared& shared_;
  SequenceWork* sequences_;
};

CUTE_DEVICE void prefetch_key(const ListWorkParams& params) {
  constexpr int kLineBytes = 128;
  const Problem& problem = params.pass.problem;
  int batch = (blockIdx.x - 1) * kPackThreads + threadIdx.x;
  if (batch >= params.prefetch.threads) return;
  const int head = params.list.kv_heads.divmod(batch), back = params.prefetch.keys.divmod(batch);
  const int key = problem.key_lengths.span(batch, problem.keys).length - 1 - back;
  if (key < 0) return;
  CUTE_NO_UNROLL
  for (const auto& [operand, bytes] : params.prefetch.sides) {
    const char* row = problem.key_lengths.row<char>(operand, batch, head, key);
    CUTE_NO_UNROLL
    for (int i = 0; row && i < bytes; i += kLineBytes) prefetch_to_l2(row + i);
  }
}

CUTE_DEVICE void list_work(const ListWorkParams& params) {
  __shared__ WorkLister::Shared shared;
  if (blockIdx.x > 0) {
    prefetch_key(params);
    if (params.pass.problem.is_packed()) clear_strays(params);
    return;
  }
  const Problem& problem = params.pass.problem;
  if (problem.is_cached())
    prefetch_to_l1(problem.key_lengths.counts + min(threadIdx.x, problem.batch - 1));
  make_offsets_safe(params);
  WorkLister(params, shared).run();
}

}  // namespace cute_attn::passes
