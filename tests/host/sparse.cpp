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
  MaskBits mask;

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
  const MaskBits& mask = random.mask;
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

// The summary of a dense mask has a word for each query and 16 keys, unless those broadcast.
void check_words_of_a_summary(int whole) {
  Mask mask{.query_stride = whole & 1,
            .key_stride = whole & 2,
            .repeat = 2,
            .batches = 2,
            .heads = kHeads};
  mask.size_summary(kLength, kLength);
  std::vector<uint16_t> summary(mask.cell_count() * (Mask::kCellQueries + 1));
  mask.place_summary(summary.data());
  const int plane = mask.bits.plane(/*batch=*/3, /*head=*/1),
            rows = mask.cell_rows * Mask::kCellQueries;
  EXPECT(plane == kHeads + 1);
  for (int query = 0; query < kLength + 256; ++query) {
    for (int key = 0; key < kLength + 256; ++key) {
      const int column = plane * mask.cell_columns + key / 16 % mask.cell_columns;
      EXPECT(mask.bits.word(plane, query, key) == &summary.at(column * rows + query % rows));
    }
  }
}

// A work tile has the steps of its row of the skip list, in each of its heads.
void check_steps() {
  constexpr int kSteps[2][3] = {{1, 2, 4}, {8, 16, 32}};
  passes::SortParams params{
      .mask = {.batches = 1, .heads = 2}, .steps = kSteps[0], .rows = 3, .splits = {2}};
  EXPECT(params.steps_of({.batch = 5, .head = 0, .tile = 1}) == 2 + 16);
  params.splits = {.heads = 1, .of_group = 2, .of_queries = 3};
  EXPECT(params.steps_of({.batch = 0, .head = 1, .tile = 7}) == 32);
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
  for (int whole = 0; whole < 4; ++whole) check_words_of_a_summary(whole);
  check_steps();
  check_sorted_schedule(false), check_sorted_schedule(true);
}
