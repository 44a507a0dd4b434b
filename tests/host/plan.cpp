// Every problem gets a plan that fits every kind of card, and every variant is in some plan.
#include "dispatch/plan.h"

#include <set>
#include <vector>

#include "expect.h"

using namespace cute_attn;

constexpr Card kCards[] = {
    {80, 108, 163 << 10}, {86, 84, 99 << 10},    {89, 128, 99 << 10},
    {90, 132, 227 << 10}, {100, 148, 227 << 10}, {120, 170, 99 << 10},
};

constexpr int kLengths[][2] = {{1, 4},     {4, 9000},  {40, 43},   {64, 65},     {129, 129},
                               {197, 197}, {256, 256}, {4096, 77}, {1024, 1027}, {20000, 20003}};
constexpr int kOnDevice[1] = {};  // Plans do not read it.

template <class Call>
bool throws(std::string_view part, Call call) {
  try {
    call();
  } catch (const std::runtime_error& error) {
    return std::string_view(error.what()).find(part) != std::string_view::npos;
  }
  return false;
}

void check_gqa_packing(const Plan& plan) {
  const Problem& problem = plan.problem;
  const auto& [rows, heads, packs, splits] = plan.gqa;
  EXPECT(rows * heads == plan.variant->geometry.queries && rows % GqaPacking::kWarpRows == 0);
  EXPECT(heads == 1 || rows >= problem.queries);
  EXPECT(packs * heads >= problem.group && plan.schedule.heads == packs * problem.kv_heads());
  EXPECT(plan.schedule.tiles == splits * ceil_div(problem.queries, rows));
}

void check(const Variant& variant, const Problem& problem, const Card& card) {
  const Geometry& geometry = variant.geometry;
  EXPECT(geometry.shared_bytes <= card.shared_bytes);
  EXPECT(variant.family == Family::sm80 || card.capability == 90);
  EXPECT(geometry.dim >= problem.dim && geometry.dim_v >= problem.dim_v);
  EXPECT(variant.general || problem.mask.type == Mask::Type::none);
  EXPECT(geometry.keys % Mask::kCellKeys == 0);
  if (variant.pass == Pass::mask_gradient) return;

  Plan plan(variant, problem, card);
  if (plan.is_unfused()) return;
  EXPECT(plan.blocks == plan.schedule.size() || plan.blocks == card.sms * variant.blocks_per_sm);
  EXPECT(!problem.is_cached() || geometry.decodes);
  const int batch = problem.batch, tiles = plan.schedule.batch * plan.schedule.tiles;
  if (geometry.decodes) {
    check_gqa_packing(plan);
  } else if (variant.pass == Pass::forward) {
    EXPECT(plan.schedule.heads == problem.heads);
    EXPECT(tiles == batch * ceil_div(problem.queries, geometry.queries));
  } else if (geometry.is_fp64()) {
    EXPECT(plan.blocks == batch * (2 * problem.kv_heads() * ceil_div(problem.keys, 16) +
                                   problem.heads * ceil_div(problem.queries, 16)));
    EXPECT(plan.workspace.dim == 0 && !problem.is_packed());
  } else {
    EXPECT(plan.schedule.heads == problem.kv_heads());
    EXPECT(tiles == batch * (geometry.whole_heads ? 1 : ceil_div(problem.keys, geometry.keys)));
    EXPECT(geometry.queries % QueryWarpTile::kQueries == 0);
    EXPECT(!geometry.all_keys || problem.keys <= geometry.keys);
    EXPECT(!geometry.accumulates_grad_q() || plan.workspace.dim >= problem.dim);
    EXPECT(!geometry.defers ||
           2 * plan.deferral.heads * plan.deferral.head_elements <=
               unfused::kScratchLimit + 4 * problem.query_count() * problem.dim);
    EXPECT(plan.place(nullptr) >= 4 * problem.query_count() * plan.workspace.dim);
  }
}

// Chunks tile the scores, keep groups whole or evenly cut, and stay within the memory bound.
void check_chunks(const Variant& variant, const Problem& problem) {
  Plan plan(variant, problem, kCards[3]);
  const bool backward = variant.pass == Pass::backward;
  const double heads = problem.batch * problem.heads;
  const double accumulators =
      4 * heads *
      (double(problem.queries) * problem.dim +
       double(problem.keys) * (problem.dim + problem.dim_v) / problem.group);
  EXPECT(plan.place(nullptr) <= unfused::kScratchLimit + backward * accumulators);
  double area = 0;
  plan.chunking.for_each(problem, [&](const unfused::Chunk& chunk) {
    area += double(chunk.heads.size()) * chunk.queries.size() * chunk.keys.size();
    EXPECT(chunk.queries.begin % variant.geometry.queries == 0 &&
           chunk.keys.begin % variant.geometry.keys == 0);
    EXPECT(chunk.kv_heads(problem).size() <= plan.chunking.kv_heads);
    EXPECT(!backward || chunk.kv_heads(problem).size() == 1 ||
           (chunk.heads.begin % problem.group == 0 && chunk.heads.end % problem.group == 0));
  });
  EXPECT(area == heads * problem.queries * problem.keys);
}

// At the sizes that test_packed.py counts on. A general variant knows only a batch's pre_post.
void check_packed_pre_post(const Variant& variant) {
  auto check = [&](Problem problem, int query_tokens, int key_tokens) {
    problem.query_lengths = {kOnDevice, query_tokens};
    problem.key_lengths = {kOnDevice, key_tokens};
    EXPECT((Plan(variant, problem, kCards[3]).pre_post.distance > 0) == variant.geometry.packed);
  };
  check({Dtype::bf16, 5, 80, 2, 333, 2500}, 753, 7000);
  check({Dtype::bf16, 5, 80, 2, 333, 2500, 64, 64, 1, {.right = 0, .bottom_right = true}}, 753,
        7000);
  check({Dtype::bf16, 2, 20, 1, 70, 2000}, 200, 2600);
}

// As measured on an H100: whole heads lose where the dQ that they carry falls out of L2, and
// deferring dQ loses where keys are many.
void check_ways_to_grad_q(std::span<const Variant* const> all) {
  auto chosen = [&](int length, int dim, bool is_causal) {
    Problem problem{Dtype::bf16, 64, 16, 1, length, length, dim, dim, 1};
    if (is_causal) problem.window.right = 0;
    return choose(Pass::backward, problem, kCards[3], all, {}).geometry;
  };
  EXPECT(chosen(128, 128, false).whole_heads && chosen(200, 128, true).whole_heads);
  EXPECT(chosen(385, 64, false).whole_heads && !chosen(512, 96, false).whole_heads);
  EXPECT(chosen(385, 128, false).defers && chosen(512, 128, true).defers);
  EXPECT(chosen(1024, 128, false).accumulates_grad_q());
}

// The passes of an fp32 call agree on their products, and those are in fp64 where they must be.
void check_arithmetic(const Variant& forward, const Problem& problem, const Card& card,
                      std::span<const Variant* const> all) {
  const bool in_fp64 = forward.geometry.is_fp64();
  if (unfused::is_too_small_to_split(problem)) {
    EXPECT(in_fp64 != problem.is_packed());
  } else {
    EXPECT(!in_fp64 || card.has_fast_fp64());
    EXPECT(problem.is_cached() ||
           choose(Pass::backward, problem, card, all, {}).geometry.is_fp64() == in_fp64);
  }
}

void check_targets() {
  constexpr int kSass[] = {80, 90};
  EXPECT(Targets{kSass, 0}.cover(86) && Targets{kSass, 0}.cover(90));
  EXPECT(!Targets{kSass, 0}.cover(120) && Targets{kSass, 80}.cover(120));
  EXPECT(throws("TORCH_CUDA_ARCH_LIST=12.0", [&] { require_covered({kSass, 0}, 120); }));
  EXPECT(throws("need 8.0 or later", [&] { require_covered({kSass, 80}, 75); }));
  constexpr int kAda[] = {89};
  EXPECT(!Targets{kAda, 0}.cover(86));
}

int main() {
  std::vector<const Variant*> all;
  for (const Variant& variant : kVariants) all.push_back(&variant);

  std::set<const Variant*> picked;
  for (const Card& card : kCards) {
    for (int dim = 8; dim <= 1024; dim += dim < 256 ? 8 : 192) {
      for (int dim_v = 32; dim_v <= 1024; dim_v += dim_v < 256 ? 32 : 248) {
        for (const auto& [queries, keys] : kLengths) {
          for (int options = 0; options < 24; ++options) {
            Problem problem{options & 4 ? Dtype::fp32 : Dtype::bf16,
                            16,
                            16,
                            queries == 4 || queries > 256 ? 4 : 1,
                            queries,
                            keys,
                            dim,
                            dim_v,
                            1};
            if (options & 1) problem.window.right = 0;
            if (options & 2 && options < 8) problem.mask.type = Mask::Type::element;
            if (options & 8) {
              problem.query_lengths = {kOnDevice, problem.batch * problem.queries};
              problem.key_lengths = {kOnDevice, problem.batch * problem.keys};
            }
            if (options & 16) problem.key_lengths.counts = kOnDevice;
            for (Pass pass : {Pass::forward, Pass::backward, Pass::mask_gradient}) {
              if (pass == Pass::mask_gradient &&
                  (options >= 8 ||
                   Plan(choose(Pass::backward, problem, card, all, {}), problem, card)
                       .sums_mask_gradient())) {
                continue;
              }
              if (pass == Pass::backward && problem.is_cached()) continue;
              const Variant& variant =
                  pass == Pass::mask_gradient
                      ? choose_mask_gradient(choose(Pass::backward, problem, card, all, {}),
                                             problem, card, all)
                      : choose(pass, problem, card, all, {});
              EXPECT(variant.pass == pass);
              if (pass == Pass::forward && problem.dtypes.is_fp32()) {
                check_arithmetic(variant, problem, card, all);
              }
              check(variant, problem, card);
              picked.insert(&variant);
            }
          }
        }
      }
    }
  }
  for (const Variant* variant : all) {
    if (!picked.contains(variant)) std::fprintf(stderr, "never picked: %s\n", variant->name.data());
  }
  EXPECT(picked.size() == all.size());
  check_ways_to_grad_q(all);

  for (const Variant* variant : all) {
    if (variant->geometry.can_fuse_pre_post) check_packed_pre_post(*variant);
    if (variant->geometry.columns == 0) continue;
    for (int queries : {1, 500, 3000, 8192, 163840}) {
      for (int keys : {1, 500, 5000, 163840, 3000000}) {
        for (int group : {1, 6, 24}) {
          const int dim = variant->geometry.dim;
          check_chunks(*variant, {Dtype::bf16, 3, 24, group, queries, keys, dim, dim, 1});
        }
      }
    }
  }

  const Problem problem{Dtype::bf16, 1, 1, 1, 1, 1, 64, 64, 1, {}};
  EXPECT(throws("no forward kernel", [&] { choose(Pass::forward, problem, kCards[0], {}, {}); }));
  EXPECT(throws("this card has 8.0",
                [&] { choose(Pass::forward, problem, kCards[0], all, {Family::sm90}); }));
  for (Family family : {Family::sm80, Family::sm90}) {
    EXPECT(choose(Pass::backward, problem, kCards[3], all, {family}).family == family);
  }
  check_targets();
}
