#include "unfused/launches.h"

#include <algorithm>
#include <memory>
#include <ranges>

#include "launch/cost.h"
#include "passes/backward_setup.h"
#include "passes/pack.h"
#include "unfused/binder.h"
#include "unfused/mask_sum.h"

namespace cute_attn::unfused {
namespace {

constexpr int kWidestFused = 256;

constexpr Kernel pass_kernel(std::string_view name, std::string_view suffix,
                             int threads = kPassThreads) {
  return {"unfused_passes", name, suffix, threads};
}

// Plans the launches of one chunk after another.
struct ChunkPlanner {
  const Job& job;
  const Problem& problem;
  Plan& plan;
  const std::function<void(int, MakeParams)>& plan_phase;
  std::shared_ptr<const Binder> binder;

  void forward(const Chunk& chunk) const {
    repack(chunk);
    const PhaseLaunch scores = score_phase(chunk);
    launch(scores);
    const int warps = min(ceil_div(key_tiles(chunk), 4), kPassThreads / 32);
    plan.launch(pass_kernel("rescale_tiles", name_of(problem.dtypes.query), 32 * warps),
                chunk.heads.size() * ceil_div(chunk.queries.size(), 32), params_of(scores));
    launch(phase(chunk, Phase::by_query, column_tiles(problem.dim_v)));
  }

  void backward(const Chunk& chunk) const {
    repack(chunk);
    PhaseLaunch scores = score_phase(chunk);
    const bool sums_mask_gradient = job.mask_gradient && problem.dtypes.is_fp32();
    if (sums_mask_gradient) {
      scores.through_transforms = false;
      launch(scores);
      sum_mask_gradient(scores);
    }
    if (!sums_mask_gradient || problem.has_score_derivative()) {
      scores.through_transforms = true;
      launch(scores);
    }
    launch(phase(chunk, Phase::by_query, column_tiles(problem.dim)));
    launch(phase(chunk, Phase::by_key, column_tiles(problem.dim_v) + column_tiles(problem.dim)));
  }

 private:
  bool has_shallow_scores() const { return problem.dim <= 128; }
  int key_tiles(const Chunk& chunk) const { return ceil_div(chunk.keys.size(), job.variant.keys); }
  int column_tiles(int dim) const { return ceil_div(dim, binder->tiling.columns); }

  MakeParams params_of(const PhaseLaunch& phase) const {
    return [binder = binder, phase](const Bindings& bind) {
      return binder->phase_params(bind, phase);
    };
  }

  // Each tile of rows has `tiles` work tiles.
  PhaseLaunch phase(const Chunk& chunk, Phase phase, int tiles) const {
    const bool by_key = phase == Phase::by_key, uneven = problem.longest_band().is_uneven();
    const int heads = (by_key ? chunk.kv_heads(problem) : chunk.heads).size();
    const int row_tiles = ceil_div((by_key ? chunk.keys : chunk.queries).size(), Tiling::queries);
    const bool has_runs = phase == Phase::scores && binder->tiling.holds_queries;
    Schedule schedule =
        Schedule::make(1, heads, tiles * row_tiles, uneven && (phase != Phase::scores || has_runs),
                       /*last_tile_first=*/!by_key, job.resident_blocks());
    // Work tiles are dealt out in advance here, so they even out only if all come longest first.
    constexpr int kHeadsInL2 = 16;
    const bool interleaves = has_shallow_scores() || has_runs;
    if (uneven && interleaves && heads <= kHeadsInL2) schedule.tail_heads = heads;
    return {chunk, phase, tiles, schedule};
  }

  // A work tile takes several tiles of scores, which spreads the cost of finding them. But blocks
  // need many work tiles to finish together, and deep operands must be read by blocks that run at
  // the same time.
  PhaseLaunch score_phase(const Chunk& chunk) const {
    constexpr int kLeastWorkTiles = 8;
    if (binder->sums_delta) return phase(chunk, Phase::scores, key_tiles(chunk));
    const int64_t rows = chunk.heads.size() * ceil_div(chunk.queries.size(), Tiling::queries);
    if (binder->tiling.holds_queries)
      return phase(chunk, Phase::scores, runs_of_a_row(rows, key_tiles(chunk)));
    const bool takes_pairs = problem.dim <= 512 && !problem.longest_band().is_uneven();
    const int most = has_shallow_scores() ? (binder->backward ? 2 : 4) : takes_pairs ? 2 : 1;
    const int64_t wanted = rows * key_tiles(chunk) / (kLeastWorkTiles * job.resident_blocks());
    return phase(chunk, Phase::scores,
                 ceil_div(key_tiles(chunk), std::clamp<int64_t>(wanted, 1, most)));
  }

  // Each run loads its queries again, but only enough runs let the blocks finish together.
  int runs_of_a_row(int64_t rows, int tiles) const {
    constexpr double kTilesToLoadQueries = 0.7;
    const Band band = problem.longest_band();
    const bool is_even = !band.is_uneven() && problem.is_dense();
    tiles = std::min<int64_t>(tiles, (int64_t{band.upper} - band.lower) / job.variant.keys + 2);
    auto time_with = [&](int runs) {
      const double waves = double(rows) * runs / job.resident_blocks();
      // Under a causal mask the longest run takes twice the mean.
      return (ceil_div(tiles, runs) + kTilesToLoadQueries) *
             (is_even ? std::ceil(waves) : std::max(waves + 0.15, 2.0));
    };
    return std::ranges::min(std::views::iota(1, tiles + 1), {}, time_with);
  }

  // In fp32, unless a fused kernel stands by, there are two launches, and the device decides which
  // of them does the work.
  void launch(const PhaseLaunch& phase) const {
    const int together =
        binder->sums_delta && phase.phase == Phase::scores ? phase.column_tiles : 1;
    const int blocks = min(phase.schedule.size(), job.resident_blocks() / together * together);
    if (!binder->fp64_only) plan_phase(blocks, params_of(phase));
    if (!problem.dtypes.is_fp32() || job.stand_by) return;
    const Kernel engine{"fp64_engine", "fp64_products", binder->backward ? "backward" : "forward",
                        kPassThreads};
    plan.launch(engine, blocks, [binder = binder, phase](const Bindings& bind) {
      return binder->fp64_params(bind, phase);
    });
  }

  void repack(const Chunk& chunk) const {
    int blocks = 0;
    for (int i = 0; i < kUserRoles; ++i) blocks += binder->repack_blocks(problem, chunk, Role(i));
    if (blocks == 0) return;
    plan.launch(pass_kernel("repack", problem.dtypes.is_fp32() ? "fp32" : "half"), blocks,
                [binder = binder, chunk](const Bindings& bind) {
                  return binder->repack_params(bind, chunk);
                });
  }

  void sum_mask_gradient(const PhaseLaunch& scores) const {
    const MaskSum sum(problem, scores.chunk, *job.mask_gradient, job.resident_blocks());
    plan.launch(pass_kernel("sum_mask_gradient", "fp32"), ceil_div(sum.threads(), kPassThreads),
                [make_params = params_of(scores), sum](const Bindings& bind) {
                  return MaskSumParams{make_params(bind), sum,
                                       static_cast<float*>(bind.call.grad_mask)};
                });
  }
};

// It pays where a row of the output is no shorter than one of scores. A call with its own LSE has
// no option but the causal mask.
bool suits_summed_delta(const Problem& problem, const Tiling& tiling) {
  return problem.has_own_lse && tiling.differentiates_in_turn() && problem.dim_v > kWidestFused &&
         !problem.longest_band().is_uneven() &&
         problem.keys <= min(DeltaTerm::kMostTiles * tiling.keys, problem.dim_v);
}

// Plans the passes that come before the first chunk, and allocates the scratch.
Binder set_up(const Tiling& tiling, const Job& job, Plan& plan) {
  const Problem& problem = job.problem;
  Binder binder{.tiling = tiling,
                .backward = job.variant.pass == Pass::backward,
                .fp64_only = needs_fp64(problem),
                .has_stand_by = job.stand_by != nullptr};
  binder.chunking =
      Chunking::make(problem, tiling, binder.backward, job.scratch_limit, job.resident_blocks());
  if (binder.backward) {
    binder.sums_delta = suits_summed_delta(problem, tiling) && binder.chunking.keys == problem.keys;
    passes::BackwardSetup setup(job, plan, {.walks_keys = true, .sums_delta = binder.sums_delta});
    setup.preprocess(job, plan);
    if (binder.sums_delta && problem.keys > tiling.keys) {
      const int64_t count =
          int64_t{setup.workspace.layout.tiles_of_a_copy} * Tiling::queries * DeltaTerm::kMostTiles;
      const auto terms = binder.delta_terms = plan.scratch.allocate<DeltaTerm>(count);
      plan.clears.push_back({[terms](const Bindings& bind) { return bind(terms); },
                             count * int64_t{sizeof(DeltaTerm)}});
    }
    binder.workspace = setup.workspace;
    binder.skip_lists = setup.skip_lists;
  } else {
    binder.skip_lists = passes::plan_mask(job, plan, {.keys = true});
    passes::plan_pack(job, plan, /*schedule=*/nullptr);
  }
  binder.scratch = binder.chunking.allocate(plan.scratch, problem, tiling, binder.backward);
  return binder;
}

// Its launches return at once, unless the repack pass has found values that the parts cannot hold.
void plan_stand_by(const Job& job, Plan& plan, Scratch<Magnitudes> magnitudes) {
  const size_t first = plan.launches.size();
  job.stand_by->launches({*job.stand_by, job.problem, job.card, job.scratch_limit}, plan);
  for (Launch& launch : std::span(plan.launches).subspan(first)) {
    launch.heads_left = {magnitudes.offset + int64_t{offsetof(Magnitudes, heads_left)}};
  }
}

// Chunks are cut from whole rectangles of scores, so a narrow band or short packed sequences leave
// launches with nothing to do.
double time_of_idle_chunks(const Job& job, const WorkEstimate& work) {
  const Problem& problem = job.problem;
  const double all = double(problem.batch) * problem.heads * problem.queries * problem.keys;
  const double visited = work.count() * work.steps * work.height * work.width;
  const int bytes = bytes_of(problem.dtypes.query) * (job.variant.pass == Pass::backward ? 2 : 1);
  return cute_attn::cost::model.time_of_a_chunk * bytes * std::max(all - 2 * visited, 0.0) /
         kScratchLimit;
}

}  // namespace

bool serves(const Problem& problem) {
  return problem.dtypes.is_fp32() || max(problem.dim, problem.dim_v) > kWidestFused;
}

double cost(const Tiling& tiling, const Job& job, double family_overhead) {
  using namespace cute_attn::cost;
  constexpr double kBytesToRepack = 8;
  const Problem& problem = job.problem;
  const bool backward = job.variant.pass == Pass::backward, is_fp32 = problem.dtypes.is_fp32();
  const auto work = backward && is_fp32
                        ? WorkEstimate::by_keys(problem, tiling.queries, tiling.keys)
                        : WorkEstimate::by_queries(problem, tiling.queries, tiling.keys);
  // Only the backward has products as wide as Q, which pay for whole tiles of columns.
  const int dims = round_up(problem.dim, backward ? tiling.columns : min(tiling.columns, 128)) +
                   round_up(problem.dim_v, tiling.columns);
  const double overhead =
      family_overhead + (backward ? backward_overhead() : forward_overhead(problem, work));
  const int count = backward ? kBackwardProducts : kForwardProducts;
  double mean = work_tile(job, work, overhead, count, dims);
  if (backward && tiling.differentiates_in_turn()) {
    // Only the scores pay for the keys that wider tiles waste, and only in their products.
    constexpr double kShareOfScores = 0.3;
    const auto square = WorkEstimate::by_queries(problem, tiling.queries, tiling.queries);
    const double needed =
        (square.steps + overhead) * tiling.queries / ((work.steps + overhead) * tiling.keys);
    mean *= kShareOfScores + (1 - kShareOfScores) * needed;
  }
  const double output_bytes = double(problem.query_count()) * problem.dim_v * sizeof(uint16_t);
  const bool reads_output = backward && !is_fp32 && !suits_summed_delta(problem, tiling);
  double products = all_work_tiles(job, work, mean);
  if (is_fp32) {
    // The scores of a few work tiles still spread over the card. Only a tile of a result's columns
    // has to walk them all.
    const double longest =
        2.0 * tiling.columns / (count * dims) * work.unevenness / model.speedup_of_walks;
    const double spread = double(work.count()) / job.sms() + 1 / (work.steps + overhead);
    products = std::min(products, mean * (longest + spread));
    if (problem.dim > 128) products /= model.speedup_of_deep_scores;
  }
  const double busy = products + time_of_bytes(job.card, reads_output * 2 * output_bytes);
  return (backward ? time_to_start(job) + busy : forward(job, work, busy, /*prefetches=*/true)) +
         (is_fp32 ? 8 : 2) * model.time_of_a_pass + time_of_idle_chunks(job, work) +
         time_of_bytes(job.card,
                       is_fp32 * kBytesToRepack * input_elements(problem, job.variant.pass)) +
         needs_fp64(problem) * kLastResort;
}

Report launches(const Tiling& tiling, const Job& job, Plan& plan,
                const std::function<void(int, MakeParams)>& plan_phase) {
  const Problem& problem = job.problem;
  const auto binder = std::make_shared<const Binder>(set_up(tiling, job, plan));
  if (problem.dtypes.is_fp32() && job.mask_gradient) {
    const auto [batch, heads, queries, keys] = *job.mask_gradient;
    plan.clears.push_back({[](const Bindings& bind) { return bind.call.grad_mask; },
                           int64_t{sizeof(float)} * batch * heads * queries * keys});
  }
  if (problem.dtypes.is_fp32() && !binder->fp64_only) {
    plan.launch(pass_kernel("sample_units", "fp32", kSampleThreads), 1,
                [binder](const Bindings& bind) { return binder->sample_params(bind); });
  }
  const ChunkPlanner planner{job, problem, plan, plan_phase, binder};
  binder->chunking.for_each(problem, [&](const Chunk& chunk) {
    binder->backward ? planner.backward(chunk) : planner.forward(chunk);
  });
  if (job.stand_by) plan_stand_by(job, plan, binder->scratch.magnitudes);
  return {job.resident_blocks(), binder->chunking.count(problem)};
}

}  // namespace cute_attn::unfused
