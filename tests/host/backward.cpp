// Every warp tile is pre- and postprocessed once and in time, split walks leave nothing out, and
// every deferred tile has a place of its own.
#include <array>
#include <map>
#include <ranges>
#include <set>
#include <vector>

#include "expect.h"
#include "launch/kernel.h"
#include "launch/work_estimate.h"
#include "schedule/key_tile.h"
#include "schedule/pre_post.h"
#include "sm90/deferred_scores.h"

using namespace cute_attn;
using sm90::DeferredScores;

// With one block, tiles finish in the order of the schedule, and none may have to wait.
template <bool kPacked>
void check_pre_post(const Problem& problem, const Schedule& schedule, int in_flight, int cluster,
                    const int* tile_ends = nullptr) {
  const Workspace workspace = Workspace::make(problem, 64, 8, 4);
  PrePost pre_post = PrePost::make(problem, workspace, problem.heads / schedule.heads);
  pre_post.fuse(schedule, in_flight, cluster);
  pre_post.tile_ends = tile_ends;

  enum Stage { untouched, preprocessed, postprocessed };
  std::vector<Stage> warp_tiles(pre_post.warp_tiles(), untouched);
  std::vector<int> finished(pre_post.kv_heads);
  auto kv_head_of = [&](int index) {
    const QueryWarpTile warp_tile = pre_post.warp_tile<kPacked>(problem, workspace, index);
    EXPECT(warp_tile.first_tile * 64 + warp_tile.first == index * QueryWarpTile::kQueries);
    return (kPacked ? 0 : warp_tile.sequence.batch) * schedule.heads +
           warp_tile.head / (problem.heads / schedule.heads);
  };
  auto advance = [&](Range range, Stage to) {
    for (int i = range.begin; i < range.end; ++i) {
      EXPECT(warp_tiles.at(i) == to - 1);
      EXPECT(finished[kv_head_of(i)] == (to == preprocessed ? 0 : int{schedule.tiles}));
      warp_tiles[i] = to;
    }
  };

  advance({0, pre_post.warp_tiles_of_a_pass()}, preprocessed);
  for (int i = 0; i < schedule.size(); ++i) {
    const PrePost::Owner owner = pre_post.owner_of<kPacked>(problem, schedule.at<kPacked, true>(i));
    const int kv_head = owner.kv_head;
    if (pre_post.distance > 0) {
      EXPECT(kv_head < pre_post.distance ||
             finished[kv_head - pre_post.distance] == schedule.tiles);
      for (int rank = 0; rank < cluster; ++rank) {
        advance(pre_post.preprocessed_by(owner.of_block(rank, cluster)), preprocessed);
        advance(pre_post.postprocessed_by(owner.of_block(rank, cluster)), postprocessed);
      }
    }
    const Range own = tile_range(kv_head, pre_post.warp_tiles_per_kv_head);
    for (int warp_tile = own.begin; warp_tile < own.end; ++warp_tile)
      EXPECT(warp_tiles[warp_tile] == preprocessed);
    ++finished[kv_head];
  }
  advance({pre_post.warp_tiles() - pre_post.warp_tiles_of_a_pass(), pre_post.warp_tiles()},
          postprocessed);
  for (Stage stage : warp_tiles) EXPECT(stage == postprocessed);
}

// Three sequences, between these offsets.
void check_packed_pre_post(std::array<int, 4> queries, std::array<int, 4> keys, int in_flight) {
  Problem problem{Dtype::bf16, 3, 24, 2, 1000, 1000};
  problem.query_lengths = {queries.data(), 1000}, problem.key_lengths = {keys.data(), 1000};
  Schedule schedule = Schedule::make(1, problem.kv_heads(), 1000 / 128 + 3, true, false, 4);

  std::vector<PackedTile> list;  // As the pack pass makes it; the tail may have any order.
  int ends[3], tiles = 0;
  for (int batch = 0; batch < 3; ++batch) {
    tiles = max(ceil_div(keys[batch + 1] - keys[batch], 128), 1);
    for (int tile = 0; tile < tiles; ++tile) list.push_back({batch, tile});
    ends[batch] = list.size();
  }
  EXPECT(ends[2] <= schedule.tiles);
  list.resize(schedule.tiles, {2, tiles});
  for (int i = schedule.tiles - 1; i >= 0; --i) list.push_back(list[i]);
  schedule.packed_tiles = list.data();
  for (int cluster : {1, 2}) check_pre_post<true>(problem, schedule, in_flight, cluster, ends);
}

// The second launch finds its tiles by queries, and the first wrote them by keys.
void check_deferred(const Band& band) {
  constexpr int kKeys = 3, kQueries = 2, kHeads = 2;
  DeferredScores scores = DeferredScores::make(band.transposed(), kKeys, kQueries);
  scores.first_head = 5;
  std::set<int> places;
  for (int key_tile = 0; key_tile < scores.key_tiles; ++key_tile) {
    const Range visited = band.transposed().tiles_seen_by(tile_range(key_tile, kKeys), kQueries);
    for (int tile = 0; tile <= ceil_div(band.rows, kQueries); ++tile) {
      EXPECT(visited.contains(tile) ==
             band.tiles_seen_by(tile_range(tile, kQueries), kKeys).contains(key_tile));
      for (int head = 0; head < kHeads && visited.contains(tile); ++head) {
        const int index = scores.index(scores.first_head + head, key_tile, tile - visited.begin);
        EXPECT(Range{0, kHeads * scores.lines() * scores.line}.contains(index));
        EXPECT(places.insert(index).second);
      }
    }
  }
}

struct TinyConfig {
  static constexpr int dim = 8, queries = 2, keys = 3;
  static constexpr bool packed = false, ordered = true, whole_heads = false, all_keys = false;
  static constexpr QueryOrder query_order = QueryOrder::ascending;
  static constexpr KernelSpec spec() { return {}; }
};

// Split walks meet each tile of scores once. A tile of dQ meets its tiles of keys in ascending
// order, which the semaphores need, and two splits of one tile of keys have different copies of dK.
void check_splits(const Problem& problem, int of_group, int of_queries, int bundle) {
  const WorkEstimate work = WorkEstimate::by_keys(problem, TinyConfig::queries, TinyConfig::keys)
                                .split(of_group, of_queries);
  static float accumulators[1 << 20];
  KeyTileParams params{{{{problem}}},
                       work.schedule(problem, false, 4),
                       work.splits,
                       Workspace::make(problem.transposed(), TinyConfig::keys, 16, 4)};
  params.schedule.stagger(bundle);
  params.key_workspace.grad_q = accumulators, params.key_workspace.copies = work.splits.count();

  std::map<std::array<int, 3>, std::vector<int>> key_tiles;
  std::set<float*> sums;
  for (int i = 0; i < params.schedule.size(); ++i) {
    const KeyTile<TinyConfig{}, false> tile(params, params.schedule.at<false, true>(i));
    EXPECT(sums.insert(tile.grad_k_rows(params)).second);
    for (auto step = tile.walk.first(); tile.walk.has(step); step = tile.walk.after(step)) {
      EXPECT(problem.kv_head(step.head) == tile.kv_head);
      key_tiles[{tile.work.batch, step.head, step.visit.tile}].push_back(tile.index);
    }
  }
  for (int i = 0; i < problem.batch * problem.heads * ceil_div(problem.queries, 2); ++i) {
    const int batch = i % problem.batch, head = i / problem.batch % problem.heads,
              tile = i / problem.batch / problem.heads;
    const Range seen = problem.longest_band().tiles_seen_by(tile_range(tile, 2), 3);
    EXPECT(
        std::ranges::equal(key_tiles[{batch, head, tile}], std::views::iota(seen.begin, seen.end)));
  }
}

int main() {
  for (Window window : {Window{}, Window{.right = 0}, Window{4, 1, true}}) {
    for (int i = 0; i < 4 * 5 * 7; ++i) {
      check_splits({Dtype::bf16, 2, 12, 6, 17, 11, 8, 8, 1, window}, std::array{1, 2, 3, 6}[i % 4],
                   1 + i % 5, 1 + i % 7);
    }
  }
  for (int queries : {1, 64, 200, 1000}) {
    for (int keys : {1, 129, 700}) {
      for (int flags = 0; flags < 4; ++flags) {
        for (int in_flight : {1, 7, 30, 1000}) {
          const Problem problem{Dtype::bf16, 3, 12, flags & 1 ? 3 : 1, queries, keys};
          for (int of_group : {1, int{problem.group}}) {
            Schedule schedule = Schedule::make(3, problem.kv_heads() * of_group,
                                               ceil_div(keys, 128), flags & 2, false, 4);
            for (int cluster : {1, 2}) check_pre_post<false>(problem, schedule, in_flight, cluster);
            schedule.stagger(5);
            for (int cluster : {1, 2}) check_pre_post<false>(problem, schedule, in_flight, cluster);
          }
        }
      }
    }
  }
  constexpr std::array<int, 4> kOffsets[] = {
      {0, 129, 258, 1000}, {0, 0, 1000, 1000}, {200, 201, 640, 700}, {70, 70, 70, 70}};
  for (const auto& queries : kOffsets) {
    for (const auto& keys : kOffsets) {
      for (int in_flight : {1, 30, 1000}) check_packed_pre_post(queries, keys, in_flight);
    }
  }
  for (int queries = 1; queries < 20; ++queries) {
    for (int keys = 1; keys < 20; ++keys) {
      for (int left : {0, 4, Window::kOpen}) {
        for (int right : {0, 3, Window::kOpen}) {
          for (bool bottom_right : {false, true}) {
            check_deferred(Band::of(queries, keys, {left, right, bottom_right}));
          }
        }
      }
    }
  }
  const auto causal = DeferredScores::make(Band::of(640, 640, {.right = 0}).transposed(), 64, 64);
  EXPECT(causal.lines() * causal.line == 10 * 11 / 2);
}
