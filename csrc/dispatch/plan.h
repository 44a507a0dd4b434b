// How a chosen variant runs: its grid, its schedule and its scratch memory. No CUDA here or in
// choose.h: the tests run both on the host.
#pragma once

#include "blocked/chunks.h"
#include "dispatch/choose.h"
#include "passes/config.h"

namespace cute_attn {

struct Plan {
  const Variant* variant;
  Problem problem;
  Schedule schedule;
  int blocks;
  Workspace workspace = {};
  Links query_links = {}, key_links = {};  // Those with no columns are not used.
  bool draws_tickets;
  blocked::Chunking chunking = {};  // Of a blocked variant, which has a schedule for each launch.

  Plan(const Variant& chosen, const Problem& posed, const Card& card,
       int64_t scratch_limit = blocked::kScratchLimit)
      : variant(&chosen), problem(posed) {
    const Geometry& geometry = chosen.geometry;
    const bool backward = chosen.pass == Pass::backward,
               persistent = chosen.family == Family::sm90 || is_blocked();
    const Strips strips(chosen.pass, problem, geometry);
    const int resident = card.sms * chosen.blocks_per_sm;
    const bool skips_tiles = problem.mask.type != Mask::Type::none && problem.keys > geometry.keys;
    const bool uneven = strips.band.is_uneven() || skips_tiles;

    // Interleaved heads push each other's Q, dO and dQ out of L2, so a backward's tail is shorter.
    const int tail_blocks = backward ? greater(resident / 3, 1) : resident;
    // Under a causal mask the last queries see most keys, and the first keys are seen most.
    schedule = Schedule::make(problem.batch, strips.heads, strips.per_head, uneven,
                              /*last_tile_first=*/!backward, tail_blocks);
    schedule.strictly_ordered = persistent && backward && problem.deterministic;
    // Heads that lie side by side are better read together, unless the bias is the larger part.
    schedule.batch_inside = problem.mask.heads > problem.mask.batches &&
                            problem.mask.query_stride && problem.keys > geometry.keys;
    blocks = persistent ? lesser(schedule.size(), resident) : schedule.size();
    draws_tickets = schedule.strictly_ordered || (blocks < schedule.size() && (uneven || backward));

    problem.mask.size_summary(problem.queries, problem.keys);
    auto links = [&](bool rows_are_keys) {
      return Links::make(problem.mask, rows_are_keys, problem.queries, problem.keys,
                         geometry.queries, geometry.keys);
    };
    if (skips_tiles && backward) query_links = links(true);
    if (skips_tiles && (!backward || problem.deterministic || is_blocked()))
      key_links = links(false);
    if (backward) {
      workspace = {.tile_queries = geometry.queries,
                   .queries = padded(problem.queries, geometry.queries),
                   .dim = geometry.all_keys || is_blocked() ? 0 : geometry.dim,
                   .run = persistent ? 4 : 1};
    }
    if (is_blocked()) {
      chunking = blocked::Chunking::make(problem, geometry, backward, scratch_limit);
      draws_tickets = false;
    }
  }

  bool is_blocked() const { return variant->geometry.columns > 0; }

  bool summarizes_mask() const {
    return problem.mask.type == Mask::Type::boolean || query_links.columns || key_links.columns;
  }

  // Points the plan into scratch memory, and returns how many bytes of it that takes.
  int64_t place(void* scratch) {
    Arena arena(scratch);
    const int64_t heads = int64_t{problem.batch} * problem.heads;
    if (variant->pass == Pass::backward) {
      arena.place(workspace.grad_q, workspace.grad_q_size(heads));
      arena.place(workspace.stats, workspace.stats_size(heads));
      arena.place(workspace.tokens, problem.deterministic ? workspace.tokens_size(heads) : 0);
    }
    if (summarizes_mask()) {
      arena.place(problem.mask.bits, problem.mask.word_count());
      arena.place(problem.mask.cells, problem.mask.cell_count());
      arena.place(query_links.data, query_links.size(problem.mask));
      arena.place(key_links.data, key_links.size(problem.mask));
    }
    if (is_blocked())
      chunking.place(arena, problem, variant->geometry, variant->pass == Pass::backward);
    arena.place(schedule.tickets, draws_tickets);
    return arena.bytes();
  }
};

// In fp32 the backward sums a mask's gradient itself, into zeros. Null for none.
struct Fp32MaskGradient {
  float* data = nullptr;
  MaskShape shape = {};
};

// In 16 bits a kernel of its own does.
struct MaskGradientPlan {
  const Variant* variant;
  MaskGradient gradient;

  MaskGradientPlan(const Variant& chosen, const Problem& problem, MaskShape shape, const Card& card)
      : variant(&chosen),
        gradient(MaskGradient::make(problem, shape, chosen.geometry.queries, chosen.geometry.keys,
                                    card.sms * chosen.blocks_per_sm)) {}
};

}  // namespace cute_attn
