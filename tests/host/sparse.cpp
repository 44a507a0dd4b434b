// A sparse mask's words and flags agree with the dense mask that it stands for.
#include <random>
#include <vector>

#include "expect.h"
#include "passes/sort_work.h"

using namespace cute_attn;

constexpr int kBatch = 2, kHeads = 3, kLength = 200, kPatterns = 5;

std::mt19937 draw;

struct RandomMask {
  std::vector<int> blocks;
  std::vector<uint16_t> patterns;
  SparseMask mask;

  // Bit i of `whole` tells whether dim i of the blocks is whole, or broadcasts.
  RandomMask(int rows, int keys, int whole) {
    auto size = [&](int dim, int full) { return whole >> dim & 1 ? full : 1; };
    mask = {.batches = size(0, kBatch),
            .heads = size(1, kHeads),
            .row_blocks = size(2, ceil_div(kLength, rows)),
            .key_blocks = size(3, ceil_div(kLength, keys)),
            .pattern_count = kPatterns,
            .block_rows = rows,
            .block_keys = keys};
    blocks.resize(mask.batches * mask.heads * mask.row_blocks * mask.key_blocks);
    for (int& number : blocks) number = draw() % 2 ? draw() % kPatterns : draw() % 2;
    patterns.assign(rows * keys / 16, 0), patterns.resize(2 * patterns.size(), 0xffff);
    while (int(patterns.size()) < kPatterns * rows * keys / 16) patterns.push_back(draw());
    mask.blocks = blocks.data(), mask.patterns = patterns.data();
  }

  int number(int batch, int head, int query, int key) const {
    const int plane = batch % mask.batches * mask.heads + head % mask.heads;
    const int row = plane * mask.row_blocks + query / mask.block_rows % mask.row_blocks;
    return blocks.at(row * mask.key_blocks + key / mask.block_keys % mask.key_blocks);
  }

  bool has(const uint16_t* word) const {
    return patterns.data() <= word && word < patterns.data() + patterns.size();
  }
};

void check_words(const RandomMask& random, int batch, int head) {
  const SparseMask& mask = random.mask;
  for (int query = 0; query < kLength; ++query) {
    for (int key = 0; key < kLength; ++key) {
      const int column =
          random.number(batch, head, query, key) * mask.block_keys + key % mask.block_keys;
      EXPECT(mask.word(mask.plane(batch, head), query, key) ==
             &random.patterns.at(column / 16 * mask.block_rows + query % mask.block_rows));
    }
  }
}

void check_flags(const RandomMask& random, int batch, int head, Range queries, Range keys) {
  uint32_t expected = 0, found = 0;
  for (int query = queries.begin; query < min(queries.end, kLength); ++query) {
    for (int key = keys.begin; key < min(keys.end, kLength); ++key) {
      const int number = random.number(batch, head, query, key);
      expected |= number == 0 ? kHidden : number == 1 ? kVisible : kHidden | kVisible;
    }
  }
  for (int warp = 0; warp < 4; ++warp)
    found |= random.mask.flags(random.mask.plane(batch, head), queries, keys, warp, 4);
  EXPECT(found == expected);
}

void check_overhangs_and_wrong_numbers(RandomMask& random) {
  for (int& number : random.blocks) number = draw();
  for (int query = 0; query < kLength + 256; query += 7) {
    for (int key = 0; key < kLength + 256; key += 5)
      EXPECT(random.has(random.mask.word(random.mask.plane(1, 2), query, key)));
  }
}

// The steps of a backward's work tile are those that its walk takes.
void check_steps(WalkSplits splits) {
  constexpr int kKeyTiles = 4, kQueryTiles = 7, kGroup = 2;
  const Problem problem{
      .queries = 32 * kQueryTiles, .keys = 64 * kKeyTiles, .window = {.right = 0}};
  std::vector<int> entries;
  for (int i = 0, nearest = -1; i < kGroup * kKeyTiles * kQueryTiles; ++i) {
    const int tile = i % kQueryTiles;
    nearest = draw() % 2 ? tile : tile == 0 ? -1 : nearest;
    entries.push_back(Visit{nearest, TileKind::bits}.encoded());
  }
  const passes::SortParams params{
      .band = problem.longest_band().transposed(),
      .mask = {.sparse = {.blocks = entries.data(), .batches = 1, .heads = kGroup}},
      .skip_list = {entries.data(), true, 32, 64, kKeyTiles, kQueryTiles},
      .splits = splits};
  for (int head = 0; head < splits.of_group; ++head) {
    for (int tile = 0; tile < kKeyTiles * splits.of_queries; ++tile) {
      const int index = tile / splits.of_queries;
      const QueryWalk<true, QueryOrder::descending, true> walk(
          params.mask, params.skip_list, {0, head, index}, splits.heads,
          splits.of({2 * index, kQueryTiles}, tile % splits.of_queries));
      int steps = 0;
      for (auto step = walk.first(); walk.has(step); step = walk.after(step)) ++steps;
      EXPECT(params.steps_of({0, head, tile}, 0, 2) + params.steps_of({0, head, tile}, 1, 2) ==
             steps);
    }
  }
}

// A sorted schedule keeps the order of the heads, and takes each one's tiles from its own list.
void check_sorted_schedule(bool batch_inside) {
  constexpr int kTiles = 7;
  Schedule schedule = Schedule::make(kBatch, kHeads, kTiles, true, false, 4);
  std::vector<int> lists;
  for (int i = 0; i < schedule.size(); ++i) lists.push_back((i + i / kTiles) % kTiles);
  schedule.batch_inside = batch_inside, schedule.sorted_tiles = lists.data();
  for (int i = 0; i < schedule.size(); ++i) {
    const Work plain = schedule.at(i), sorted = schedule.at<true>(i);
    const int head =
        batch_inside ? plain.head * kBatch + plain.batch : plain.batch * kHeads + plain.head;
    EXPECT(sorted.batch == plain.batch && sorted.head == plain.head);
    EXPECT(sorted.tile == (plain.tile + head) % kTiles);
  }
}

int main() {
  constexpr int kSizes[][2] = {{16, 16}, {64, 64}, {48, 80}, {256, 32}};
  for (const auto& [rows, keys] : kSizes) {
    for (int whole = 0; whole < 16; ++whole) {
      RandomMask random(rows, keys, whole);
      for (int plane = 0; plane < kBatch * kHeads; ++plane) {
        check_words(random, plane / kHeads, plane % kHeads);
        for (int tile = 0; tile < 4 * 3; ++tile) {
          check_flags(random, plane / kHeads, plane % kHeads, tile_range(tile / 3, 64),
                      tile_range(tile % 3, 96));
        }
      }
      check_overhangs_and_wrong_numbers(random);
    }
  }
  for (int round = 0; round < 20; ++round) check_steps({2}), check_steps({1, 2, 3});
  check_sorted_schedule(false), check_sorted_schedule(true);
}
