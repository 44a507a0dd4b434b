// Block-wide products on mma.sync, with operands read by ldmatrix.
#pragma once

#include <cute/algorithm/gemm.hpp>
#include <cute/arch/copy_sm75.hpp>

#include "tile/fragment.cuh"
#include "tile/swizzled_tile.cuh"

namespace cute_attn::sm80 {

// The warps form a grid of kRowWarps along the product's rows by kWarps / kRowWarps along its
// columns.
template <class Element, int kWarps, int kRowWarps>
class BlockMma {
 public:
  static constexpr int kColumnWarps = kWarps / kRowWarps;
  static constexpr bool kInt8 = is_same_v<Element, int8_t>;
  static_assert(kInt8 || sizeof(Element) == kHalfBytes, "there are no other instructions here");
  using Operation =
      conditional_t<kInt8, SM80_16x8x32_S32S8S8S32_TN,
                    conditional_t<is_same_v<Element, fp16>, SM80_16x8x16_F32F16F16F32_TN,
                                  SM80_16x8x16_F32BF16BF16F32_TN>>;
  // A warp's atoms come in pairs, side by side: a 16 x 16 block, one ldmatrix.x4 of either operand.
  using PairedColumns = Layout<Shape<_8, Int<kColumnWarps>, _2>, Stride<_1, _16, _8>>;
  static constexpr int kRowStep = 16 * kRowWarps, kColumnStep = 16 * kColumnWarps;
  static constexpr int kDepthStep = kMmaDepth<Element>;
  using Tiled = TiledMMA<MMA_Atom<Operation>, Layout<Shape<Int<kRowWarps>, Int<kColumnWarps>, _1>>,
                         Tile<Int<kRowStep>, PairedColumns, Int<kDepthStep>>>;

  // These return where a warp's first block lies.
  CUTE_HOST_DEVICE static constexpr unsigned warp_row(unsigned warp) {
    return warp % kRowWarps * 16;
  }
  CUTE_HOST_DEVICE static constexpr unsigned warp_column(unsigned warp) {
    return warp / kRowWarps % kColumnWarps * 16;
  }

  template <int kRows, int kColumns>
  CUTE_DEVICE static auto zeros() {
    static_assert(kRows % kRowStep == 0 && kColumns % kColumnStep == 0,
                  "each warp takes whole blocks");
    Fragment<conditional_t<kInt8, int, float>, kRows / kRowStep, 2 * kColumns / kColumnStep> sum;
    matrix(sum).for_each([&](int r, int c) { matrix(sum)(r, c) = 0; });
    return sum;
  }

  template <class Tensor>
  CUTE_DEVICE static auto matrix(Tensor& fragment) {
    return as_matrix<kRowStep, kColumnStep>(fragment, warp_row(warp_index()),
                                            warp_column(warp_index()));
  }

  // sum (M, N) += A (M, K) B (N, K). B is a TileView; A is one too, or a 16-bit Fragment.
  template <class Sum, class A, class B>
  CUTE_DEVICE static void multiply_add(Sum& sum, const A& a, const B& b) {
    constexpr int kAcross = 2 * B::kSize / kColumnStep, kSteps = B::kDepth / kDepthStep;
    constexpr int kDown = sizeof(Sum) / sizeof(float) / 4 / kAcross;
    const auto load_a = a_loader<kSteps>(a);
    const auto load_b = b_loader(b);
    CUTE_UNROLL
    for (int k = 0; k < kSteps; ++k) {
      Tensor tCrA = make_tensor<Element>(Shape<Int<kDepthStep / 2>, Int<kDown>>{});
      Tensor tCrB = make_tensor<Element>(Shape<Int<kDepthStep / 4>, Int<kAcross>>{});
      CUTE_UNROLL
      for (int m = 0; m < kDown; ++m) blocks(tCrA)[m] = load_a(m, k);
      CUTE_UNROLL
      for (int n = 0; n < kAcross / 2; ++n) blocks(tCrB)[n] = load_b(n, k);
      gemm(Tiled{}, sum, tCrA, tCrB, sum);
    }
  }

  // Loads the whole of an A operand into registers.
  template <class A>
  CUTE_DEVICE static auto load_operand(const A& a) {
    constexpr int kDown = A::kSize / kRowStep, kSteps = A::kDepth / kDepthStep;
    const auto load_a = a_loader<kSteps>(a);
    Fragment<Element, kDown, 2 * kSteps> fragment;
    CUTE_UNROLL
    for (int i = 0; i < kDown * kSteps; ++i) blocks(fragment)[i] = load_a(i / kSteps, i % kSteps);
    return fragment;
  }

  // Writes a rounded accumulator to its place in a tile.
  template <class Tensor, class Tile>
  CUTE_DEVICE static void store(Tensor fragment, Tile& tile) {
    const Matrix values = matrix(fragment);
    const auto cursor = tile.cursor(values.row(0), values.column(0));
    values.for_each([&](int r, int c) {
      if (c % 2 != 0) return;
      cursor.template at<uint32_t>(values.row_offset(r), values.column_offset(c)) =
          reinterpret_cast<const uint32_t&>(values(r, c));
    });
  }

 protected:
  // The four registers of a block of an operand: 16 rows, kDepthStep deep.
  struct Block {
    uint32_t quarters[4];
  };

  template <class Tensor>
  CUTE_DEVICE static Block* blocks(Tensor& fragment) {
    return reinterpret_cast<Block*>(fragment.data());
  }

  // Returns load(i, k) for blocks that lie kStep apart in M or N. Each eight lanes name the 8 x 8
  // quarter of the first block that is at (index, depth).
  template <int kStep, class View>
  CUTE_DEVICE static auto loader(const View& view, int index, int depth) {
    auto cursor = View::kTransposed ? view.tile.cursor(depth + lane_index() % 8, index)
                                    : view.tile.cursor(index + lane_index() % 8, depth);
    // Otherwise each swizzled address would hold a register.
    cursor.offset = not_hoisted(cursor.offset);
    return [cursor](int i, int k) {
      Block block;
      auto& [r0, r1, r2, r3] = block.quarters;
      if constexpr (View::kTransposed) {
        SM75_U16x8_LDSM_T::copy(cursor.at(k * kDepthStep, i * kStep), r0, r1, r2, r3);
      } else {
        SM75_U32x4_LDSM_N::copy(cursor.at(i * kStep, k * kDepthStep), r0, r1, r2, r3);
      }
      return block;
    };
  }

  template <int kSteps, class A>
  CUTE_DEVICE static auto a_loader(const A& a) {
    if constexpr (is_tensor<A>::value) {
      return
          [&a](int m, int k) { return reinterpret_cast<const Block*>(a.data())[m * kSteps + k]; };
    } else {
      const unsigned quarter = lane_index() / 8;
      return loader<kRowStep>(a, warp_row(warp_index()) + quarter % 2 * 8,
                              quarter / 2 * kVector<Element>);
    }
  }

  template <class B>
  CUTE_DEVICE static auto b_loader(const B& b) {
    const unsigned quarter = lane_index() / 8;
    return loader<kColumnStep>(b, warp_column(warp_index()) + quarter / 2 * 8,
                               quarter % 2 * kVector<Element>);
  }
};

}  // namespace cute_attn::sm80
