// The engine of blocked/phases.cuh on wgmma. A producer thread and two consumer warpgroups walk the
// same products; each stage holds 64 of the depth of both operands, in all their parts.
#pragma once

#include "blocked/phases.cuh"
#include "sm90/copy.cuh"
#include "sm90/gemm.cuh"

namespace cute_attn::sm90 {

template <class Element, auto kConfig>
struct BlockedShared {
  static constexpr blocked::Config kShape = kConfig.shape;
  static constexpr int kDepth = kConfig.depth, kConsumerWarps = 8;
  using Box = SwizzledTile<Element, kDepth, kDepth>;
  using Staging = SwizzledTile<Element, kWarpRows, kDepth>;

  // Boxes side by side are a tile in either orientation.
  struct Stage {
    Box a[kShape.parts][kShape.queries / kDepth];
    Box b[kShape.parts][kShape.widest() / kDepth];
  };

  Stage stages[kShape.stages];
  Staging staging[kConsumerWarps][kConfig.staging_tiles];
  Ring<kShape.stages> ring;
};

template <class Element, auto kConfig>
struct BlockedProducer {
  using Shared = BlockedShared<Element, kConfig>;
  static constexpr bool kComputes = false;

  const BlockedParams& params;
  Shared& shared;
  unsigned count = 0;

  template <int kColumns>
  CUTE_DEVICE Int<kColumns> zeros() const {
    return {};
  }

  template <bool kDepthDownA, bool kDepthDownB, int kColumns>
  CUTE_DEVICE void multiply(Int<kColumns>, int input, blocked::Position a, blocked::Position b,
                            int depth) {
    constexpr int kDepth = Shared::kDepth, kParts = Shared::kShape.parts,
                  kRows = Shared::kShape.queries;
    const auto first_a = params.inputs[input].index(a), first_b = params.inputs[input + 1].index(b);
    CUTE_NO_UNROLL
    for (int k = 0; k < depth; k += kDepth, ++count) {
      auto& stage = shared.stages[shared.ring.stage(count)];
      uint64_t* barrier = shared.ring.acquire(count).arrive_expecting(kParts * (kRows + kColumns) *
                                                                      kDepth * sizeof(Element));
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

  CUTE_DEVICE void drain() const {}
};

template <class Element, auto kConfig>
struct BlockedConsumer {
  using Shared = BlockedShared<Element, kConfig>;
  static constexpr bool kComputes = true;
  static constexpr int kDepth = Shared::kDepth, kParts = Shared::kShape.parts;

  const BlockedParams& params;
  Shared& shared;
  unsigned warp;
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

  template <bool kDepthDownA, bool kDepthDownB, class Sum>
  CUTE_DEVICE void multiply(Sum& sum, int, blocked::Position, blocked::Position, int depth) {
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
      } else {
        // A long sum in the tensor cores would drift, since they truncate.
        Sum term;
        blocked::for_each_pair<kParts, !kDepthDownB>(
            [&](int i, int j, bool is_first) {
              if (is_first) warpgroup_arrive();
              issue(term.data(), a(i), b(j), !is_first, std::make_index_sequence<kValues<Sum>>{});
            },
            [&] {
              warpgroup_commit_batch();
              finish<0>(term);
              blocked::add_to(sum, term);
              pin(sum);
            });
        shared.ring.release(count);
      }
    }
    if constexpr (kParts == 1) {
      finish<0>(sum);
      shared.ring.release(count - 1);
    }
  }

  template <class Tensor>
  CUTE_DEVICE void store(const Tensor& fragment, int which, const blocked::Source& target,
                         blocked::Position at, int part) {
    using Slice = Fragment<Element, 1, kDepth / 8>;
    const auto [batch, head, row, column] = target.index(at, part);
    CUTE_UNROLL
    for (int i = 0; i < int{sizeof(Tensor) / sizeof(Slice)}; ++i, ++stores) {
      auto& staging = shared.staging[warp][stores % kConfig.staging_tiles];
      await_stores<kConfig.staging_tiles - 1>();
      send_rounded_rows(reinterpret_cast<const Slice*>(fragment.data())[i], staging,
                        params.output_maps[which],
                        {batch, head, row + int(warp) * kWarpRows, column + i * kDepth});
    }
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
  using Shared = BlockedShared<Element, kConfig>;
  static_assert(sizeof(Shared) <= kConfig.geometry().shared_bytes, "config.h counts fewer bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  auto run = [&](auto engine) {
    blocked::run_phase<Element, Shared::kShape, kConfig.pass == Pass::backward>(params, engine);
  };
  specialize<2>(
      [&] { shared.ring.init(1, Shared::kConsumerWarps); },
      [&](unsigned warp) {
        if (warp == 0 && elect_one_sync()) run(BlockedProducer<Element, kConfig>{params, shared});
      },
      [&](unsigned warp) { run(BlockedConsumer<Element, kConfig>{params, shared, warp}); });
}

}  // namespace cute_attn::sm90
