// How large a chunk may be, and the scratch memory that holds one.
#pragma once

#include "launch/scratch.h"
#include "unfused/params.h"

namespace cute_attn::unfused {

// The rounding of a longer chain of additions would show in the result.
constexpr int kLongestFp32Sum = 16384;

struct ChunkScratch {
  // These stay within the limit.
  Scratch<Magnitudes> magnitudes;
  Scratch<uint16_t> scores[2];
  Scratch<uint16_t> repacked[kUserRoles];  // An input that is read in place has none.
  Scratch<TileSum> tile_sums, row_sums;
  Scratch<float> row_factors, partial_out;
  // These go beyond it, and are no larger than the gradients in fp32.
  Scratch<float> partial_q, partial_k, partial_v;
};

struct Chunking {
  int heads, queries, keys;  // These are the sizes of the largest chunk.

  static Chunking make(const Problem& problem, const Tiling& tiling, bool backward, int64_t limit,
                       int blocks) {
    Chunking result{.heads = 1, .queries = problem.queries, .keys = problem.keys};
    auto fits = [&] {
      Arena arena;
      result.allocate_chunk(arena, problem, tiling, backward);
      const bool short_sums =
          tiling.parts == 1 || max(result.queries, result.keys) <= kLongestFp32Sum;
      return short_sums && arena.bytes() <= limit;
    };
    // Nearly square chunks leave every product enough tiles to fill the card. A forward would
    // rather cut its queries, which needs no partial sums.
    while (!fits() && (result.keys > tiling.keys || result.queries > tiling.queries)) {
      if (result.keys > tiling.keys &&
          (backward ? result.keys >= result.queries : result.keys > result.queries)) {
        result.keys = round_up(ceil_div(result.keys, 2), tiling.keys);
      } else {
        result.queries = round_up(ceil_div(result.queries, 2), tiling.queries);
      }
    }
    if (result.queries == problem.queries && result.keys == problem.keys) {
      const int all = problem.batch * problem.heads;
      int most = 1;
      for (int step = 1 << 30; step > 0; step /= 2) {
        result.heads = most + step;
        if (step <= all - most && fits()) most += step;
      }
      result.heads = heads_of_a_chunk(problem, tiling, backward, most, blocks);
    }
    return result;
  }

  int score_columns() const { return round_up(keys, 64); }

  // A chunk that does not start with a GQA group reaches into one more.
  int kv_heads(const Problem& problem) const {
    return min(heads, ceil_div(heads, problem.group) + 1);
  }

  ChunkScratch allocate(Arena& arena, const Problem& problem, const Tiling& tiling,
                        bool backward) const {
    ChunkScratch scratch = allocate_chunk(arena, problem, tiling, backward);
    if (backward && keys < problem.keys) {
      scratch.partial_q = arena.allocate<float>(int64_t{queries} * problem.dim);
    }
    if (backward && (queries < problem.queries || heads < problem.group)) {
      scratch.partial_k = arena.allocate<float>(int64_t{problem.keys} * problem.dim);
      scratch.partial_v = arena.allocate<float>(int64_t{problem.keys} * problem.dim_v);
    }
    return scratch;
  }

  int count(const Problem& problem) const {
    return ceil_div(problem.batch * problem.heads, heads) * ceil_div(problem.queries, queries) *
           ceil_div(problem.keys, keys);
  }

  // Keys vary fastest, then queries.
  template <class Visitor>
  void for_each(const Problem& problem, Visitor visit) const {
    const int all = problem.batch * problem.heads;
    for (int head = 0; head < all; head += heads) {
      for (int query = 0; query < problem.queries; query += queries) {
        for (int key = 0; key < problem.keys; key += keys) {
          visit(Chunk{{head, min(head + heads, all)},
                      {query, min(query + queries, problem.queries)},
                      {key, min(key + keys, problem.keys)}});
        }
      }
    }
  }

 private:
  // Prefers equal chunks of at most `most` heads, unless others fill the card's waves better.
  static int heads_of_a_chunk(const Problem& problem, const Tiling& tiling, bool backward, int most,
                              int blocks) {
    // dK and dV sum over a group, so a backward chunk has whole groups or a divisor of one.
    if (backward && most < problem.group) {
      while (problem.group % most != 0) --most;
      return most;
    }
    const int all = problem.batch * problem.heads, unit = backward ? int{problem.group} : 1;
    const int rows = ceil_div(problem.queries, tiling.queries);
    const int equal = unit * ceil_div(all / unit, ceil_div(all / unit, most / unit));
    const int filling = int64_t{most} * rows / blocks * blocks / rows / unit * unit;
    if (filling == 0 || problem.longest_band().is_uneven()) return equal;

    constexpr double kWavesPerChunk = 0.3;  // A chunk's launches cost as much as so many waves.
    const int64_t tiles = int64_t{rows} * ceil_div(problem.dim_v, tiling.columns);
    auto of_chunk = [&](int heads) {
      return (heads * tiles + blocks - 1) / blocks + kWavesPerChunk;
    };
    auto waves = [&](int heads) { return summed_over_tiles(all, heads, of_chunk); };
    return waves(filling) < waves(equal) ? filling : equal;
  }

  ChunkScratch allocate_chunk(Arena& arena, const Problem& problem, const Tiling& tiling,
                              bool backward) const {
    const int64_t rows = int64_t{heads} * queries, key_rows = int64_t{kv_heads(problem)} * keys;
    const int64_t score_values = tiling.parts * rows * score_columns(), forward = !backward;
    const int64_t query_copies = tiling.parts > 1 ? tiling.parts : 0;
    const int64_t key_copies = problem.is_cached() ? tiling.parts : query_copies;
    auto halves = [&](int64_t count) { return arena.allocate<uint16_t>(count); };
    return {.magnitudes = arena.allocate<Magnitudes>(tiling.parts > 1),
            .scores = {halves(score_values), halves(backward * score_values)},
            .repacked = {halves(query_copies * rows * problem.dim),
                         halves(key_copies * key_rows * problem.dim),
                         halves(backward * query_copies * rows * problem.dim_v),
                         halves(key_copies * key_rows * problem.dim_v)},
            .tile_sums = arena.allocate<TileSum>(forward * rows * ceil_div(keys, tiling.keys)),
            .row_sums = arena.allocate<TileSum>(forward * rows),
            .row_factors = arena.allocate<float>(forward * rows * 2),
            .partial_out =
                arena.allocate<float>(forward * (keys < problem.keys) * rows * problem.dim_v)};
  }
};

}  // namespace cute_attn::unfused
