#include "sm80/decode.h"

#include "launch/cost.h"
#include "passes/decode_setup.h"

namespace cute_attn::sm80 {
namespace {

// Each of a warp's steps waits for memory once, however few blocks there are.
double time_of(const DecodeConfig& config, const Job& job, const WorkEstimate& work) {
  using cost::model;
  const double steps = std::ceil(work.steps * work.unevenness / config.warps);
  const double step =
      model.time_of_a_load * (job.variant.general ? model.general_load_slowdown : 1);
  const double waves = work.waves(work.count(), job.resident_blocks()) / work.unevenness;
  const double alone = steps * step + model.time_to_merge_a_column * config.dim;
  const double mean = cost::work_tile(job, work, model.steps_to_merge_warps, cost::kForwardProducts,
                                      2 * config.dim);
  const double products = work.waves(work.count(), job.card.sms) * mean;
  // The last blocks of several waves end too far apart to keep the memory busy.
  const double tail = !work.is_listed && work.count() > 2 * job.resident_blocks() ? alone : 0;
  // Listed tiles that share their keys drift apart, and then miss some of them in L2.
  const double rereading =
      work.is_listed && work.gqa.tiles() > 1
          ? model.keys_read_again *
                cost::time_of_bytes(job.card, cost::input_elements(job.problem, Pass::forward) *
                                                  bytes_of(job.problem.dtypes.key_value))
          : 0;
  // Where there are lengths, all kernels take that time.
  const double searching = job.problem.is_dense() && !config.dense ? model.time_to_find_lengths : 0;
  return rereading + searching +
         cost::forward(job, work, cost::overlapped(products, (waves - (tail > 0)) * alone),
                       /*prefetches=*/true) +
         tail;
}

WorkEstimate work_of(const DecodeConfig& config, const Job& job) {
  const WorkEstimate whole = WorkEstimate::gqa_packed(job.problem, config.queries, config.keys);
  WorkEstimate best = whole;
  double least = time_of(config, job, whole);
  const int most = min(job.resident_blocks() / whole.count(), whole.steps / 2);
  for (int splits = 2; splits <= most; splits += 1 + splits / 8) {
    const WorkEstimate work = whole.with_splits(splits);
    if (const double time = time_of(config, job, work); time < least) least = time, best = work;
  }
  return best;
}

}  // namespace

bool DecodeConfig::serves(const Job& job) const {
  return fp8 == job.problem.dtypes.has_fp8_cache() && (!dense || job.problem.is_dense());
}

double DecodeConfig::cost(const Job& job) const { return time_of(*this, job, work_of(*this, job)); }

Report DecodeConfig::launches(const Job& job, Plan& plan) const {
  const WorkEstimate work = work_of(*this, job);
  return passes::plan_decode(
      job, plan, job.kernel(/*follows_closely=*/work.is_listed), work,
      {.reads_skip_list = false, .steps_to_start = cost::model.steps_to_start_warps});
}

}  // namespace cute_attn::sm80
