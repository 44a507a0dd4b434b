// Particular calls get the variants and the passes that suit them.
#include "planning.h"

// As measured on an H100, whole heads lose where the dQ that they carry falls out of L2, and
// deferring dQ loses where keys are many.
void check_ways_to_grad_q() {
  auto takes = [](std::string_view feature, int length, int dim, bool is_causal) {
    Problem problem{Dtype::bf16, 64, 16, 1, length, length, dim, dim, 1};
    if (is_causal) problem.window.right = 0;
    return has(*Planner{kH100, all_variants()}.choose(problem, {Pass::backward}).main, feature);
  };
  EXPECT(takes("whole_heads", 128, 128, false) && takes("whole_heads", 200, 128, true));
  EXPECT(takes("whole_heads", 385, 64, false) && !takes("whole_heads", 512, 96, false));
  EXPECT(takes("defers", 385, 128, false) && takes("defers", 512, 128, true));
  EXPECT(takes("fuses_pre_post", 1024, 128, false));
}

// As measured on an H100, fusing the passes loses with short work tiles, and with few waves.
void check_fusing() {
  auto fuses = [](int batch, int queries) {
    const Problem problem{Dtype::bf16, batch, 16, 1, queries, 2048, 64, 64, 1};
    const Planner planner{kH100, all_variants()};
    const Request request{Pass::backward};
    return planner.plan(problem, request, planner.choose(problem, request))
               .report.pre_post_distance > 0;
  };
  EXPECT(fuses(8, 2048) && !fuses(8, 256) && !fuses(2, 2048));
}

// As measured on an H100, pairs win on long walks, and lose what their wide tiles waste of a band.
void check_pairs() {
  auto cluster_of = [](int length, Window window, Card card = kH100) {
    const Problem problem{Dtype::bf16, 4, 16, 1, length, length, 128, 128, 1, window};
    return Planner{card, all_variants()}.choose(problem, {Pass::backward}).main->cluster;
  };
  EXPECT(cluster_of(4096, {}) == 2 && cluster_of(8192, {.right = 0}) == 2);
  EXPECT(cluster_of(1024, {.right = 0}) == 1 && cluster_of(8192, {.left = 1024, .right = 0}) == 1);
  EXPECT(cluster_of(4096, {}, {90, 1, kH100.shared_bytes}) == 1);
}

// test_packed.py counts on these sizes. A general variant fuses the passes for dense calls only.
void check_packed_pre_post(const Variant& variant) {
  auto check = [&](Problem problem, int query_tokens, int key_tokens) {
    problem.query_lengths = {kOnDevice, query_tokens};
    problem.key_lengths = {kOnDevice, key_tokens};
    EXPECT((plan_of(variant, problem, kH100).report.pre_post_distance > 0) ==
           has(variant, "packed"));
  };
  check({Dtype::bf16, 5, 80, 2, 333, 2500}, 753, 7000);
  check({Dtype::bf16, 5, 80, 2, 333, 2500, 64, 64, 1, {.right = 0, .bottom_right = true}}, 753,
        7000);
  check({Dtype::bf16, 2, 20, 1, 70, 2000}, 200, 2600);
}

// A video's work tiles are sorted, and its scratch is within the bound of docs/api.md.
void check_video(int block) {
  Problem problem{Dtype::bf16, 1, 24, 1, 115200, 115200, 128, 128, 1};
  problem.mask.bits = sweep::sparse_mask_of(problem, block);
  const Planner planner{kH100, all_variants()};
  for (Pass pass : {Pass::forward, Pass::backward}) {
    const Choice choice = planner.choose(problem, {pass});
    const Plan plan = planner.plan(problem, {pass}, choice);
    const int64_t floats = pass == Pass::backward ? problem.query_count() * (problem.dim + 4) : 0;
    const int64_t tiles = int64_t{problem.heads} * ceil_div(problem.queries, choice.main->queries) *
                          ceil_div(problem.keys, choice.main->keys);
    EXPECT(choice.main->mask == PlainMask::bits && launches(plan, "sort"));
    EXPECT(plan.scratch.bytes() < 4 * (floats + tiles) + (1 << 20));
  }
  // Only whole blocks call for a tile as small as they are.
  EXPECT(planner.choose(problem, {Pass::forward}).main->queries == block);
  EXPECT(planner.choose(problem, {Pass::backward}).main->keys == block);
  problem.mask.bits.pattern_count += 5;
  EXPECT(planner.choose(problem.without_addresses(), {Pass::forward}).main->queries == 128);
}

// A summary that the call brings is not made again.
void check_given_summary() {
  Problem problem{Dtype::bf16, 4, 32, 1, 4096, 4096, 128, 128, 1};
  problem.mask = sweep::mask_of(Mask::Type::element, {4, 1, 4096, 4096}, problem);
  const Planner planner{kH100, all_variants()};
  for (bool is_given : {false, true}) {
    if (is_given) problem.mask.place_summary(sweep::address(30));
    const Request request{Pass::backward};
    const Plan plan = planner.plan(problem, request, planner.choose(problem, request));
    EXPECT(launches(plan, "summarize") != is_given && launches(plan, "bound_scores") != is_given);
    EXPECT(launches(plan, "build_skip_list"));
  }
}

// The blocks of a row wait for each other's sums, so no wave may end inside a row. The LSE of ring
// attention is over more keys than the call has, and so is its delta.
void check_summed_delta() {
  Card card = kH100;
  card.sms = 131;
  const Planner planner{card, all_variants()};
  const Request request{Pass::backward};
  for (int tiles : {2, 3, 4, 5}) {
    for (bool has_own_lse : {false, true}) {
      Problem problem{Dtype::bf16, 8, 8, 1, 1000, 256 * tiles, 1024, 1024, 1};
      problem.has_own_lse = has_own_lse;
      const Plan plan = planner.plan(problem, request, planner.choose(problem, request));
      const bool sums = !plan.clears.empty();
      EXPECT(sums == (has_own_lse && tiles <= 4));
      EXPECT(!sums || plan.launches[plan.setup_launches].blocks % tiles == 0);
    }
  }
}

// On a long call, an SM gets at least eight warps, however little shared memory it has.
void check_occupancy() {
  for (const Card& card : cards::kAll) {
    for (Pass pass : {Pass::forward, Pass::backward}) {
      for (int dim : {64, 128, 256}) {
        if (pass == Pass::backward && dim == 256 && card.shared_bytes < kA100.shared_bytes)
          continue;
        const Problem problem{Dtype::bf16, 4, 16, 1, 8192, 8192, dim, dim, 1};
        const Variant& variant = *Planner{card, all_variants()}.choose(problem, {pass}).main;
        EXPECT(Job{variant, problem, card}.blocks_per_sm() * variant.threads >= 256);
      }
    }
  }
}

Plan masked_backward(int batch, int length, Mask::Type type, bool with_gradient = false) {
  Problem problem{Dtype::bf16, batch, 16, 1, length, length, 64, 64, 1};
  const MaskShape shape{1, 1, length, length};
  problem.mask = sweep::mask_of(type, shape, problem);
  Request request{Pass::backward};
  if (with_gradient) request.mask_gradient = shape;
  const Planner planner{kH100, all_variants()};
  return planner.plan(problem, request, planner.choose(problem, request));
}

// As measured on an H100, small calls lose by each pass that they could do without.
void check_passes_of_small_calls() {
  EXPECT(masked_backward(1, 64, Mask::Type::element).launches.size() == 2);
  EXPECT(!launches(masked_backward(1, 400, Mask::Type::element), "summarize"));
  EXPECT(launches(masked_backward(32, 512, Mask::Type::element), "bound_scores"));
  EXPECT(!launches(masked_backward(1, 200, Mask::Type::boolean), "build_skip_list"));
  EXPECT(launches(masked_backward(32, 256, Mask::Type::boolean), "build_skip_list"));
}

// A mask's gradient can run beside the backward only if no launch that waits lies between them.
void check_order_of_mask_gradient() {
  const Plan plan = masked_backward(1, 200, Mask::Type::element, /*with_gradient=*/true);
  const auto kernel = [&](int index) { return plan.launches[plan.setup_launches + index].kernel; };
  EXPECT(plan.launches.size() == plan.setup_launches + 4);
  EXPECT(kernel(1).name.starts_with("sm80_mask_gradient") && kernel(1).follows_closely);
  EXPECT(kernel(2).name == "postprocess" && kernel(3).name == "sum_partials");
}

int main() {
  check_ways_to_grad_q();
  check_fusing();
  check_pairs();
  for (const Variant* variant : all_variants()) {
    if (has(*variant, "fuses_pre_post")) check_packed_pre_post(*variant);
  }
  for (int block : {64, 128}) check_video(block);
  check_given_summary();
  check_passes_of_small_calls();
  check_order_of_mask_gradient();
  check_summed_delta();
  check_occupancy();
}
