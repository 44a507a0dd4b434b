// The parameters and the launches of summarize.cuh and skip_list.cuh.
#pragma once

#include "launch/card.h"
#include "launch/kernel.h"
#include "launch/scratch.h"
#include "passes/fills.h"

namespace cute_attn::passes {

constexpr int kMaskThreads = 128;

// A warp takes a row of cells. Only a large mask with aligned rows is better read 8 at a time.
constexpr int kMostCellsPerWarp = 8;

CUTE_ATTN_HOST_DEVICE constexpr int cells_per_warp(const Mask& mask) {
  constexpr int kFewCells = 8192;
  return mask.alignment == 16 && mask.cell_count() > kFewCells ? kMostCellsPerWarp : 1;
}

CUTE_ATTN_HOST_DEVICE constexpr int64_t summary_warps(const Mask& mask) {
  return mask.bits.planes() * mask.cell_rows * ceil_div(mask.cell_columns, cells_per_warp(mask));
}

struct SkipListParams {
  Mask mask;
  SkipList skip_list;
  Fills fills;
  float scale;
  int keys;
  Band band;   // Its rows are those of the skip list.
  int* steps;  // If set, it gets the number of tiles that band and mask leave in each row.
};

// Which ways a kernel walks: over the queries of a tile of keys, or over the keys of a tile of
// queries.
struct Walks {
  bool queries = false, keys = false;
  bool cells = false;  // It skips tiles by reading the summary itself.
};

struct SkipLists {
  PlannedSkipList queries, keys;

  bool any() const { return queries.data || keys.data; }
};

int64_t summary_bytes(const Mask& mask);

// Plans the summary alone, for a forward and a backward to share. The mask has its place for it.
Plan plan_summary(const Problem& problem, const Card& card);

// Plans the mask's summary if it is needed, and a skip list for each walk that has tiles to skip.
SkipLists plan_mask(const Job& job, Plan& plan, Walks walks);

}  // namespace cute_attn::passes
