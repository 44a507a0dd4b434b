// Tiles of fp32 values in three bf16 parts, and block-wide products of them.
#pragma once

#include <numeric>

#include "sm80/copy.cuh"
#include "sm80/gemm.cuh"
#include "tile/bf16x3.cuh"

namespace cute_attn::sm80 {

template <int kRows_, int kColumns_>
struct Fp32Tile {
  using Part = SwizzledTile<bf16, kRows_, kColumns_>;
  Part parts[kBf16Parts];

  CUTE_DEVICE Bf16x3<TileView<Part, false>> view() {
    return {{{parts[0]}, {parts[1]}, {parts[2]}}};
  }
  CUTE_DEVICE Bf16x3<TileView<Part, true>> transposed() {
    return {{{parts[0]}, {parts[1]}, {parts[2]}}};
  }
};

// A tile on its way from global memory, in the registers of kThreads threads. They go on working
// between `load` and `store`, which splits it.
template <class Tile, int kThreads>
class TileInFlight {
  using Part = typename Tile::Part;
  static constexpr int kWidth = kVector<bf16>, kAcross = Part::kPanel / kWidth;
  static constexpr int kDown = kThreads / kAcross, kPanels = Part::kColumns / Part::kPanel;
  static_assert(Part::kRows % kDown == 0, "the threads must cover whole rows of the tile");

 public:
  CUTE_DEVICE void load(const GlobalRows<float>& global) {
    for_each([&](auto& values, int down, int across) {
      const auto [address, exists] = global.at(row() + down, column() + across);
      const bool is_live = exists && column() + across < global.columns;
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) {
        reinterpret_cast<float4*>(values.data())[i] =
            is_live ? __ldg(reinterpret_cast<const float4*>(address) + i) : float4{};
      }
    });
  }

  CUTE_DEVICE void store(Tile& tile) {
    for_each([&](auto& values, int down, int across) {
      const Bf16x3 split = split_in_three(values);
      CUTE_UNROLL
      for (int i = 0; i < kBf16Parts; ++i) {
        tile.parts[i].cursor(row(), column()).template at<uint4>(down, across) =
            *reinterpret_cast<const uint4*>(split.parts[i].data());
      }
    });
  }

  CUTE_DEVICE static void copy(Tile& tile, const GlobalRows<float>& global) {
    TileInFlight in_flight;
    in_flight.load(global), in_flight.store(tile);
  }

 private:
  CUTE_DEVICE static int row() { return threadIdx.x % kThreads / kAcross; }
  CUTE_DEVICE static int column() { return threadIdx.x % kAcross * kWidth; }

  template <class Visit>
  CUTE_DEVICE void for_each(Visit visit) {
    CUTE_UNROLL
    for (int i = 0; i < Part::kRows / kDown * kPanels; ++i)
      visit(values_[i], i / kPanels * kDown, i % kPanels * Part::kPanel);
  }

  decltype(make_tensor<float>(Int<kWidth>{})) values_[Part::kRows / kDown * kPanels];
};

// A BlockMma whose operands are Bf16x3 of what that one takes.
template <int kWarps, int kRowWarps>
class Fp32Mma : BlockMma<bf16, kWarps, kRowWarps> {
  using Base = BlockMma<bf16, kWarps, kRowWarps>;

 public:
  using Base::matrix, Base::zeros;

  // A product is computed from zero, a few columns at a time, and then added by ordinary additions.
  // A long sum inside the tensor cores would drift.
  template <bool kSwapped = false, class Sum, class A, class B>
  CUTE_DEVICE static void multiply_add(Sum& sum, const Bf16x3<A>& a, const Bf16x3<B>& b) {
    constexpr int kAcross = 2 * B::kSize / Base::kColumnStep, kSteps = B::kDepth / Base::kDepthStep;
    constexpr int kDown = sizeof(Sum) / sizeof(float) / 4 / kAcross;
    constexpr int kAtoms = std::gcd(is_tensor<A>::value ? max(4 / kDown, 2) : 4, kAcross);
    CUTE_UNROLL
    for (int first = 0; first < kAcross; first += kAtoms) {
      Tensor large = Base::template zeros<kDown * Base::kRowStep, kAtoms / 2 * Base::kColumnStep>();
      Tensor small = large, terms = large;
      const auto load_a =
          map_parts(a, [](const A& part) { return Base::template a_loader<kSteps>(part); });
      const auto load_b = map_parts(b, [](const B& part) { return Base::b_loader(part); });
      CUTE_UNROLL
      for (int k = 0; k < kSteps; ++k) {
        decltype(make_tensor<bf16>(Shape<_8, Int<kDown>>{})) tCrA[kBf16Parts];
        decltype(make_tensor<bf16>(Shape<_4, Int<kAtoms>>{})) tCrB[kBf16Parts];
        CUTE_UNROLL
        for (int i = 0; i < kBf16Parts; ++i) {
          CUTE_UNROLL
          for (int m = 0; m < kDown; ++m) Base::blocks(tCrA[i])[m] = load_a.parts[i](m, k);
          CUTE_UNROLL
          for (int n = 0; n < kAtoms / 2; ++n)
            Base::blocks(tCrB[i])[n] = load_b.parts[i](first / 2 + n, k);
        }
        multiply_parts<kSwapped>(large, small, [&](auto& term, int i, int j) {
          gemm(typename Base::Tiled{}, term, tCrA[i], tCrB[j], term);
        });
        if ((k + 1) * Base::kDepthStep % kBf16TermDepth != 0 && k + 1 < kSteps) continue;
        matrix(large).for_each([&](int r, int c) {
          float &term = matrix(large)(r, c), &earlier = matrix(terms)(r, c);
          earlier = k * Base::kDepthStep < kBf16TermDepth ? term : earlier + term, term = 0;
        });
      }
      matrix(large).for_each([&](int r, int c) {
        matrix(sum)(r, 2 * first + c) += matrix(terms)(r, c) + matrix(small)(r, c);
      });
    }
  }

  template <class A>
  CUTE_DEVICE static auto load_operand(const Bf16x3<A>& a) {
    return map_parts(a, [](const A& part) { return Base::load_operand(part); });
  }

  // Splits an accumulator, and writes it to its place in a tile.
  template <class Tensor, class Tile>
  CUTE_DEVICE static void store(const Tensor& accumulator, Tile& tile) {
    const Bf16x3 split = split_in_three(accumulator);
    CUTE_UNROLL
    for (int i = 0; i < kBf16Parts; ++i) Base::store(split.parts[i], tile.parts[i]);
  }

 private:
  template <class Part, class Make>
  CUTE_DEVICE static auto map_parts(const Bf16x3<Part>& operand, Make make) {
    return Bf16x3<decltype(make(operand.parts[0]))>{
        {make(operand.parts[0]), make(operand.parts[1]), make(operand.parts[2])}};
  }
};

}  // namespace cute_attn::sm80
