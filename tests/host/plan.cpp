// Every problem gets a plan that fits every kind of card, and every variant is in some plan.
#include <set>

#include "launch/work_estimate.h"
#include "planning.h"
#include "unfused/chunks.h"
#include "unfused/magnitudes.h"

constexpr int kLengths[][2] = {{1, 4},     {4, 9000},    {24, 9000},    {40, 43},
                               {64, 65},   {129, 129},   {197, 197},    {256, 256},
                               {4096, 77}, {1024, 1027}, {20000, 20003}};

template <class Call>
bool throws(std::string_view part, Call call) {
  try {
    call();
  } catch (const std::runtime_error& error) {
    return std::string_view(error.what()).find(part) != std::string_view::npos;
  }
  return false;
}

void check_fit(const Variant& variant, const Problem& problem, const Card& card) {
  EXPECT(variant.shared_bytes <= card.shared_bytes);
  EXPECT(variant.family == Family::sm80 || card.capability == 90);
  EXPECT(variant.dim >= problem.dim && variant.dim_v >= problem.dim_v);
  const Mask& mask = problem.mask;
  EXPECT(variant.general || mask.exists() == (variant.mask != PlainMask::none));
  EXPECT(variant.mask != PlainMask::keys || (mask.is_key_mask() && !mask.is_sparse()));
  EXPECT(variant.mask != PlainMask::bits || !mask.is_additive());
  EXPECT(variant.mask != PlainMask::bias || mask.is_tileable());
  EXPECT(variant.general || problem.softcap.is_on() == has(variant, "only_softcap"));
  EXPECT(variant.general || problem.alibi.is_on() == has(variant, "only_alibi"));
  EXPECT(variant.general || (problem.dropout.seed != nullptr) == has(variant, "only_dropout"));
  EXPECT(variant.keys % Mask::kCellKeys == 0);
  EXPECT(!has(variant, "all_keys") || problem.keys <= variant.keys);
  EXPECT(!problem.is_cached() || has(variant, "decodes") || has(variant, "unfused"));
  EXPECT(problem.is_dense() || !has(variant, "only_dense"));
}

// Only code that is compiled for Hopper itself waits for the launch before it.
bool may_launch_early(const Variant& variant) {
#define VARIANT(...)
#define KERNEL(name, source, config, function, targets) \
  if (variant.kernel == #name) return std::string_view(#targets) != "portable";
#include "plan/variants.def"
  return false;
}

// A grid has a block for each work tile, unless its blocks are persistent and fill the card.
void check_grid(const Variant& variant, const Problem& problem, const Card& card) {
  const Plan plan = plan_of(variant, problem, card);
  for (const Launch& launch : plan.launches) {
    EXPECT(launch.blocks > 0);
    if (launch.kernel.name == variant.name && launch.kernel.follows_closely)
      EXPECT(may_launch_early(variant));
  }
  int work_tiles = problem.heads * ceil_div(problem.queries, variant.queries);
  if (has(variant, "decodes")) {
    const GqaPacking gqa = GqaPacking::make(problem, problem.queries, variant.queries);
    EXPECT(gqa.rows() * gqa.heads <= variant.queries && gqa.packs * gqa.heads >= problem.group &&
           gqa.query_tiles * gqa.rows() >= problem.queries);
    work_tiles = problem.kv_heads() * gqa.tiles() * plan.report.splits;
    if (WorkEstimate::gqa_packed(problem, variant.queries, variant.keys).is_listed) {
      EXPECT(plan.report.blocks <= Job{variant, problem, card}.resident_blocks());
      return;
    }
  } else if (variant.pass == Pass::backward && variant.arithmetic == Arithmetic::fp64) {
    const int by_keys = 2 * ceil_div(problem.keys, 16),
              by_queries = problem.group * ceil_div(problem.queries, 16);
    const int warps = variant.threads / 32;
    work_tiles =
        problem.kv_heads() * (problem.group * problem.queries > problem.keys
                                  ? by_keys * plan.report.splits + ceil_div(by_queries, warps)
                                  : ceil_div(by_keys, warps) + by_queries);
    EXPECT(!plan.workspace.grad_q && !problem.is_packed());
  } else if (variant.pass == Pass::backward) {
    work_tiles = problem.kv_heads() *
                 (has(variant, "whole_heads") ? 1 : ceil_div(problem.keys, variant.keys)) *
                 plan.report.splits;
    const bool holds_all_keys = variant.family == Family::sm80 && problem.keys <= variant.keys;
    const bool stores_grad_q = has(variant, "whole_heads") || has(variant, "defers") ||
                               (holds_all_keys && !plan.workspace.grad_q);
    EXPECT(stores_grad_q || plan.workspace.layout.dim >= problem.dim);
    const int64_t accumulator_bytes = 4 * problem.query_count() * problem.dim;
    EXPECT(stores_grad_q || plan.scratch.bytes() >= accumulator_bytes);
    EXPECT(!has(variant, "defers") ||
           plan.workspace.stats.offset <= kScratchLimit + accumulator_bytes);
  }
  if (problem.dtypes.is_fp32() && variant.pass == Pass::forward) {
    const std::string_view name = variant.name;
    const int slice = name == "sm80_fp32_forward_d192_general"         ? 192
                      : name == "sm80_fp32_forward_d256_teams_general" ? 64
                                                                       : 128;
    work_tiles *= ceil_div(problem.dim_v, slice);
  }
  if (variant.arithmetic == Arithmetic::fp64 && variant.pass == Pass::backward)
    work_tiles *= ceil_div(max(problem.dim, problem.dim_v), 128);
  EXPECT(plan.report.blocks == variant.cluster * problem.batch * work_tiles ||
         plan.report.blocks == variant.cluster * Job{variant, problem, card}.resident_blocks());
}

// Chunks tile the scores, keep groups whole or evenly cut, and stay within the memory bound.
void check_chunks(const Variant& variant, const Problem& problem) {
  const bool backward = variant.pass == Pass::backward;
  const double heads = problem.batch * problem.heads;
  const double accumulators =
      4 * heads *
      (double(problem.queries) * problem.dim +
       double(problem.keys) * (problem.dim + problem.dim_v) / problem.group);
  EXPECT(plan_of(variant, problem, kH100).scratch.bytes() <=
         kScratchLimit + backward * accumulators);

  const unfused::Tiling tiling{
      .keys = variant.keys, .columns = 128, .parts = problem.dtypes.is_fp32() ? 2 : 1};
  const auto chunking =
      unfused::Chunking::make(problem, tiling, backward, kScratchLimit, kH100.sms);
  double area = 0;
  chunking.for_each(problem, [&](const unfused::Chunk& chunk) {
    area += double(chunk.heads.size()) * chunk.queries.size() * chunk.keys.size();
    EXPECT(chunk.queries.begin % variant.queries == 0 && chunk.keys.begin % variant.keys == 0);
    EXPECT(chunk.kv_heads(problem).size() <= chunking.kv_heads(problem));
    EXPECT(!backward || chunk.kv_heads(problem).size() == 1 ||
           (chunk.heads.begin % problem.group == 0 && chunk.heads.end % problem.group == 0));
  });
  EXPECT(area == heads * problem.queries * problem.keys);
}

// The passes of an fp32 call agree on their products, and those are in fp64 where they must be.
void check_arithmetic(const Variant& forward, const Problem& problem, const Planner& planner) {
  const bool in_fp64 = forward.arithmetic == Arithmetic::fp64;
  if (problem.needs_decoding() || problem.batch_invariant) {
    EXPECT(in_fp64);
  } else if (unfused::needs_fp64(problem)) {
    EXPECT(in_fp64 != problem.is_packed());
  } else {
    EXPECT(!in_fp64 || planner.card.has_fast_fp64());
    EXPECT(problem.is_cached() ||
           planner.choose(problem, {Pass::backward}).main->arithmetic == forward.arithmetic);
  }
}

void check_choices(const Problem& problem, const Card& card, std::set<const Variant*>& picked) {
  const Planner planner{card, all_variants()};
  for (Pass pass : {Pass::forward, Pass::backward}) {
    Request request{pass};
    if (pass == Pass::backward && problem.is_cached()) continue;
    if (pass == Pass::backward && problem.mask.type != Mask::Type::none)
      request.mask_gradient = {1, 1, 1, 1};
    const auto [variant, mask_gradient, stand_by] = planner.choose(problem, request);
    EXPECT(variant->pass == pass);
    if (pass == Pass::forward && problem.dtypes.is_fp32())
      check_arithmetic(*variant, problem, planner);
    check_fit(*variant, problem, card);
    if (!has(*variant, "unfused") && !problem.is_packed()) check_grid(*variant, problem, card);
    picked.insert(variant);
    if (stand_by) check_fit(*stand_by, problem, card), picked.insert(stand_by);
    if (!mask_gradient) continue;
    check_fit(*mask_gradient, problem, card);
    picked.insert(mask_gradient);
  }
}

// Sinks alone need no general variant.
void check_sinks(Problem problem, const Card& card, std::set<const Variant*>& picked) {
  static constexpr float kSinks[1] = {};
  problem.sinks = kSinks;
  const Variant* variant = Planner{card, all_variants()}.choose(problem, {Pass::forward}).main;
  EXPECT(variant->general || has(*variant, "sinks"));
  EXPECT(!variant->general || problem.dim > 128 || problem.queries < 1024 || card.capability != 90);
  picked.insert(variant);
}

// A few variants serve only padded batches, a batch of 1, dropout, or long deterministic calls.
void check_rarer_calls(const Card& card, std::set<const Variant*>& picked) {
  for (int dim : {64, 128}) {
    for (int length : {128, 197, 4096}) {
      Problem padded{Dtype::bf16, 16, 16, 1, length, length, dim, dim, 1}, ordered = padded,
                                                                           dropping = padded;
      dropping.dropout = Dropout::make(sweep::address<uint64_t>(24), 0.1);
      padded.mask = sweep::mask_of(Mask::Type::element, {padded.batch, 1, 1, length}, padded);
      ordered.deterministic = true;
      const Problem small{Dtype::fp32, 1, 24, 1, length, length, dim, dim, 1};
      for (const Problem& problem : {padded, ordered, dropping, small})
        check_choices(problem, card, picked);
    }
  }
  for (int dim : {64, 96, 128, 192}) {
    for (int queries : {1, 256, 512, 2048}) {
      const int keys = max(queries, 256);
      const Problem bare{Dtype::bf16, 1, 24, 1, queries, keys, dim, min(dim, 128), 1};
      Problem padded = bare, biased = bare, dropping = bare;
      padded.mask = sweep::mask_of(Mask::Type::element, {1, 1, 1, keys}, bare);
      biased.mask = sweep::mask_of(Mask::Type::element, {1, 24, queries, keys}, bare);
      dropping.dropout = Dropout::make(sweep::address<uint64_t>(24), 0.1);
      for (const Problem& problem : {bare, padded, biased, dropping})
        check_choices(problem, card, picked);
    }
  }
}

// Masked calls of a few tiles have variants of their own.
void check_small_calls(const Card& card, std::set<const Variant*>& picked) {
  for (int dim : {64, 128, 192, 256}) {
    for (int length : {48, 104, 200}) {
      for (int batch : {1, 16}) {
        Problem problem{Dtype::bf16, batch, 8, 1, length, length, dim, dim, 1};
        problem.mask = sweep::mask_of(Mask::Type::boolean, {batch, 1, length, length}, problem);
        problem.dropout = Dropout::make(sweep::address<uint64_t>(24), 0.1);
        check_choices(problem, card, picked);
      }
    }
  }
}

// A sparse mask goes with every option, and neither it nor a bias beside it is summarised.
void check_sparse_masks(const Card& card, std::set<const Variant*>& picked) {
  const Planner planner{card, all_variants()};
  for (int dim : {32, 64, 128, 192, 256, 512}) {
    for (const auto& [queries, keys] : kLengths) {
      for (int options = 0; options < 32; ++options) {
        Problem problem{
            options & 1 ? Dtype::fp32 : Dtype::bf16, 2, 16, 4, queries, keys, dim, dim, 1};
        if (options & 2)
          problem.mask = sweep::mask_of(Mask::Type::fp32, {1, 16, queries, keys}, problem);
        problem.mask.bits = sweep::sparse_mask_of(problem, options & 16 ? 64 : 128);
        problem.deterministic = options & 4, problem.batch_invariant = options & 8;
        check_choices(problem, card, picked);
        for (Pass pass : {Pass::forward, Pass::backward}) {
          const Choice choice = planner.choose(problem, {pass});
          const Plan plan = planner.plan(problem, {pass}, choice);
          EXPECT(!launches(plan, "summarize"));
          EXPECT(keys < 20000 || choice.main->decodes || launches(plan, "build_skip_list"));
          EXPECT(!(pass == Pass::backward && problem.deterministic && launches(plan, "sort")));
          EXPECT(!(choice.main->arithmetic == Arithmetic::fp64 && launches(plan, "sort")));
        }
      }
    }
  }
}

Problem paged(Problem problem, int tokens) {
  problem.query_lengths = {kOnDevice, tokens};
  problem.key_lengths = {.counts = kOnDevice, .pages = kOnDevice, .page_size = 16};
  problem.window = {.right = 0, .bottom_right = true};
  return problem;
}

// An engine's step always has a decoding kernel, whose scratch is bounded.
void check_serving(const Card& card, std::set<const Variant*>& picked) {
  const Planner planner{card, all_variants()};
  for (int dim : {64, 128, 256, 576}) {
    for (int options = 0; options < 16; ++options) {
      const int queries = options & 1 ? 2048 : 1, dim_v = min(dim, 512);
      Problem problem =
          paged({Dtype::bf16, 64, 32, 4, queries, 1 << 17, dim, dim_v, 1}, queries + 63);
      if (options & 2) problem.dtypes.key_value = Dtype::e4m3;
      if (options & 4) problem.softcap = Softcap::make(30, problem.scale);
      problem.batch_invariant = options & 8, problem.value_is_in_key = dim > dim_v;
      const Variant& variant = *planner.choose(problem, {Pass::forward}).main;
      const int64_t most = (problem.batch_invariant ? 70 + 20 : 70) << 20;  // See docs/api.md.
      EXPECT(has(variant, "decodes") && plan_of(variant, problem, card).scratch.bytes() < most);
      EXPECT(has(variant, "latent") == (dim == 576 && card.capability == 90));
      check_choices(problem, card, picked);
    }
  }
}

// All batch-invariant calls at one head dim have the same family and tiles of keys.
void check_invariant_tiles(const Card& card, std::set<const Variant*>& picked) {
  for (int dim = 8; dim <= 1024; dim += dim < 256 ? 8 : 96) {
    std::set<std::pair<Family, int>> kinds;
    for (const auto& [queries, keys] : kLengths) {
      for (int options = 0; options < 8; ++options) {
        Problem problem{Dtype::bf16, options & 1 ? 1 : 40, 16, 4, queries, keys, dim, dim, 1};
        if (options & 2) problem = paged(problem, problem.batch * queries);
        if (options & 4) problem.softcap = Softcap::make(30, problem.scale);
        problem.batch_invariant = true;
        const Variant* variant =
            Planner{card, all_variants()}.choose(problem, {Pass::forward}).main;
        kinds.emplace(variant->family, variant->keys), picked.insert(variant);
      }
    }
    EXPECT(kinds.size() == 1);
  }
}

// Plain variants take a bool mask or a bias, and the bias's gradient.
void check_plain_masks(const Card& card, std::set<const Variant*>& picked) {
  for (int dim : {32, 64, 128}) {
    for (int length : {512, 4096}) {
      for (Mask::Type type : {Mask::Type::boolean, Mask::Type::element}) {
        Problem problem{Dtype::bf16, 64, 12, 1, length, length, dim, dim, 1};
        const MaskShape shape{1, 12, length, length};
        problem.mask = sweep::mask_of(type, shape, problem);
        check_choices(problem, card, picked);
        if (card.capability != 90 || (dim > 64 && type == Mask::Type::element)) continue;
        const Planner planner{card, all_variants()};
        for (Pass pass : {Pass::forward, Pass::backward})
          EXPECT(!planner.choose(problem, {pass}).main->general);
        if (type == Mask::Type::boolean) continue;
        for (Family family : {Family::sm80, Family::sm90}) {
          const Choice choice = planner.choose(problem, {Pass::backward, family, false, shape});
          EXPECT(choice.mask_gradient->family == family);
          picked.insert(choice.mask_gradient);
        }
      }
    }
  }
}

// Plain variants take softcap or ALiBi, but not both. Under a narrow window, single blocks take
// the place of pairs.
void check_long_calls(const Card& card, std::set<const Variant*>& picked) {
  for (int dim : {128, 256}) {
    for (int options = 0; options < 16; ++options) {
      Problem problem{Dtype::bf16, 2, 16, 2, 8192, 8192, dim, dim, 1};
      if (options & 4) problem.window = {.left = 128, .right = 0};
      problem.deterministic = options & 8;
      if (options & 1) problem.softcap = Softcap::make(50, problem.scale);
      if (options & 2) problem.alibi.slopes = reinterpret_cast<const float*>(kOnDevice);
      check_choices(problem, card, picked);
    }
  }
}

// 8 bits need the permission, and are taken only where they are expected to be faster.
void check_8_bits(const Card& card, std::set<const Variant*>& picked) {
  const Planner planner{card, all_variants()};
  auto chosen = [&](const Problem& problem, bool allows_8bit) {
    const Variant* variant =
        planner.choose(problem, {.pass = Pass::forward, .allows_8bit = allows_8bit}).main;
    for (const Launch& launch : plan_of(*variant, problem, card).launches)
      EXPECT(launch.blocks > 0);
    EXPECT(variant->shared_bytes <= card.shared_bytes);
    picked.insert(variant);
    return variant;
  };
  for (int dim : {64, 96, 128, 256}) {
    for (int options = 0; options < 8; ++options) {
      const int length = options & 4 ? 77 : 65536;
      Problem problem{Dtype::bf16, 2, 12, 1, length, length, dim, dim, 1};
      if (options & 1) problem.mask.bits = sweep::sparse_mask_of(problem);
      if (options == 2) problem.query_lengths = problem.key_lengths = {kOnDevice, 2 * length};
      const Variant &bare = *chosen(problem, false), &allowed = *chosen(problem, true);
      EXPECT(!bare.is_8bit() &&
             allowed.cost({allowed, problem, card}) <= bare.cost({bare, problem, card}));
      EXPECT(length == 77 ? !allowed.is_8bit() : allowed.is_8bit() || dim != 128 || options);
    }
    if (card.capability != 90) continue;
    Problem of_fp8{Dtype::e4m3, 1, 12, 1, 1, 5000, dim, dim, 1};
    of_fp8.dtypes.output = Dtype::bf16;
    EXPECT(chosen(of_fp8, true)->arithmetic == Arithmetic::e4m3);
  }
  Problem step = paged({Dtype::bf16, 4, 32, 4, 2048, 16384, 128, 128, 1}, 2051);
  EXPECT(!chosen(step, true)->is_8bit());
  step.dtypes.key_value = Dtype::e4m3;
  EXPECT(!chosen(step, false)->is_8bit() &&
         chosen(step, true)->is_8bit() == (card.capability == 90));
}

// Each pass of a tangent has a kernel on every card, whose grid covers the side that it owns. On
// wgmma, few keys fill the card too.
void check_tangents(const Card& card, std::set<const Variant*>& picked) {
  const Planner planner{card, all_variants()};
  for (int dim : {8, 64, 72, 128, 136, 1024}) {
    for (int options = 0; options < 4; ++options) {
      Problem problem{options & 1 ? Dtype::fp32 : Dtype::bf16, 2, 16, 4, 4096, 1000, dim, dim, 1};
      const MaskShape shape{1, 1, problem.queries, problem.keys};
      problem.mask = sweep::mask_of(Mask::Type::element, shape, problem);
      problem.is_second_order = options & 2;
      for (Pass pass : {Pass::tangent_statistics, Pass::tangent_by_queries, Pass::tangent_by_keys,
                        Pass::tangent_of_mask_gradient}) {
        if (!problem.is_second_order && pass > Pass::tangent_by_queries) continue;
        const Request request{.pass = pass, .mask_gradient = shape};
        const Choice choice = planner.choose(problem, request);
        const Variant& variant = *choice.main;
        check_fit(variant, problem, card), picked.insert(&variant);
        if (pass == Pass::tangent_of_mask_gradient) continue;
        const bool has_wgmma = card.capability == 90 && dim <= 128 && !problem.dtypes.is_fp32() &&
                               (problem.is_second_order || pass != Pass::tangent_statistics);
        EXPECT((variant.family == Family::sm90) == has_wgmma);
        const int tiles = variant.owns_keys() ? 8 * ceil_div(problem.keys, variant.keys)
                                              : 32 * ceil_div(problem.queries, variant.queries);
        const Plan plan = planner.plan(problem, request, choice);
        EXPECT(launches(plan, "postprocess") == (has_wgmma && variant.owns_keys()));
        if (has_wgmma) {
          EXPECT(0.9 * min(tiles * 2, card.sms) < plan.report.blocks &&
                 plan.report.blocks <= card.sms);
        } else {
          EXPECT(plan.report.blocks ==
                 tiles * (pass == Pass::tangent_statistics ? 1 : ceil_div(dim, 128)));
        }
      }
    }
  }
}

void check_every_variant_is_picked() {
  std::set<const Variant*> picked;
  for (const Card& card : cards::kAll) {
    check_rarer_calls(card, picked);
    check_small_calls(card, picked);
    check_sparse_masks(card, picked);
    check_plain_masks(card, picked);
    check_long_calls(card, picked);
    check_serving(card, picked);
    check_8_bits(card, picked);
    check_tangents(card, picked);
    check_invariant_tiles(card, picked);
    for (int dim = 8; dim <= 1024; dim += dim < 256 ? 8 : 64) {
      for (int dim_v = 32; dim_v <= 1024; dim_v += dim_v < 256 ? 32 : 248) {
        for (const auto& [queries, keys] : kLengths) {
          for (int options = 0; options < 24; ++options) {
            const Dtype dtype = options & 4 ? Dtype::fp32 : Dtype::bf16;
            const int group = keys == 9000 || queries > 256 ? 4 : 1;
            Problem problem{dtype, 16, 16, group, queries, keys, dim, dim_v, 1};
            if (options & 1) problem.window.right = 0;
            if (options & 2 && options < 8) {
              problem.mask = {.type = Mask::Type::element, .batches = 1, .heads = 1};
              problem.mask.size_summary(queries, keys);
            }
            problem.deterministic = options == 1 && keys == 1027;
            if (options == 1 && dim_v == dim && dim % 64 == 0) check_sinks(problem, card, picked);
            if (options & 8) {
              problem.query_lengths = {kOnDevice, problem.batch * problem.queries};
              problem.key_lengths = {kOnDevice, problem.batch * problem.keys};
            }
            if (options & 16) problem.key_lengths.counts = kOnDevice;
            if (options == 18) problem.softcap = Softcap::make(30, problem.scale);
            check_choices(problem, card, picked);
          }
        }
      }
    }
  }
  for (const Variant* variant : all_variants()) {
    if (!picked.contains(variant)) std::fprintf(stderr, "never picked: %s\n", variant->name.data());
  }
  EXPECT(picked.size() == all_variants().size());
}

void check_refusals() {
  const Problem problem{Dtype::bf16, 1, 1, 1, 1, 1, 64, 64, 1, {}};
  EXPECT(throws("no forward kernel", [&] { Planner{kA100}.choose(problem, {Pass::forward}); }));
  EXPECT(throws("this card has 8.0", [&] {
    Planner{kA100, all_variants()}.choose(problem, {Pass::forward, Family::sm90});
  }));
  for (Family family : {Family::sm80, Family::sm90}) {
    EXPECT(Planner{kH100, all_variants()}.choose(problem, {Pass::backward, family}).main->family ==
           family);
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
  check_every_variant_is_picked();
  for (const Variant* variant : all_variants()) {
    if (!has(*variant, "unfused")) continue;
    const Dtype dtype = variant->arithmetic == Arithmetic::half ? Dtype::bf16 : Dtype::fp32;
    for (int queries : {1, 500, 3000, 8192, 163840}) {
      for (int keys : {1, 500, 5000, 163840, 3000000}) {
        for (int group : {1, 6, 24}) {
          check_chunks(*variant,
                       {dtype, 3, 24, group, queries, keys, variant->dim, variant->dim, 1});
        }
      }
    }
  }
  check_refusals();
  check_targets();
}
