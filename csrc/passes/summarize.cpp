#include "passes/summarize.h"

#include "launch/variant.h"
#include "passes/image.h"

namespace cute_attn::passes {
namespace {

void plan_summary(const Problem& problem, Plan& plan) {
  constexpr int kWarps = kMaskThreads / 32;
  const Mask& mask = problem.mask;
  plan.derived.mask_bits = plan.scratch.allocate<uint16_t>(mask.word_count());
  plan.derived.mask_cells = plan.scratch.allocate<uint8_t>(mask.cell_count());
  const std::string_view dtype = mask.type == Mask::Type::boolean ? "bool"
                                 : mask.type == Mask::Type::fp32  ? "fp32"
                                                                  : name_of(problem.dtypes.query);
  plan.launch(pass_kernel("summarize", dtype, kMaskThreads),
              (summary_warps(mask) + kWarps - 1) / kWarps,
              [](const Bindings& bind) { return bind.call.problem; });
}

PlannedSkipList plan_skip_list(const Job& job, Plan& plan, bool rows_are_keys) {
  const Problem& problem = job.problem;
  const Mask& mask = problem.mask;
  const SkipList layout = SkipList::make(mask, rows_are_keys, problem.queries, problem.keys,
                                         job.variant.queries, job.variant.keys);
  const PlannedSkipList list{layout, plan.scratch.allocate<int>(layout.size(mask))};
  plan.launch(
      pass_kernel("build", "skip_list", kMaskThreads), mask.planes() * layout.rows,
      [list](const Bindings& bind) { return SkipListParams{bind.call.problem.mask, bind(list)}; });
  return list;
}

}  // namespace

SkipLists plan_mask(const Job& job, Plan& plan, Walks walks) {
  const Problem& problem = job.problem;
  if (problem.mask.type == Mask::Type::none) return {};
  if (problem.keys <= job.variant.keys) walks = {};
  // Kernels read a bool mask only as the summary's bits.
  if (walks.queries || walks.keys || problem.mask.type == Mask::Type::boolean) {
    plan_summary(problem, plan);
  }
  SkipLists lists;
  if (walks.queries) lists.queries = plan_skip_list(job, plan, /*rows_are_keys=*/true);
  if (walks.keys) lists.keys = plan_skip_list(job, plan, /*rows_are_keys=*/false);
  return lists;
}

}  // namespace cute_attn::passes
