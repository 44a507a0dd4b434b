// Schedules and walks visit everything once, in the promised order; the workspace has no overlap.
#include "attention/schedule.h"

#include <set>
#include <tuple>

#include "attention/walk.h"
#include "attention/workspace.h"
#include "expect.h"

using namespace cute_attn;

void check_schedule(const Schedule& schedule) {
  std::set<std::tuple<int, int, int>> visited;
  const int tail = schedule.size() - schedule.tail_heads * schedule.tiles;
  for (int i = 0; i < schedule.size(); ++i) {
    const auto [batch, head, tile] = schedule[i];
    EXPECT(Range{0, schedule.batch}.contains(batch) && Range{0, schedule.heads}.contains(head));
    EXPECT(Range{0, schedule.tiles}.contains(tile));
    EXPECT(visited.emplace(batch, head, tile).second);
    const int rank = schedule.last_tile_first ? schedule.tiles - 1 - tile : tile;
    EXPECT(rank == (i < tail ? i % schedule.tiles : (i - tail) / schedule.tail_heads));
  }
}

void check_walk(int group, Range tiles) {
  const QueryWalk walk({.heads = 3 * group, .group = group}, 2, tiles);
  QueryWalk::Step step = walk.first();
  for (int head = 2 * group; head < 3 * group; ++head) {
    for (int tile = tiles.begin; tile < tiles.end; ++tile, step = walk.after(step)) {
      EXPECT(walk.has(step) && step.head == head && step.tile == tile);
    }
  }
  EXPECT(!walk.has(step));
}

void check_workspace(int run) {
  constexpr int kRows = 48, kDim = 40;
  std::set<int> offsets;
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kDim; ++column) {
      const int lane = row % 8 * 4 + column % 8 / 2, value = row % 16 / 8 * 2 + column % 2;
      offsets.insert(Workspace::atom_offset(row, column, kDim) +
                     Workspace::offset_in_atom(lane, value, run));
    }
  }
  EXPECT(offsets.size() == kRows * kDim && *offsets.rbegin() == kRows * kDim - 1);
}

void check_divisor(int value) {
  const Divisor divisor(value);
  for (int n : {0, 1, value - 1, value, INT32_MAX / value * value - 1, INT32_MAX - 1, INT32_MAX}) {
    EXPECT(divisor.quotient(n) == n / value && divisor.remainder(n) == n % value);
  }
}

int main() {
  for (int value = 1; value < 100000; ++value) check_divisor(value), check_divisor(value * 21473);
  for (int batch : {1, 2, 5}) {
    for (int heads = 1; heads <= 7; ++heads) {
      for (int tiles = 1; tiles <= 9; ++tiles) {
        for (int flags = 0; flags < 4; ++flags) {
          check_schedule(Schedule::make(batch, heads, tiles, flags & 1, flags & 2, 4));
        }
      }
    }
  }
  for (int group : {1, 2, 5}) {
    for (Range tiles : {Range{0, 0}, Range{0, 1}, Range{2, 6}}) check_walk(group, tiles);
  }
  check_workspace(1);
  check_workspace(4);
}
