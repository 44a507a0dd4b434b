// The engine of unfused/phases.cuh on wgmma. A producer thread and two consumer warpgroups walk the
// same products; each stage holds 64 of the depth of both operands, in all their parts.
#pragma once

#include "sm90/gemm.cuh"
#include "sm90/unfused_held.cuh"
#include "sm90/unfused_stores.cuh"
#include "unfused/phases.cuh"

namespace cute_attn::sm90 {

// The shared memory of the scores' phase, or of the others.
template <class Element_, auto kConfig, bool kOfScores_>
struct UnfusedShared {
  using Element = Element_;
  static constexpr unfused::Tiling kTiling = kConfig.tiling;
  static constexpr bool kOfScores = kOfScores_;
  static constexpr int kColumns = kOfScores ? kTiling.keys : kTiling.columns;
  static constexpr int kStages = kOfScores ? kConfig.score_stages : kTiling.stages;
  static constexpr int kResults =
      kOfScores && kConfig.pass == Pass::backward && !kTiling.differentiates_in_turn() ? 2 : 1;
  static constexpr int kDepth = kConfig.depth, kRingDepth = kStages * kDepth, kConsumerWarps = 8;
  using Box = SwizzledTile<Element, kDepth, kDepth>;
  using StoreBuffer = SwizzledTile<Element, kWarpRows, kDepth>;

  // Boxes side by side are a tile in either orientation.
  struct Stage {
    Box a[kTiling.parts][kTiling.queries / kDepth];
    Box b[kTiling.parts][kColumns / kDepth];
  };

  static constexpr int kStoreBuffers = (kConfig.buffer_bytes - kStages * int{sizeof(Stage)}) /
                                       (kConsumerWarps * int{sizeof(StoreBuffer)});
  static_assert(kStoreBuffers >= 2, "the stages leave too little room");

  Stage stages[kStages];
  StoreBuffer store_buffer[kConsumerWarps][kStoreBuffers];
  Ring<kStages> ring;

  CUTE_DEVICE void init() { ring.init(1, kConsumerWarps); }
};

template <class Shared>
struct UnfusedProducer : unfused::EngineDefaults {
  static constexpr bool kComputes = false;

  const UnfusedParams& params;
  Shared& shared;
  unsigned count = 0;

  template <int kColumns>
  CUTE_DEVICE Int<kColumns> zeros() const {
    return {};
  }

  template <bool kDepthDownA, bool kDepthDownB, int kTermDepth = 64, int kColumns>
  CUTE_DEVICE void multiply(Int<kColumns>, int input, unfused::Position a, unfused::Position b,
                            int depth, float /*unit*/) {
    constexpr int kDepth = Shared::kDepth, kParts = Shared::kTiling.parts,
                  kRows = Shared::kTiling.queries;
    const auto first_a = params.inputs[input].index(a), first_b = params.inputs[input + 1].index(b);
    CUTE_NO_UNROLL
    for (int k = 0; k < depth; k += kDepth, ++count) {
      auto& stage = shared.stages[shared.ring.stage(count)];
      uint64_t* barrier = shared.ring.acquire(count).arrive_expecting(
          kParts * (kRows + kColumns) * kDepth * sizeof(typename Shared::Element));
      auto load = [&](auto& boxes, int size, const TensorMap& map, unfused::Source::Index at,
                      bool depth_down) {
        CUTE_UNROLL
        for (int i = 0; i < kParts * size / kDepth; ++i) {
          const int part = i % kParts, along = i / kParts * kDepth;
          const Origin origin{at.batch + part, at.head, at.row + (depth_down ? k : along),
                              at.column + (depth_down ? along : k)};
          load_async(boxes[part][i / kParts], map, origin, barrier);
        }
      };
      load(stage.a, kRows, params.input_maps[input], first_a, kDepthDownA);
      load(stage.b, kColumns, params.input_maps[input + 1], first_b, kDepthDownB);
    }
  }
};

template <class Shared>
struct UnfusedConsumer : unfused::EngineDefaults {
  using Element = typename Shared::Element;
  static constexpr int kDepth = Shared::kDepth, kParts = Shared::kTiling.parts;

  const UnfusedParams& params;
  Shared& shared;
  unsigned warp;
  const PingPong<2>& ping_pong;
  conditional_t<kParts == 1, OverlappedStores<Shared>, PromptStores<Shared>> stores{params, shared,
                                                                                    warp};
  unsigned count = 0;

  template <int kColumns>
  CUTE_DEVICE auto zeros() const {
    Accumulator<kColumns> sum;
    set_zero(sum);
    return sum;
  }

  template <class Sum>
  CUTE_DEVICE auto matrix(Sum& sum) const {
    return sm90::matrix(sum, warp);
  }

  template <bool kDepthDownA, bool kDepthDownB, int kTermDepth = 64, class Sum>
    requires(kParts == 1)
  CUTE_DEVICE void multiply(Sum& sum, int, unfused::Position, unfused::Position, int depth, float) {
    auto start_step = [&](auto accumulates) {
      const auto [a, b] = await_operands<kDepthDownA, kDepthDownB, Sum>();
      start_multiply_add<accumulates>(sum, a(0), b(0));
    };
    // An accumulator of scores takes only this product, which therefore overwrites its zeros.
    start_step(bool_constant<!Shared::kOfScores>{});
    CUTE_NO_UNROLL
    for (int k = kDepth; k < depth; k += kDepth) {
      ++count;
      start_step(true_type{});
      warpgroup_wait<1>();
      shared.ring.release(count - 1);
      stores.send_a_slice();
    }
    finish<0>(sum);
    shared.ring.release(count++);
  }

  template <bool kDepthDownA, bool kDepthDownB, int kTermDepth = 64, class Sum>
    requires(kParts > 1)
  CUTE_DEVICE void multiply(Sum& sum, int, unfused::Position, unfused::Position, int depth,
                            float unit) {
    // Truncation does no harm in the products with a low part. Where there are registers for it,
    // they have an accumulator of their own, and run while the high parts' term is added to the
    // sum.
    constexpr bool kKeepsLow = kTermDepth == kDepth;
    Sum low;
    if constexpr (kKeepsLow) set_zero(low);
    CUTE_NO_UNROLL
    for (int k = 0; k < depth; k += kDepth, ++count) {
      const auto [a, b] = await_operands<kDepthDownA, kDepthDownB, Sum>();
      if constexpr (kKeepsLow) {
        Sum term;
        pin(sum), pin(low);
        start_multiply(term, a(0), b(0));
        start_multiply_add(low, a(0), b(1));
        start_multiply_add(low, a(1), b(0));
        finish<2>(term);
        unfused::add_scaled(sum, term, unit);
        pin(sum);
        finish<0>(low);
      } else {
        unfused::add_split_product<kDepth, kTermDepth>(
            sum, unit,
            [&](Sum& term, int i, int j, Range piece, bool accumulates) {
              if (!accumulates) pin(sum), warpgroup_arrive();
              issue(term.data(), a(i), b(j), accumulates, std::make_index_sequence<kValues<Sum>>{},
                    piece);
            },
            [](Sum& term) { warpgroup_commit_batch(), finish<0>(term); });
      }
      shared.ring.release(count);
    }
    if constexpr (kKeepsLow) unfused::add_scaled(sum, low, unit / unfused::kLowPartGain);
  }

  template <class Tensor>
  CUTE_DEVICE void store(const Tensor& fragment, int which, const unfused::Source&,
                         unfused::Source::Index at) {
    stores.store(fragment, which, {at.batch, at.head, at.row + int(warp) * kWarpRows, at.column});
  }

  // Where the ring holds the products' whole depth, as it can in fp32, the warpgroups play
  // ping-pong: each works on its scores during the other's products.
  template <class Products>
  CUTE_DEVICE void in_ping_pong(int depth, Products products) const {
    const bool alternates = kParts > 1 && depth <= Shared::kRingDepth;
    if (alternates) ping_pong.take();
    products();
    if (alternates) ping_pong.pass();
  }

  CUTE_DEVICE void flush() { stores.flush(); }
  CUTE_DEVICE void drain() { flush(), await_stores(); }

 private:
  // Returns two functions, from a part to its operand in the current stage.
  template <bool kDepthDownA, bool kDepthDownB, class Sum>
  CUTE_DEVICE auto await_operands() const {
    auto& stage = shared.stages[shared.ring.stage(count)];
    shared.ring.wait(count);
    return std::pair(
        [&, this](int part) {
          return operand_in<kDepthDownA, kWarpgroupRows>(&stage.a[part][warp / 4]);
        },
        [&](int part) { return operand_in<kDepthDownB, 2 * kValues<Sum>>(stage.b[part]); });
  }

  template <bool kDepthDown, int kSize>
  CUTE_DEVICE static auto operand_in(typename Shared::Box* boxes) {
    using Tile = SwizzledTile<Element, kDepthDown ? kDepth : kSize, kDepthDown ? kSize : kDepth>;
    return operand(TileView<Tile, kDepthDown>{*reinterpret_cast<Tile*>(boxes)});
  }
};

template <class Types, auto kConfig, bool kGeneral>
CUTE_DEVICE void run_unfused(const UnfusedParams& params, char* shared_memory) {
  using Element = unfused::Part<Uniform<Types>>;
  constexpr unfused::Tiling kTiling = kConfig.tiling;
  using ForScores = conditional_t<kTiling.holds_queries, HeldShared<Element, kConfig>,
                                  UnfusedShared<Element, kConfig, true>>;
  using ScoreProducer =
      conditional_t<kTiling.holds_queries, HeldProducer<ForScores>, UnfusedProducer<ForScores>>;
  using ScoreConsumer =
      conditional_t<kTiling.holds_queries, HeldConsumer<ForScores>, UnfusedConsumer<ForScores>>;
  using ForProducts = UnfusedShared<Element, kConfig, false>;
  static_assert(max(sizeof(ForScores), sizeof(ForProducts)) <= kConfig.spec().shared_bytes,
                "the spec counts fewer bytes");
  ForScores& for_scores = *reinterpret_cast<ForScores*>(shared_memory);
  ForProducts& for_products = *reinterpret_cast<ForProducts*>(shared_memory);
  constexpr bool kBackward = kConfig.pass == Pass::backward;
  if (kTiling.parts > 1 && unfused::has_given_up(params)) return;
  specialize<2, 40>(
      [&] { params.phase == unfused::Phase::scores ? for_scores.init() : for_products.init(); },
      [&](unsigned warp) {
        if (warp != 0 || !elect_one_sync()) return;
        unfused::run_phase<Element, kTiling, kBackward, kGeneral>(
            params, ScoreProducer{{}, params, for_scores},
            UnfusedProducer<ForProducts>{{}, params, for_products});
      },
      [&](unsigned warp) __attribute__((always_inline)) {
        const PingPong<2> ping_pong(warp / 4);
        unfused::run_phase<Element, kTiling, kBackward, kGeneral>(
            params, ScoreConsumer{{}, params, for_scores, warp, ping_pong},
            UnfusedConsumer<ForProducts>{{}, params, for_products, warp, ping_pong});
      });
}

}  // namespace cute_attn::sm90
