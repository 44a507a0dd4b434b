// How a chosen variant runs: its grid, its schedule and its scratch memory. No CUDA here or in
// choose.h: the tests run both on the host.
#pragma once

#include "dispatch/choose.h"
#include "passes/config.h"
#include "unfused/chunks.h"

namespace cute_attn {

struct Plan {
  const Variant* variant;
  Problem problem;
  int blocks;
  SkipList query_skip_list = {}, key_skip_list = {};  // Those with no columns are not used.
  Workspace workspace = {};                           // Of a backward.
  PrePost pre_post = {};

  // Of a fused variant.
  Schedule schedule = {};
  bool is_dynamic = false;
  GqaPacking gqa = {};
  Partials partials = {};
  Deferral deferral = {};
  Schedule grad_q_schedule = {};  // If dQ is deferred.

  unfused::Chunking chunking = {};  // Of a unfused variant, which has a schedule for each launch.

  // Of packed sequences. `problem` gets the pack pass's copies of the user's offsets.
  const int* offsets[2];
  int* tile_ends = nullptr;

  Plan(const Variant& chosen, const Problem& posed, const Card& card,
       int64_t scratch_limit = unfused::kScratchLimit)
      : variant(&chosen),
        problem(posed),
        blocks(card.sms * chosen.blocks_per_sm),
        offsets{posed.query_lengths.starts, posed.key_lengths.starts} {
    const Geometry& geometry = chosen.geometry;
    const WorkEstimate strips(chosen, problem, card);
    gqa = strips.gqa;

    plan_skip_lists();
    if (is_backward()) {
      workspace = Workspace::make(problem, geometry.queries,
                                  geometry.accumulates_grad_q() ? geometry.dim : 0,
                                  chosen.family == Family::sm90 ? 4 : 1);
      pre_post = PrePost::make(problem, workspace);
    }
    if (is_unfused()) {
      chunking = unfused::Chunking::make(problem, geometry, is_backward(), scratch_limit, blocks);
    } else if (geometry.is_fp64() && is_backward()) {
      plan_three_gradients();
    } else if (geometry.all_keys && !is_backward()) {
      plan_runs(strips);
    } else {
      if (geometry.defers) plan_deferral(strips, scratch_limit);
      plan_schedule(strips);
    }
  }

  bool is_backward() const { return variant->pass == Pass::backward; }
  bool is_unfused() const { return variant->geometry.columns > 0; }
  bool sums_mask_gradient() const { return is_unfused() && problem.dtypes.is_fp32(); }
  bool skips_tiles() const { return query_skip_list.columns || key_skip_list.columns; }
  bool summarizes_mask() const { return problem.mask.type == Mask::Type::boolean || skips_tiles(); }

  // Chunks of the scores, or splits of the keys.
  int parts() const {
    if (variant->geometry.defers) return deferral.chunks();
    return is_unfused() ? chunking.count(problem) : int{gqa.splits};
  }

  // Points the plan into scratch memory, and returns how many bytes of it that takes.
  int64_t place(void* scratch) {
    Arena arena(scratch);
    if (is_backward()) {
      const int64_t tiles = workspace.tile_count(problem), rows = tiles * workspace.tile_queries;
      arena.place(workspace.grad_q, rows * workspace.dim);
      const Geometry& geometry = variant->geometry;
      if (geometry.whole_heads && problem.keys > geometry.keys) {
        arena.place(workspace.carried,
                    blocks * problem.group * workspace.tiles * geometry.queries * geometry.dim);
      }
      arena.place(deferral.scores.data, deferral.heads * deferral.head_elements);
      arena.place(workspace.stats, rows * kStatsPerQuery);
      arena.place(workspace.semaphores, problem.deterministic && workspace.dim
                                            ? tiles * Workspace::kSemaphoresPerTile
                                            : 0);
    }
    if (gqa.splits > 1) {
      arena.place(partials.out, gqa.splits * problem.query_count() * problem.dim_v);
      arena.place(partials.lse, gqa.splits * problem.query_count());
    }
    if (summarizes_mask()) {
      arena.place(problem.mask.bits, problem.mask.word_count());
      arena.place(problem.mask.cells, problem.mask.cell_count());
      arena.place(query_skip_list.data, query_skip_list.size(problem.mask));
      arena.place(key_skip_list.data, key_skip_list.size(problem.mask));
    }
    if (problem.is_packed()) {
      for (Lengths* lengths : {&problem.query_lengths, &problem.key_lengths}) {
        const int* starts;
        arena.place(starts, problem.batch + 1);
        if (starts) lengths->starts = starts;
      }
      arena.place(tile_ends, problem.batch);
      pre_post.tile_ends = tile_ends;
      arena.place(schedule.packed_tiles, is_unfused() ? 0 : 2 * schedule.tiles);
    }
    if (is_unfused()) chunking.place(arena, problem, variant->geometry, is_backward());
    const int tile_counter = variant->geometry.defers ? 2 * deferral.chunks() : is_dynamic;
    workspace.counter_count = tile_counter + (pre_post.distance ? pre_post.kv_heads : 0);
    arena.place(workspace.counters, workspace.counter_count);
    schedule.tile_counter = tile_counter ? workspace.counters : nullptr;
    pre_post.finished = scratch && pre_post.distance ? workspace.counters + tile_counter : nullptr;
    return arena.bytes();
  }

 private:
  void plan_skip_lists() {
    const Geometry& geometry = variant->geometry;
    Mask& mask = problem.mask;
    mask.size_summary(problem.queries, problem.keys);
    // Stacked heads walk together.
    const bool heads_differ = gqa.heads > 1 && mask.heads > 1;
    if (mask.type == Mask::Type::none || problem.keys <= geometry.keys || heads_differ) return;
    auto skip_list = [&](bool rows_are_keys) {
      return SkipList::make(mask, rows_are_keys, problem.queries, problem.keys, geometry.queries,
                            geometry.keys);
    };
    if (is_backward()) query_skip_list = skip_list(true);
    if (!is_backward() || problem.deterministic || is_unfused() || geometry.is_fp64()) {
      key_skip_list = skip_list(false);
    }
  }

  // Each block takes consecutive tiles, which should share their mask.
  void plan_runs(const WorkEstimate& strips) {
    schedule = Schedule::make(strips.batch, strips.heads, strips.per_head, false, false, blocks);
    schedule.batch_inside = problem.mask.heads > 1 && problem.mask.batches < problem.batch;
    blocks = min(schedule.size(), blocks);
  }

  // Each strip of dK, dV and dQ has a block.
  void plan_three_gradients() {
    const int strips = 2 * ceil_div(problem.keys, sm80::kFp64Rows) +
                       problem.group * ceil_div(problem.queries, sm80::kFp64Rows);
    schedule = Schedule::make(problem.batch, problem.kv_heads(), strips, false, false, blocks);
    blocks = schedule.size();
  }

  void plan_deferral(const WorkEstimate& strips, int64_t scratch_limit) {
    deferral = Deferral(variant->geometry, problem, strips, blocks, scratch_limit);
    const WorkEstimate second = WorkEstimate::of_grad_q(*variant, problem);
    grad_q_schedule = Schedule::make(second.batch, second.heads, second.per_head,
                                     second.band.is_uneven(), /*last_tile_first=*/true, blocks);
  }

  // Where a query meets few keys, memory bounds the products too, and the passes use it better.
  void plan_pre_post(const WorkEstimate& strips) {
    constexpr double kMargin = 1.6;  // Blocks draw their next tile early, and drift apart.
    // Packed sequences are least work, and give the longest most of a lead, if they are alike.
    const double mean_over_longest =
        problem.is_packed()
            ? std::min(double(problem.query_lengths.tokens) / problem.batch / problem.queries, 1.0)
            : 1;
    const double keys_of_a_query = mean_over_longest * strips.steps * strips.per_head *
                                   strips.height / (problem.group * workspace.tiles);
    if (keys_of_a_query < (workspace.dim > 64 ? 768 : 512)) return;
    pre_post.fuse(schedule,
                  kMargin * blocks * std::min(strips.unevenness / mean_over_longest, 1e3));
  }

  void plan_schedule(const WorkEstimate& strips) {
    const Geometry& geometry = variant->geometry;
    const bool persistent = variant->family == Family::sm90, backward = is_backward();
    const bool adds_to_grad_q = backward && !geometry.defers;
    const bool uneven = strips.band.is_uneven() || skips_tiles() || problem.is_packed();
    // Interleaved heads push each other's Q, dO and dQ out of L2, so that tail is shorter.
    const int tail_blocks = adds_to_grad_q ? max(blocks / 3, 1) : blocks;
    // Under a causal mask the last queries see most keys, and the first keys are seen most.
    schedule = Schedule::make(strips.batch, strips.heads, strips.per_head, uneven,
                              /*last_tile_first=*/!backward, tail_blocks);
    if (geometry.can_fuse_pre_post && geometry.packed == problem.is_packed() && !skips_tiles()) {
      plan_pre_post(strips);
    }
    schedule.strictly_ordered =
        pre_post.distance > 0 || (persistent && workspace.dim > 0 && problem.deterministic);
    // Heads that lie side by side are better read together, unless the bias is the larger part.
    schedule.batch_inside =
        problem.mask.heads > problem.mask.batches && problem.mask.query_stride && skips_tiles();
    if (!geometry.defers) blocks = persistent ? min(schedule.size(), blocks) : schedule.size();
    is_dynamic = schedule.strictly_ordered ||
                 (blocks < schedule.size() && (uneven || backward || problem.is_cached()));
  }
};

// A unfused backward in fp32 sums a mask's gradient itself, into zeros. Null for none.
struct Fp32MaskGradient {
  float* data = nullptr;
  MaskShape shape = {};
};

// Otherwise a kernel of its own does.
struct MaskGradientPlan {
  const Variant* variant;
  MaskGradient gradient;

  MaskGradientPlan(const Variant& chosen, const Problem& problem, MaskShape shape, const Card& card)
      : variant(&chosen),
        gradient(MaskGradient::make(problem, shape, chosen.geometry.queries, chosen.geometry.keys,
                                    card.sms * chosen.blocks_per_sm)) {}
};

}  // namespace cute_attn
