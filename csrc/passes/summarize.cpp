#include "passes/summarize.h"

#include "launch/cost.h"
#include "passes/image.h"

namespace cute_attn::passes {
namespace {

struct PlannedFills {
  Scratch<uint8_t> depths, is_anchored;
  Scratch<uint32_t> anchors;
  Scratch<SquaredNorms> norms;
  int norm_count = 0;

  Fills bound(const Bindings& bind) const {
    return {bind(depths), bind(anchors), bind(is_anchored), bind(norms), norm_count};
  }
};

// Skipping fills takes a launch and a reading of Q and K, which only a call with many scores
// repays. ALiBi moves scores by more than the norms tell, and a mask for each head that the batch
// shares is a learned bias.
PlannedFills plan_fills(const Job& job, Plan& plan) {
  constexpr int kBlocksPerSm = 2;
  const Problem& problem = job.problem;
  const Mask& mask = problem.mask;
  const double inputs =
      cost::input_elements(problem, Pass::forward) * bytes_of(problem.dtypes.query);
  const double time_to_bound =
      2 * cost::model.time_of_a_pass + cost::time_of_bytes(job.card, inputs * 2 / 3);
  if (!mask.is_additive() || problem.alibi.is_on() ||
      (mask.heads > 1 && mask.batches < problem.batch) ||
      job.variant.cost(job) < (mask.is_key_mask() ? 4 : 2.5) * time_to_bound) {
    return {};
  }
  const int blocks = kBlocksPerSm * job.card.sms;
  return {plan.scratch.allocate<uint8_t>(mask.cell_count()),
          plan.scratch.allocate<uint8_t>(mask.planes() * mask.cell_rows),
          plan.scratch.allocate<uint32_t>(mask.cell_count()),
          plan.scratch.allocate<SquaredNorms>(blocks), blocks};
}

void plan_summary(const Problem& problem, Plan& plan, const PlannedFills& fills) {
  constexpr int kWarps = kMaskThreads / 32;
  const Mask& mask = problem.mask;
  plan.derived.mask_bits = plan.scratch.allocate<uint16_t>(mask.word_count());
  plan.derived.mask_cells = plan.scratch.allocate<uint8_t>(mask.cell_count());
  const std::string_view dtype = mask.type == Mask::Type::boolean ? "bool"
                                 : mask.type == Mask::Type::fp32  ? "fp32"
                                                                  : name_of(problem.dtypes.query);
  plan.launch(pass_kernel("summarize", dtype, kMaskThreads),
              (summary_warps(mask) + kWarps - 1) / kWarps, [fills](const Bindings& bind) {
                return SummaryParams{bind.call.problem, fills.bound(bind)};
              });
  if (!fills.norms) return;
  plan.launch(pass_kernel("bound_scores", name_of(problem.dtypes.query), kNormThreads),
              fills.norm_count,
              [fills](const Bindings& bind) { return BoundParams{bind.call, fills.bound(bind)}; });
}

// Plans what these walks need of a dense mask's summary.
PlannedFills plan_dense_mask(const Job& job, Plan& plan, Walks walks) {
  const Problem& problem = job.problem;
  const Mask& mask = problem.mask;
  const bool skips = walks.queries || walks.keys;
  const PlannedFills fills = skips ? plan_fills(job, plan) : PlannedFills{};
  // A skip list is built from a key mask itself, unless that is long. Any other bool mask is read
  // only as the summary's bits.
  constexpr int kLongestUnsummarized = 4096;
  if (mask.is_key_mask() ? fills.norms || (skips && problem.keys > kLongestUnsummarized)
                         : skips || walks.cells || !mask.is_additive()) {
    plan_summary(problem, plan, fills);
  }
  return fills;
}

PlannedSkipList plan_skip_list(const Job& job, Plan& plan, const PlannedFills& fills,
                               bool rows_are_keys) {
  const Problem& problem = job.problem;
  const Mask& mask = problem.mask;
  const SkipList layout = SkipList::make(mask, rows_are_keys, problem.queries, problem.keys,
                                         job.variant.queries, job.variant.keys);
  const PlannedSkipList list{layout, plan.scratch.allocate<int>(layout.size(mask))};
  plan.launch(pass_kernel("build_skip_list", name_of(problem.dtypes.query), kMaskThreads),
              mask.planes() * layout.rows, [list, fills](const Bindings& bind) {
                const Problem& problem = bind.call.problem;
                return SkipListParams{problem.mask, bind(list), fills.bound(bind), problem.scale,
                                      problem.keys};
              });
  return list;
}

}  // namespace

SkipLists plan_mask(const Job& job, Plan& plan, Walks walks) {
  const Problem& problem = job.problem;
  const Mask& mask = problem.mask;
  if (!mask.exists()) return {};
  // A small call would take longer to find the hidden tiles than to visit them. An additive mask
  // then saves its summary too.
  constexpr int kFewKeys = 512, kFewKeysOfAKeyMask = 2048;
  constexpr double kLeastTimeToSkip = 30;
  const bool is_small = problem.keys <= (mask.is_key_mask() ? kFewKeysOfAKeyMask : kFewKeys) &&
                        job.variant.cost(job) < kLeastTimeToSkip;
  if (problem.keys <= job.variant.keys ||
      (is_small && (mask.is_additive() || problem.keys <= kFewKeys / 2)))
    walks = {};
  const PlannedFills fills = mask.is_sparse() ? PlannedFills{} : plan_dense_mask(job, plan, walks);
  SkipLists lists;
  if (walks.queries) lists.queries = plan_skip_list(job, plan, fills, /*rows_are_keys=*/true);
  if (walks.keys) lists.keys = plan_skip_list(job, plan, fills, /*rows_are_keys=*/false);
  return lists;
}

}  // namespace cute_attn::passes
