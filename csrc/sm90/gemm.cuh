// Asynchronous 64-row products of one warpgroup, on wgmma.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <cute/arch/util.hpp>

#include "sm90/hardware.h"
#include "tile/fragment.cuh"
#include "tile/swizzled_tile.cuh"

namespace cute_attn::sm90 {

namespace GMMA = SM90::GMMA;

// Selects CUTLASS's instruction for a width. CUTLASS's own selector and traits for the less common
// widths would triple the time to compile a kernel.
template <class Element, int kWidth, GMMA::Major kA, GMMA::Major kB>
struct Wgmma;

template <class Element, class OfFp16, class OfBf16, class OfE4m3, class OfInt8>
using Instruction = conditional_t<sizeof(Element) == kHalfBytes,
                                  conditional_t<is_same_v<Element, fp16>, OfFp16, OfBf16>,
                                  conditional_t<is_same_v<Element, e4m3>, OfE4m3, OfInt8>>;

#define CUTE_ATTN_INSTRUCTION(N, source)                                 \
  Instruction<Element, GMMA::MMA_64x##N##x16_F32F16F16_##source<kA, kB>, \
              GMMA::MMA_64x##N##x16_F32BF16BF16_##source<kA, kB>,        \
              GMMA::MMA_64x##N##x32_F32E4M3E4M3_##source##_TN<>,         \
              GMMA::MMA_64x##N##x32_S32S8S8_##source##_TN>
#define CUTE_ATTN_WGMMA(N)                                 \
  template <class Element, GMMA::Major kA, GMMA::Major kB> \
  struct Wgmma<Element, N, kA, kB> {                       \
    using FromShared = CUTE_ATTN_INSTRUCTION(N, SS);       \
    using FromRegisters = CUTE_ATTN_INSTRUCTION(N, RS);    \
  };
CUTE_ATTN_WGMMA(16)
CUTE_ATTN_WGMMA(32)
CUTE_ATTN_WGMMA(64)
CUTE_ATTN_WGMMA(80)
CUTE_ATTN_WGMMA(96)
CUTE_ATTN_WGMMA(128)
CUTE_ATTN_WGMMA(160)
CUTE_ATTN_WGMMA(192)
CUTE_ATTN_WGMMA(256)
#undef CUTE_ATTN_WGMMA
#undef CUTE_ATTN_INSTRUCTION

// The accumulator of a 64 x kColumns product. CUTLASS holds that of int8 in unsigned registers.
template <int kColumns, class Value = float>
using Accumulator = Fragment<Value, 1, kColumns / 8>;

template <class Tensor>
constexpr int kValues = sizeof(Tensor) / sizeof(typename Tensor::value_type);

// An accumulator's rows count from the first of the warpgroup `warp / 4`.
template <class Tensor>
CUTE_DEVICE auto matrix(Tensor& fragment, unsigned warp) {
  return as_matrix<kWarpgroupRows, 16>(fragment, warp * kWarpRows, 0);
}

template <class Tensor>
CUTE_DEVICE void set_zero(Tensor& accumulator) {
  CUTE_UNROLL
  for (int i = 0; i < kValues<Tensor>; ++i) accumulator.data()[i] = typename Tensor::value_type{};
}

template <class Target, class Source>
CUTE_DEVICE auto with_same_bits(const Source& source) {
  Accumulator<2 * kValues<Source>, Target> target;
  CUTE_UNROLL
  for (int i = 0; i < kValues<Source>; ++i)
    target.data()[i] = reinterpret_cast<const Target&>(source.data()[i]);
  return target;
}

// Keeps the compiler from moving uses of an accumulator across this point.
template <class Tensor>
CUTE_DEVICE void pin(Tensor& accumulator) {
  CUTE_UNROLL
  for (int i = 0; i < kValues<Tensor>; ++i) warpgroup_fence_operand(accumulator.data()[i]);
}

// The same for an A operand in registers.
template <class Tensor>
CUTE_DEVICE void pin_operand(Tensor& rounded) {
  CUTE_UNROLL
  for (int i = 0; i < int{sizeof(Tensor) / 4}; ++i)
    warpgroup_fence_operand(reinterpret_cast<uint32_t*>(rounded.data())[i]);
}

// A view of a tile, from row or column `first` of its M or N on, as wgmma addresses it.
template <class View>
class SharedOperand {
  using Tile = typename View::Tile;

 public:
  using Element = typename Tile::Element;
  static constexpr int kDepth = View::kDepth;
  static constexpr auto kMajor = View::kTransposed ? GMMA::Major::MN : GMMA::Major::K;
  static_assert(sizeof(Element) == kHalfBytes || !View::kTransposed, "only 16 bits transpose");

  // In a cluster, an address has the block's rank above the bits that a descriptor takes.
  CUTE_DEVICE SharedOperand(const View& view, unsigned first, bool in_cluster)
      : start_((cast_smem_ptr_to_uint(view.tile.data) / 16 + units(first, 0)) &
               (in_cluster ? 0x3fff : ~0u)) {}

  CUTE_DEVICE uint64_t descriptor(int depth) const {
    // All offsets count 16 bytes.
    GmmaDescriptor layout;
    layout.bitfield.layout_type_ = uint8_t(Tile::kPanelBytes == 128  ? GMMA::LayoutType::B128
                                           : Tile::kPanelBytes == 64 ? GMMA::LayoutType::B64
                                                                     : GMMA::LayoutType::B32);
    layout.bitfield.leading_byte_offset_ = Tile::kPanelSize / kVector<Element>;
    layout.bitfield.stride_byte_offset_ = 8 * Tile::kPanel / kVector<Element>;
    // The address cannot overflow its field, so one addition to the low word saves masking it.
    return uint64_t{layout.reg32_[1]} << 32 | (start_ + (units(0, depth) + layout.reg32_[0]));
  }

 private:
  CUTE_DEVICE static uint32_t units(unsigned index, unsigned depth) {
    const unsigned row = View::kTransposed ? depth : index,
                   column = View::kTransposed ? index : depth;
    constexpr int kUnit = kVector<Element>;
    return column / Tile::kPanel * (Tile::kPanelSize / kUnit) + row * (Tile::kPanel / kUnit) +
           column % Tile::kPanel / kUnit;
  }

  uint32_t start_;
};

template <int kCluster = 1, class View>
CUTE_DEVICE auto operand(const View& view, unsigned first = 0) {
  return SharedOperand<View>(view, first, kCluster > 1);
}

template <class Value, class A, class B, size_t... kIndices>
CUTE_DEVICE void issue(Value* sum, const A& a, const B& b, bool accumulate,
                       std::index_sequence<kIndices...>, Range depth = {0, B::kDepth}) {
  constexpr int kWidth = 2 * sizeof...(kIndices);
  CUTE_UNROLL
  for (int k = depth.begin; k < depth.end; k += kMmaDepth<typename B::Element>) {
    const auto keep = accumulate || k > depth.begin ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
    if constexpr (is_tensor<A>::value) {
      const uint32_t* r = registers(a) + k / kMmaDepth<typename B::Element> * 4;
      Wgmma<typename B::Element, kWidth, GMMA::Major::K, B::kMajor>::FromRegisters::fma(
          r[0], r[1], r[2], r[3], b.descriptor(k), sum[kIndices]..., keep);
    } else {
      Wgmma<typename B::Element, kWidth, A::kMajor, B::kMajor>::FromShared::fma(
          a.descriptor(k), b.descriptor(k), sum[kIndices]..., keep);
    }
  }
}

// An operand A whose first columns are in registers, so that only the rest is read again.
template <class Held, class Shared>
struct PartlyHeld {
  Held held;
  Shared whole;
};

template <class Value, class Held, class Shared, class B, size_t... kIndices>
CUTE_DEVICE void issue(Value* sum, const PartlyHeld<Held, Shared>& a, const B& b, bool accumulate,
                       std::index_sequence<kIndices...> indices) {
  constexpr int kHeldColumns = 2 * kValues<Held>;
  issue(sum, a.held, b, accumulate, indices, {0, kHeldColumns});
  issue(sum, a.whole, b, true, indices, {kHeldColumns, B::kDepth});
}

// Starts sum (64, N) += A (64, K) B (N, K). B is an operand(); A is one too, a rounded Fragment, or
// PartlyHeld. Nothing may touch the sum or A's registers until `finish`.
template <bool kAccumulate = true, class Sum, class A, class B>
CUTE_DEVICE void start_multiply_add(Sum& sum, const A& a, const B& b) {
  if constexpr (kAccumulate) pin(sum);
  warpgroup_arrive();
  issue(sum.data(), a, b, kAccumulate, std::make_index_sequence<kValues<Sum>>{});
  warpgroup_commit_batch();
}

template <class Sum, class A, class B>
CUTE_DEVICE void start_multiply(Sum& product, const A& a, const B& b) {
  start_multiply_add<false>(product, a, b);
}

// Waits for all but the last kPending products that were started. `sums` are among the finished.
template <int kPending, class... Sums>
CUTE_DEVICE void finish(Sums&... sums) {
  warpgroup_wait<kPending>();
  (pin(sums), ...);
}

}  // namespace cute_attn::sm90
