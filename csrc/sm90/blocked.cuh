// The engine of unfused/phases.cuh on wgmma. A producer thread and two consumer warpgroups walk the
// same products; each stage holds 64 of the depth of both operands, in all their parts.
#pragma once

#include "sm90/copy.cuh"
#include "sm90/gemm.cuh"
#include "unfused/phases.cuh"

namespace cute_attn::sm90 {

// For products of kColumns columns.
template <class Element_, auto kConfig, int kColumns, int kStages>
struct BlockedShared {
  using Element = Element_;
  static constexpr blocked::Config kShape = kConfig.shape;
  static constexpr int kDepth = kConfig.depth, kRingDepth = kStages * kDepth, kConsumerWarps = 8;
  using Box = SwizzledTile<Element, kDepth, kDepth>;
  using Staging = SwizzledTile<Element, kWarpRows, kDepth>;

  // Boxes side by side are a tile in either orientation.
  struct Stage {
    Box a[kShape.parts][kShape.queries / kDepth];
    Box b[kShape.parts][kColumns / kDepth];
  };

  static constexpr int kStagingTiles = (kConfig.buffer_bytes - kStages * int{sizeof(Stage)}) /
                                       (kConsumerWarps * int{sizeof(Staging)});
  static_assert(kStagingTiles >= 2, "the stages leave too little room");

  Stage stages[kStages];
  Staging staging[kConsumerWarps][kStagingTiles];
  Ring<kStages> ring;

  CUTE_DEVICE void init() { ring.init(1, kConsumerWarps); }
};

template <class Shared>
struct BlockedProducer : blocked::EngineDefaults {
  static constexpr bool kComputes = false;

  const BlockedParams& params;
  Shared& shared;
  unsigned count = 0;

  template <int kColumns>
  CUTE_DEVICE Int<kColumns> zeros() const {
    return {};
  }

  template <bool kDepthDownA, bool kDepthDownB, int kTermDepth = 64, int kColumns>
  CUTE_DEVICE void multiply(Int<kColumns>, int input, blocked::Position a, blocked::Position b,
                            int depth, float /*unit*/) {
    constexpr int kDepth = Shared::kDepth, kParts = Shared::kShape.parts,
                  kRows = Shared::kShape.queries;
    const auto first_a = params.inputs[input].index(a), first_b = params.inputs[input + 1].index(b);
    CUTE_NO_UNROLL
    for (int k = 0; k < depth; k += kDepth, ++count) {
      auto& stage = shared.stages[shared.ring.stage(count)];
      uint64_t* barrier = shared.ring.acquire(count).arrive_expecting(kParts * (kRows + kColumns) *
                                                                      kDepth * kElementBytes);
      auto load = [&](auto& boxes, int size, const TensorMap& map, blocked::Source::Index at,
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
struct BlockedConsumer : blocked::EngineDefaults {
  using Element = typename Shared::Element;
  static constexpr int kDepth = Shared::kDepth, kParts = Shared::kShape.parts;

  const BlockedParams& params;
  Shared& shared;
  unsigned warp;
  const Turns<2>& turns;
  unsigned count = 0, stores = 0;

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
  CUTE_DEVICE void multiply(Sum& sum, int, blocked::Position, blocked::Position, int depth,
                            float unit) {
    // The products with a low part may truncate all they like. Where there are registers for it,
    // they have a sum of their own, and run while the high parts' term is taken up.
    constexpr bool kKeepsLow = kParts > 1 && kTermDepth == kDepth;
    Sum low;
    if constexpr (kKeepsLow) set_zero(low);
    CUTE_NO_UNROLL
    for (int k = 0; k < depth; k += kDepth, ++count) {
      auto& stage = shared.stages[shared.ring.stage(count)];
      auto a = [&](int part) {
        return operand_in<kDepthDownA, kWarpgroupRows>(&stage.a[part][warp / 4]);
      };
      auto b = [&](int part) { return operand_in<kDepthDownB, 2 * kValues<Sum>>(stage.b[part]); };
      shared.ring.wait(count);
      if constexpr (kParts == 1) {
        start_multiply_add(sum, a(0), b(0));
        warpgroup_wait<1>();
        if (k > 0) shared.ring.release(count - 1);
      } else if constexpr (kKeepsLow) {
        Sum term;
        pin(sum), pin(low);
        start_multiply(term, a(0), b(0));
        start_multiply_add(low, a(0), b(1));
        start_multiply_add(low, a(1), b(0));
        finish<2>(term);
        blocked::add_scaled(sum, term, unit);
        pin(sum);
        finish<0>(low);
        shared.ring.release(count);
      } else {
        blocked::add_split_product<kDepth, kTermDepth>(
            sum, unit,
            [&](Sum& term, int i, int j, Range piece, bool accumulates) {
              if (!accumulates) pin(sum), warpgroup_arrive();
              issue(term.data(), a(i), b(j), accumulates, std::make_index_sequence<kValues<Sum>>{},
                    piece);
            },
            [](Sum& term) { warpgroup_commit_batch(), finish<0>(term); });
        shared.ring.release(count);
      }
    }
    if constexpr (kKeepsLow) blocked::add_scaled(sum, low, unit / blocked::kLowPartGain);
    if constexpr (kParts == 1) {
      finish<0>(sum);
      shared.ring.release(count - 1);
    }
  }

  template <class Tensor>
  CUTE_DEVICE void store(const Tensor& fragment, int which, const blocked::Source&,
                         blocked::Source::Index at) {
    // A fence is slow, so one serves two slices where there is room for the next two as well.
    using Slice = Fragment<Element, 1, kDepth / 8>;
    constexpr int kSlices = sizeof(Tensor) / sizeof(Slice);
    constexpr int kGroup = Shared::kStagingTiles >= 4 && kSlices % 2 == 0 ? 2 : 1;
    constexpr int kGroups = Shared::kStagingTiles / kGroup;
    CUTE_UNROLL
    for (int first = 0; first < kSlices; first += kGroup, ++stores) {
      auto* staging = &shared.staging[warp][stores % kGroups * kGroup];
      await_stores<(kGroups - 1) * kGroup>();
      CUTE_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        store_rows(reinterpret_cast<const Slice*>(fragment.data())[first + i], staging[i].view(),
                   0);
      }
      publish_to_async();
      if (elect_one_sync()) {
        CUTE_UNROLL
        for (int i = 0; i < kGroup; ++i) {
          store_async(staging[i], params.output_maps[which],
                      {at.batch, at.head, at.row + int(warp) * kWarpRows,
                       at.column + (first + i) * kDepth});
        }
      }
    }
  }

  // Where the ring holds all of their depth, as it can in fp32, the warpgroups take turns at the
  // products, and each works on its scores during the other's.
  template <class Products>
  CUTE_DEVICE void in_turn(int depth, Products products) const {
    const bool alternates = kParts > 1 && depth <= Shared::kRingDepth;
    if (alternates) turns.take();
    products();
    if (alternates) turns.pass();
  }

  CUTE_DEVICE void drain() const { await_stores(); }

 private:
  template <bool kDepthDown, int kSize>
  CUTE_DEVICE static auto operand_in(typename Shared::Box* boxes) {
    using Tile = SwizzledTile<Element, kDepthDown ? kDepth : kSize, kDepthDown ? kSize : kDepth>;
    return operand(TileView<Tile, kDepthDown>{*reinterpret_cast<Tile*>(boxes)});
  }
};

template <class Element, auto kConfig, bool kGeneral>
CUTE_DEVICE void run_blocked(const BlockedParams& params, char* shared_memory) {
  constexpr blocked::Config kShape = kConfig.shape;
  using ForScores = BlockedShared<Element, kConfig, kShape.keys, kConfig.score_stages>;
  using ForProducts = BlockedShared<Element, kConfig, kShape.columns, kShape.stages>;
  static_assert(greater(sizeof(ForScores), sizeof(ForProducts)) <= kConfig.geometry().shared_bytes,
                "config.h counts fewer bytes");
  ForScores& for_scores = *reinterpret_cast<ForScores*>(shared_memory);
  ForProducts& for_products = *reinterpret_cast<ForProducts*>(shared_memory);
  auto run = [&](auto... engines) {
    blocked::run_phase<Element, kShape, kConfig.pass == Pass::backward>(params, engines...);
  };
  if (kShape.parts > 1 && blocked::needs_fp64(params)) return;
  specialize<2, 40>(
      [&] { params.phase == blocked::Phase::scores ? for_scores.init() : for_products.init(); },
      [&](unsigned warp) {
        if (warp != 0 || !elect_one_sync()) return;
        run(BlockedProducer<ForScores>{{}, params, for_scores},
            BlockedProducer<ForProducts>{{}, params, for_products});
      },
      [&](unsigned warp) {
        const Turns<2> turns(warp / 4);
        run(BlockedConsumer<ForScores>{{}, params, for_scores, warp, turns},
            BlockedConsumer<ForProducts>{{}, params, for_products, warp, turns});
      });
}

}  // namespace cute_attn::sm90
