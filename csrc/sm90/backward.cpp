#include "sm90/backward.h"

#include "launch/backward_work.h"
#include "sm90/backward_setup.h"
#include "sm90/cost.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {
namespace {

WorkEstimate whole_heads_of(const Job& job) {
  return WorkEstimate::by_keys(job.problem, job.variant.queries, job.variant.keys).whole_heads();
}

// Such a variant writes only the rows of dQ that see a key. And over several tiles of keys, each
// block needs scratch for the dQ of a whole GQA group.
bool suits_whole_heads(const Problem& problem, int tile_keys) {
  constexpr int kMostQueries = 1024;
  const Band band = problem.longest_band();
  return !band.seen_by({0, 1}).empty() && !band.seen_by({band.rows - 1, band.rows}).empty() &&
         (problem.keys <= tile_keys || int64_t{problem.group} * problem.queries <= kMostQueries);
}

// Blocks that take whole heads meet Q, dO and their sums of dQ again at each later tile of keys,
// which is cheap only while all of those fit L2.
double cost_of_carrying(const BackwardConfig& config, const Job& job, const WorkEstimate& work) {
  constexpr double kBytesHeld = 8;  // An element takes so many in Q, dO and the sum.
  const double usable_l2 = cost::model.usable_l2 * job.card.l2_bytes;
  const double first_steps =
      double(job.problem.group) * ceil_div(job.problem.queries, config.queries);
  const int tile = config.queries * config.dim;
  const double held = min(work.count(), job.card.sms) * first_steps * tile * kBytesHeld;
  const double bytes = cost::model.bytes_to_carry_in_l2 +
                       cost::model.bytes_to_carry_past_l2 * std::max(1 - usable_l2 / held, 0.0);
  return cost::time_of_bytes(
      job.card, max(work.count(), job.card.sms) * (work.steps - first_steps) * tile * bytes);
}

}  // namespace

bool BackwardConfig::serves(const Job& job) const {
  const Problem& problem = job.problem;
  // A block that carries dQ cannot skip a hidden tile of keys.
  if (whole_heads && mask == PlainMask::keys && problem.keys > keys) return false;
  if (whole_heads) return problem.is_dense() && suits_whole_heads(problem, keys);
  return job.variant.general ||
         (problem.deterministic == ordered && (packed || !problem.is_packed()));
}

double BackwardConfig::cost(const Job& job) const {
  if (!whole_heads)
    return cost::accumulating_backward(
        job, cost::BackwardWork(job).time + cost::model.time_to_set_up_tma);
  const WorkEstimate work = whole_heads_of(job);
  const double overhead = cost::backward_overhead(ceil_div(job.problem.keys, keys));
  const double mean = cost::work_tile(job, work, overhead, cost::kBackwardProducts, dim + dim_v);
  const double busy = cost::all_work_tiles(job, work, mean) + cost::model.time_to_set_up_tma;
  return cost::storing_backward(job, busy) + cost_of_carrying(*this, job, work);
}

Report BackwardConfig::launches(const Job& job, Plan& plan) const {
  const Problem& problem = job.problem;
  const WorkEstimate work = whole_heads ? whole_heads_of(job) : cost::BackwardWork(job).work;
  Scratch<float> carried;
  if (whole_heads && problem.keys > keys) {
    const int64_t rows = problem.group * round_up(problem.queries, queries);
    carried = plan.scratch.allocate<float>(min(work.count(), job.resident_blocks()) * rows * dim);
  }

  passes::BackwardSetup setup(
      job, plan, {.run = kVectorRun, .adds_grad_q = !whole_heads, .splits = work.splits});
  // A semaphore is released a step late, by a producer warp that needs about as long again. And a
  // third warpgroup runs up to two steps behind the others.
  setup.schedule_key_tiles(job, plan, work, /*steps_behind=*/dq_warps > 0 ? 6 : 3);
  const bool may_fuse = can_fuse_pre_post() && packed == problem.is_packed();
  const int blocks = plan_persistent_backward(job, plan, setup, work, may_fuse);
  plan.launch(job.kernel(), blocks, [config = *this, setup, carried](const Bindings& bind) {
    const Tensors& call = bind.call;
    const Extents extents(call.problem, config.dim, config.dim_v);
    return Params{load_params(config.spec(), setup, bind),
                  config.whole_heads ? extents.q.map(bind, call.grad_q, kWarpRows) : TensorMap{},
                  extents.k.map(bind, call.grad_k, kWarpRows),
                  extents.v.map(bind, call.grad_v, kWarpRows), bind(carried)};
  });
  setup.postprocess(job, plan);
  return {blocks, work.splits.count(), setup.pre_post.distance};
}

}  // namespace cute_attn::sm90
