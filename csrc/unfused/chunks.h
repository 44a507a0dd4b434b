// How large a chunk may be, and the scratch memory that holds one.
#pragma once

#include "tile/arena.h"
#include "unfused/params.h"

namespace cute_attn::unfused {

constexpr int64_t kScratchLimit = int64_t{512} << 20;
// The rounding of a longer chain of additions would show in the result.
constexpr int kLongestFp32Sum = 16384;

struct Chunking {
  int heads, queries, keys;  // These are the sizes of the largest chunk.
  int kv_heads;

  // Within the limit.
  uint16_t* scores[2];
  uint16_t* repacked[kUserRoles];  // Null for those that are read in place.
  Magnitudes* magnitudes;
  TileSum *tile_sums, *row_sums;
  float *row_factors, *partial_out;
  // Beyond it, and no larger than the gradients in fp32.
  float *partial_q, *partial_k, *partial_v;

  static Chunking make(const Problem& problem, const Geometry& geometry, bool backward,
                       int64_t limit, int blocks) {
    Chunking result{.heads = 1, .queries = problem.queries, .keys = problem.keys};
    auto fits = [&] {
      Arena arena(nullptr);
      result.place_chunk(arena, problem, geometry, backward);
      const bool short_sums =
          geometry.parts == 1 || max(result.queries, result.keys) <= kLongestFp32Sum;
      return short_sums && arena.bytes() <= limit;
    };
    // Nearly square chunks leave every product enough tiles to fill the card.
    while (!fits() && (result.keys > geometry.keys || result.queries > geometry.queries)) {
      if (result.keys > geometry.keys && result.keys >= result.queries) {
        result.keys = round_up(ceil_div(result.keys, 2), geometry.keys);
      } else {
        result.queries = round_up(ceil_div(result.queries, 2), geometry.queries);
      }
    }
    if (result.queries == problem.queries && result.keys == problem.keys) {
      const int all = problem.batch * problem.heads;
      int most = 1;
      for (int step = 1 << 30; step > 0; step /= 2) {
        result.heads = most + step;
        if (step <= all - most && fits()) most += step;
      }
      result.heads = heads_of_a_chunk(problem, geometry, backward, most, blocks);
    }
    return result;
  }

  int score_columns() const { return round_up(keys, 64); }

  void place(Arena& arena, const Problem& problem, const Geometry& geometry, bool backward) {
    place_chunk(arena, problem, geometry, backward);
    const bool splits_keys = backward && keys < problem.keys;
    const bool splits_group = backward && (queries < problem.queries || heads < problem.group);
    arena.place(partial_q, splits_keys * int64_t{queries} * problem.dim);
    arena.place(partial_k, splits_group * int64_t{problem.keys} * problem.dim);
    arena.place(partial_v, splits_group * int64_t{problem.keys} * problem.dim_v);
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
  static int heads_of_a_chunk(const Problem& problem, const Geometry& geometry, bool backward,
                              int most, int blocks) {
    // dK and dV sum over a group, so a backward chunk has whole groups or a divisor of one.
    if (backward && most < problem.group) {
      while (problem.group % most != 0) --most;
      return most;
    }
    const int all = problem.batch * problem.heads, unit = backward ? int{problem.group} : 1;
    const int rows = ceil_div(problem.queries, geometry.queries);
    const int equal = unit * ceil_div(all / unit, ceil_div(all / unit, most / unit));
    const int filling = int64_t{most} * rows / blocks * blocks / rows / unit * unit;
    if (filling == 0 || problem.longest_band().is_uneven()) return equal;

    constexpr double kWavesPerChunk = 0.3;  // A chunk's launches cost as much as so many waves.
    const int64_t tiles = int64_t{rows} * ceil_div(problem.dim_v, geometry.columns);
    auto of_chunk = [&](int heads) {
      return (heads * tiles + blocks - 1) / blocks + kWavesPerChunk;
    };
    auto waves = [&](int heads) { return summed_over_tiles(all, heads, of_chunk); };
    return waves(filling) < waves(equal) ? filling : equal;
  }

  void place_chunk(Arena& arena, const Problem& problem, const Geometry& geometry, bool backward) {
    kv_heads = min(heads, ceil_div(heads, problem.group) + 1);
    const int64_t rows = int64_t{heads} * queries, key_rows = int64_t{kv_heads} * keys;
    const int64_t split = geometry.parts > 1 ? geometry.parts : 0, forward = !backward;
    const int64_t key_copies = problem.is_cached() ? geometry.parts : split;
    arena.place(magnitudes, split > 0);
    arena.place(scores[0], geometry.parts * rows * score_columns());
    arena.place(scores[1], geometry.parts * rows * score_columns() * backward);
    arena.place(repacked[0], split * rows * problem.dim);
    arena.place(repacked[1], key_copies * key_rows * problem.dim);
    arena.place(repacked[2], split * rows * problem.dim_v * backward);
    arena.place(repacked[3], key_copies * key_rows * problem.dim_v);
    arena.place(tile_sums, forward * rows * ceil_div(keys, geometry.keys));
    arena.place(row_sums, forward * rows);
    arena.place(row_factors, forward * rows * 2);
    arena.place(partial_out, forward * (keys < problem.keys) * rows * problem.dim_v);
  }
};

}  // namespace cute_attn::unfused
