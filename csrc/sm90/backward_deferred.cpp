#include "sm90/backward_deferred.h"

#include "launch/backward_work.h"
#include "sm90/backward_setup.h"
#include "sm90/cost.h"

namespace cute_attn::sm90 {
namespace {

using Config = DeferredBackwardConfig;

constexpr int kProducts = cost::kBackwardProducts - 1;

// The K/V heads of the batch run in chunks, whose dS fits the scratch. Each chunk has two launches.
struct HeadChunks {
  WorkEstimate by_keys, by_queries;  // These are the work tiles of the two launches.
  DeferredScores scores;
  int blocks;
  int all_heads, heads;  // These count the K/V heads of the batch, and of a chunk.
  double head_elements;  // The dS of one K/V head has so many.
  bool fits;

  // Beyond `limit` bytes, dS may take the room of the accumulators that it replaces. A lower
  // limit, as tests set, shrinks both.
  HeadChunks(const Job& job, int64_t limit)
      : by_keys(WorkEstimate::by_keys(job.problem, Config::queries, Config::keys)),
        by_queries(WorkEstimate::by_queries(job.problem, DeferredScores::kGradQRows, Config::keys)),
        scores(DeferredScores::make(by_keys.band, Config::keys, Config::queries)),
        blocks(job.resident_blocks()),
        all_heads(job.problem.batch * job.problem.kv_heads()),
        head_elements(double(scores.lines()) * max(scores.line, 1) * job.problem.group *
                      Config::keys * Config::queries) {
    const double fraction = double(limit) / kScratchLimit;
    const double room =
        (limit + fraction * 4 * job.problem.query_count() * job.problem.dim) / sizeof(*scores.data);
    fits = head_elements <= room;
    const int most = heads = std::clamp<double>(room / head_elements, 1, all_heads);
    by_keys =
        cost::BackwardWork(job, cost::backward_overhead(), kProducts, double(most) / all_heads)
            .work;
    if (most == all_heads) return;
    // A few heads less may fill the card's waves better.
    constexpr int kCandidates = 12;
    for (int fewer = most - 1; fewer > max(most - kCandidates, 0); --fewer) {
      if (waves(by_keys, fewer) < waves(by_keys, heads)) heads = fewer;
    }
  }

  int count() const { return ceil_div(all_heads, heads); }
  Range kv_heads(int chunk) const { return {chunk * heads, min((chunk + 1) * heads, all_heads)}; }

  // Sums the waves of one of the two launches over chunks of `size` heads.
  double waves(const WorkEstimate& work, int size) const {
    constexpr double kWavesToLaunch = 0.1;
    const int per_head = work.count() / all_heads;
    return summed_over_tiles(all_heads, size, [&](int count) {
      return work.waves(count * per_head, blocks) + kWavesToLaunch;
    });
  }
};

}  // namespace

bool Config::serves(const Job& job) const { return job.problem.is_dense(); }

double Config::cost(const Job& job) const {
  using namespace cost;
  const HeadChunks chunks(job, kScratchLimit);
  if (!chunks.fits) return INFINITY;

  const WorkEstimate& first = chunks.by_keys;
  const double busy = chunks.waves(first, chunks.heads) *
                          work_tile(job, first, backward_overhead(), kProducts, dim + dim_v) +
                      BackwardWork::time_of_sums(job, first.splits.count());
  const double stored_bytes = 2.0 * first.count() * first.steps * first.height * first.width;

  const WorkEstimate& second = chunks.by_queries;
  const double step =
      second.height * second.width *
      std::max(2 * dim * kReferenceSms / (model.deferred_tflops * 1e6 * job.card.tensor_speed),
               time_of_bytes(job.card, 2 * job.card.sms));
  return overlapped(busy, backward_traffic(job, stored_bytes)) +
         chunks.waves(second, chunks.heads) * (second.steps + 1) * step + model.time_of_a_pass +
         2 * model.time_to_set_up_tma + time_to_start_and_end_backward(job);
}

Report Config::launches(const Job& job, Plan& plan) const {
  const Problem& problem = job.problem;
  const HeadChunks chunks(job, job.scratch_limit);
  const auto grad_scores = plan.scratch.allocate<uint16_t>(chunks.heads * chunks.head_elements);
  const Schedule by_keys = chunks.by_keys.schedule(problem, /*skips_tiles=*/false, chunks.blocks);
  const Schedule by_queries =
      chunks.by_queries.schedule(problem, /*skips_tiles=*/false, chunks.blocks);
  passes::BackwardSetup setup(job, plan, {.run = kVectorRun, .splits = chunks.by_keys.splits});
  setup.schedule = {by_keys};
  setup.preprocess(job, plan, /*draws_tiles=*/true);

  for (int i = 0; i < 2 * chunks.count(); ++i) {
    const Range kv_heads = chunks.kv_heads(i / 2);
    auto times = [&](int factor) { return Range{kv_heads.begin * factor, kv_heads.end * factor}; };
    const Range heads = times(problem.group);
    DeferredScores scores = chunks.scores;
    scores.first_head = heads.begin;
    scores.is_complete = i % 2 == 1;
    const Schedule schedule =
        scores.is_complete ? by_queries.only(heads) : by_keys.only(times(setup.splits.of_group));
    setup.schedule->layout = schedule;
    plan.launch(job.kernel(), min(schedule.size(), chunks.blocks),
                [spec = spec(), setup, scores, grad_scores](const Bindings& bind) {
                  Params params{load_params(spec, setup, bind), scores};
                  params.deferred.data = bind(grad_scores);
                  return params;
                });
  }
  setup.postprocess(job, plan);
  return {chunks.blocks, chunks.count() * setup.splits.count()};
}

}  // namespace cute_attn::sm90
