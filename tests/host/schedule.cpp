// Schedules and walks visit everything once, in the promised order; the workspace has no overlap.
#include "schedule/schedule.h"

#include <array>
#include <set>
#include <tuple>

#include "expect.h"
#include "schedule/mask_gradient.h"
#include "schedule/walk.h"
#include "schedule/workspace.h"

using namespace cute_attn;

void check_schedule(const Schedule& schedule) {
  std::set<std::tuple<int, int, int>> visited;
  const int tail = schedule.size() - schedule.tail_heads * schedule.tiles;
  for (int i = 0; i < schedule.size(); ++i) {
    const auto [batch, head, tile] = schedule.at(i);
    EXPECT(Range{0, schedule.batch}.contains(batch) && Range{0, schedule.heads}.contains(head));
    EXPECT(Range{0, schedule.tiles}.contains(tile));
    EXPECT(visited.emplace(batch, head, tile).second);
    const int rank = schedule.last_tile_first ? schedule.tiles - 1 - tile : tile;
    EXPECT(rank == (i < tail ? i % schedule.tiles : (i - tail) / schedule.tail_heads));
  }
}

void check_part(const Schedule& whole, Range heads) {
  const Schedule part = whole.only(heads);
  std::set<std::tuple<int, int, int>> visited;
  for (int i = 0; i < part.size(); ++i) {
    const auto [batch, head, tile] = part.at(i);
    EXPECT(heads.contains(batch * whole.heads + head) && Range{0, whole.tiles}.contains(tile));
    visited.emplace(batch, head, tile);
  }
  EXPECT(int(visited.size()) == heads.size() * whole.tiles);
}

// Bit i of a head's `visible` tells whether the mask leaves its tile i.
void check_walks(Range tiles, const std::array<int, 2>& visible) {
  constexpr int kTiles = 5;
  int data[2][kTiles];
  for (int head = 0; head < 2; ++head) {
    for (int tile = 0, nearest = -1; tile < kTiles; ++tile) {
      if (visible[head] >> tile & 1) nearest = tile;
      data[head][tile] = Visit{nearest, TileKind::bits}.encoded();
    }
  }
  const Problem problem{.heads = 2, .group = 2, .mask = {.bits = {.batches = 1, .heads = 2}}};
  const SkipList skip_list{.data = data[0], .rows = 1, .columns = kTiles};
  auto check = [&](const auto& walk, bool masked) {
    auto step = walk.first();
    for (int head = 0; head < 2; ++head) {
      for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
        if (masked && !(visible[head] >> tile & 1)) continue;
        EXPECT(walk.has(step) && step.head == head && step.visit.tile == tile);
        EXPECT(step.visit.kind == (masked ? TileKind::bits : TileKind::open));
        step = walk.after(step);
      }
    }
    EXPECT(!walk.has(step));
  };
  check(QueryWalk<true, QueryOrder::heads_inside>(problem.mask, skip_list, {}, 2, tiles), true);
  check(QueryWalk<false, QueryOrder::descending>(problem.mask, skip_list, {}, 2, tiles), false);

  // Heads that share their mask go tile by tile.
  const Problem shared{.heads = 2, .group = 2, .mask = {.bits = {.batches = 1, .heads = 1}}};
  const QueryWalk<true, QueryOrder::heads_inside> together(shared.mask, skip_list, {}, 2, tiles);
  auto both = together.first();
  for (int i = 2 * tiles.end - 1; i >= 2 * tiles.begin; --i) {
    if (!(visible[0] >> i / 2 & 1)) continue;
    EXPECT(together.has(both) && both.head == 1 - i % 2 && both.visit.tile == i / 2);
    both = together.after(both);
  }
  EXPECT(!together.has(both));

  const QueryWalk<false, QueryOrder::ascending> ascending(problem.mask, skip_list, {}, 2, tiles);
  auto step = ascending.first();
  for (int i = 0; i < 2 * tiles.size(); ++i, step = ascending.after(step)) {
    EXPECT(ascending.has(step) && step.head == i / tiles.size());
    EXPECT(step.visit.tile == tiles.begin + i % tiles.size());
  }
  EXPECT(!ascending.has(step));
}

// Each tile of scores is a term of exactly one block, the one that it was broadcast from.
void check_mask_gradient(MaskShape shape, int resident_blocks) {
  const Problem problem{.batch = 6, .heads = 3, .queries = 9, .keys = 11};
  const auto gradient = MaskGradient::make(problem, shape, 4, 4, resident_blocks);
  std::set<std::tuple<int, int, int, int>> visited;
  for (int index = 0; index < gradient.blocks(); ++index) {
    const auto block = gradient.block(index, problem.longest_band());
    for (int term = block.terms.begin; term < block.terms.end; ++term) {
      const TileCoord coord = gradient.coord(block, term);
      EXPECT(visited.emplace(coord.batch, coord.head, coord.first_query, coord.first_key).second);
      EXPECT(block.batch == coord.batch / (6 / shape.batch) &&
             block.head == coord.head % shape.heads);
      EXPECT(block.query_tile == (shape.queries == 1 ? 0 : coord.first_query / 4));
      EXPECT(block.key_tile == (shape.keys == 1 ? 0 : coord.first_key / 4));
    }
  }
  EXPECT(visited.size() == 6 * 3 * 3 * 3);
}

void check_workspace(int run) {
  constexpr int kRows = 48, kDim = 40;
  std::set<int> offsets;
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kDim; ++column) {
      offsets.insert(Workspace::offset_of(row, column, kDim, run));
    }
  }
  EXPECT(offsets.size() == kRows * kDim && *offsets.rbegin() == kRows * kDim - 1);
}

void check_divisor(int value) {
  const FastDivmod divisor(value);
  for (int n : {0, 1, value - 1, value, INT32_MAX / value * value - 1, INT32_MAX - 1, INT32_MAX}) {
    EXPECT(divisor.quotient(n) == n / value && divisor.remainder(n) == n % value);
  }
}

// However the tokens are cut, the sequences' tiles in the workspace stay apart and inside it.
void check_packed_workspace(const std::array<int, 4>& starts) {
  const Lengths lengths{starts.data(), starts[3]};
  const Problem problem{.batch = 3,
                        .heads = 2,
                        .queries = starts[3],
                        .keys = starts[3],
                        .query_lengths = lengths,
                        .key_lengths = lengths};
  const Workspace workspace = Workspace::make(problem, 4, 8, 1);
  int64_t free = 0;
  for (int i = 0; i < 6; ++i) {
    const Sequence sequence = problem.sequence(i % 3);
    EXPECT(sequence.first_token() == starts[i % 3]);
    EXPECT(workspace.first_tile(sequence, i / 3) >= free);
    free = workspace.first_tile(sequence, i / 3) + ceil_div(sequence.band.rows, 4);
  }
  EXPECT(free <= workspace.tiles_of_a_copy);
}

void check_even_split(Range whole, int parts) {
  int next = whole.begin;
  for (int part = 0; part < parts; ++part) {
    const Range piece = even_split(whole, part, parts);
    EXPECT(piece.begin == next && piece.size() - whole.size() / parts <= 1);
    next = piece.end;
  }
  EXPECT(next == whole.end);
}

int main() {
  for (int i = 0; i < 10000; ++i) {
    const int a = i % 10, b = a + i / 10 % 10, c = b + i / 100 % 10;
    check_packed_workspace({a, b, c, c + i / 1000});
    check_even_split({a, c}, 1 + i / 1000);
  }
  for (int value = 1; value < 100000; ++value) check_divisor(value), check_divisor(value * 21473);
  for (int batch : {1, 2, 5}) {
    for (int heads = 1; heads <= 7; ++heads) {
      for (int tiles = 1; tiles <= 9; ++tiles) {
        for (int flags = 0; flags < 8; ++flags) {
          Schedule schedule = Schedule::make(batch, heads, tiles, flags & 1, flags & 2, 4);
          check_part(schedule, {batch * heads / 3, batch * heads - heads / 2});
          schedule.batch_inside = flags & 4;
          check_schedule(schedule);
        }
      }
    }
  }
  for (int visible = 0; visible < 32 * 32; ++visible) {
    for (Range tiles : {Range{0, 0}, Range{0, 1}, Range{0, 5}, Range{2, 4}}) {
      check_walks(tiles, {visible % 32, visible / 32});
    }
  }
  for (int batch : {1, 2, 6}) {
    for (int whole = 0; whole < 16; ++whole) {
      check_mask_gradient({batch, whole & 1 ? 3 : 1, whole & 2 ? 9 : 1, whole & 4 ? 11 : 1},
                          whole & 8 ? 20 : 1);
    }
  }
  check_workspace(1);
  check_workspace(4);
}
