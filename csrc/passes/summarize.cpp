#include "passes/summarize.h"

#include "launch/cost.h"
#include "passes/image.h"

namespace cute_attn::passes {
namespace {

constexpr int kMostNormBlocks = 512;

// A summary has each cell's bits, a byte each for its flags, its depth and its row's anchoring, a
// spare one, and its anchors. The norms follow. cute_attn/_ops/summary.py has the same size.
constexpr int kBytesPerCell = Mask::kCellQueries * sizeof(uint16_t) + 4 + sizeof(uint32_t);

struct PlannedFills {
  int norm_count = 0;  // It is 0 if fills are not skipped.

  Fills bound(const Bindings& bind) const {
    if (norm_count == 0) return {};
    const Mask& mask = bind.call.problem.mask;
    const int64_t cells = mask.cell_count();
    auto* anchors = reinterpret_cast<uint32_t*>(mask.cells + 4 * cells);
    return {mask.cells + cells, anchors, mask.cells + 2 * cells,
            reinterpret_cast<SquaredNorms*>(anchors + cells), norm_count};
  }
};

// ALiBi moves scores by more than the norms tell, and a mask for each head that the batch shares is
// a learned bias.
PlannedFills possible_fills(const Problem& problem, const Card& card) {
  const Mask& mask = problem.mask;
  if (!mask.is_additive() || problem.alibi.is_on() ||
      (mask.heads > 1 && mask.batches < problem.batch)) {
    return {};
  }
  return {min(kNormBlocksPerSm * card.sms, kMostNormBlocks)};
}

// Returns the time of a forward's products if they filled the card. Skipping saves a part of that,
// and nothing of a kernel's start or of its longest walk. A backward has more products, but smaller
// calls leave more of them to idle SMs, so it gains from the same size on.
double time_of_products(const Job& job) {
  const Problem& problem = job.problem;
  const double flop = double(cost::kForwardProducts) * problem.query_count() * problem.keys *
                      max(problem.dim + problem.dim_v, 128);
  return cost::time_of_flop(job, flop) / job.sms();
}

double time_of_inputs(const Job& job) {
  const Problem& problem = job.problem;
  return cost::time_of_bytes(
      job.card, cost::input_elements(problem, Pass::forward) * bytes_of(problem.dtypes.query));
}

// A small call would take longer to find the hidden tiles than to visit them. An additive mask then
// saves its summary too.
bool repays_skipping(const Job& job) {
  const Mask& mask = job.problem.mask;
  const int few_keys = !mask.is_additive() ? 256 : mask.is_key_mask() ? 2048 : 512;
  const double least_time = cost::model.least_time_to_skip * (mask.is_additive() ? 3 : 1);
  // Decoding is bound by memory, and saves the keys that it skips.
  const double time = std::max(time_of_products(job), time_of_inputs(job) / 2);
  return job.problem.keys > job.variant.keys && (job.problem.keys > few_keys || time >= least_time);
}

// Skipping fills takes a launch and a reading of Q and K, which only many scores repay.
bool repays_bounding(const Job& job) {
  return time_of_products(job) >= 2 * cost::model.time_of_a_pass + time_of_inputs(job) * 2 / 3;
}

void launch_summary(const Problem& problem, Plan& plan, PlannedFills fills) {
  constexpr int kWarps = kMaskThreads / 32;
  const Mask& mask = problem.mask;
  const std::string_view dtype = mask.type == Mask::Type::boolean ? "bool"
                                 : mask.type == Mask::Type::fp32  ? "fp32"
                                                                  : name_of(problem.dtypes.query);
  plan.launch(pass_kernel("summarize", dtype, kMaskThreads),
              (summary_warps(mask) + kWarps - 1) / kWarps, [fills](const Bindings& bind) {
                return SummaryParams{bind.call.problem, fills.bound(bind)};
              });
  if (fills.norm_count == 0) return;
  plan.launch(pass_kernel("bound_scores", name_of(problem.dtypes.query), kNormThreads),
              fills.norm_count,
              [fills](const Bindings& bind) { return BoundParams{bind.call, fills.bound(bind)}; });
}

// Plans what these walks need of a dense mask's summary, unless the call has brought that.
PlannedFills plan_dense_mask(const Job& job, Plan& plan, Walks walks) {
  const Problem& problem = job.problem;
  const Mask& mask = problem.mask;
  PlannedFills fills = possible_fills(problem, job.card);
  if (mask.is_summarized()) return fills;
  const bool skips = walks.queries || walks.keys;
  if (fills.norm_count > 0 && !(skips && repays_bounding(job))) fills = {};
  // A skip list is built from a key mask itself, unless that is long. Any other bool mask is read
  // only as the summary's bits.
  constexpr int kLongestUnsummarized = 4096;
  if (mask.is_key_mask() ? fills.norm_count > 0 || (skips && problem.keys > kLongestUnsummarized)
                         : skips || walks.cells || !mask.is_additive()) {
    plan.derived.mask_summary = plan.scratch.allocate<char>(summary_bytes(mask));
    launch_summary(problem, plan, fills);
  }
  return fills;
}

PlannedSkipList plan_skip_list(const Job& job, Plan& plan, PlannedFills fills, bool rows_are_keys) {
  const Problem& problem = job.problem;
  const Mask& mask = problem.mask;
  const SkipList layout = SkipList::make(mask, rows_are_keys, problem.queries, problem.keys,
                                         job.variant.queries, job.variant.keys);
  const int64_t rows = mask.bits.planes() * layout.rows;
  const PlannedSkipList list{layout, plan.scratch.allocate<int>(layout.size(mask)),
                             plan.scratch.allocate<int>(mask.is_sparse() ? rows : 0)};
  // A tile has too few blocks to divide among warps.
  const int threads = mask.is_sparse() ? 32 : kMaskThreads;
  plan.launch(pass_kernel("build_skip_list", name_of(problem.dtypes.query), threads), rows,
              [list, fills](const Bindings& bind) {
                const Problem& problem = bind.call.problem;
                const Band band = problem.longest_band();
                return SkipListParams{
                    problem.mask,      bind(list),
                    fills.bound(bind), problem.scale,
                    problem.keys,      list.layout.rows_are_keys ? band.transposed() : band,
                    bind(list.steps)};
              });
  return list;
}

}  // namespace

int64_t summary_bytes(const Mask& mask) {
  return mask.cell_count() * kBytesPerCell + kMostNormBlocks * sizeof(SquaredNorms);
}

Plan plan_summary(const Problem& problem, const Card& card) {
  Plan plan;
  launch_summary(problem, plan, possible_fills(problem, card));
  return plan;
}

SkipLists plan_mask(const Job& job, Plan& plan, Walks walks) {
  const Problem& problem = job.problem;
  const Mask& mask = problem.mask;
  if (!mask.exists()) return {};
  if (!repays_skipping(job)) walks = {};
  const PlannedFills fills = mask.is_sparse() ? PlannedFills{} : plan_dense_mask(job, plan, walks);
  SkipLists lists;
  if (walks.queries) lists.queries = plan_skip_list(job, plan, fills, /*rows_are_keys=*/true);
  if (walks.keys) lists.keys = plan_skip_list(job, plan, fills, /*rows_are_keys=*/false);
  return lists;
}

}  // namespace cute_attn::passes
