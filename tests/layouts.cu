// Checks the layouts that the kernels spell out against CuTe's own. It passes if it compiles.
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "sm80/gemm.cuh"
#include "sm90/gemm.cuh"

using namespace cute_attn;

// CuTe's layout takes (thread, register) to row + kRows * column.
template <int kRows, class CuteLayout, class View>
constexpr bool thread_agrees(CuteLayout expected, int thread, const View& view) {
  const auto transposed = view.transposed();
  for (int r = 0; r < View::kRows; ++r) {
    for (int c = 0; c < View::kColumns; ++c) {
      const int place = expected(thread, int(&view(r, c) - view.values));
      if (place != view.row(r) + kRows * view.column(c)) return false;
      if (place != transposed.column(r) + kRows * transposed.row(c)) return false;
      if (&transposed(c, r) != &view(r, c)) return false;
    }
  }
  return true;
}

template <int kColumns, class CuteLayout>
constexpr bool is_wgmma_layout(CuteLayout expected) {
  using View = Matrix<float, 1, kColumns / 8, sm90::kWarpgroupRows, 16, false>;
  float registers[kColumns / 2] = {};
  for (int thread = 0; thread < sm90::kWarpgroupThreads; thread += 5) {
    const View view = View::of_lane(registers, thread % 32, thread / 32 * sm90::kWarpRows, 0);
    if (!thread_agrees<sm90::kWarpgroupRows>(expected, thread, view)) return false;
  }
  return true;
}

static_assert(is_wgmma_layout<24>(GMMA::CLayout_64xN<24>{}));
static_assert(!is_wgmma_layout<16>(Layout<Shape<_128, _8>>{}));

// A rounded accumulator is the A operand of the next product, as it is.
static_assert(is_wgmma_layout<16>(GMMA::ALayout_64x16{}));

// as_fp8_operand and column_at_depth together put each weight beside its own key.
template <class Order>
constexpr bool is_fp8_operand(Order column_at) {
  for (int thread = 0; thread < sm90::kWarpgroupThreads; thread += 5) {
    for (int byte = 0; byte < 16; ++byte) {
      const int place = GMMA::ALayout_64x32{}(thread, byte);
      if (GMMA::CLayout_64xN<32>{}(thread, value_of_byte(byte)) !=
          place % 64 + 64 * column_at(place / 64))
        return false;
    }
  }
  return true;
}

static_assert(is_fp8_operand(column_at_depth));
static_assert(!is_fp8_operand([](int depth) { return depth; }));

// Compares one block of each warp, which is the tile of the TiledMMA.
template <int kWarps, int kRowWarps>
constexpr bool is_mma_sync_layout() {
  using Mma = sm80::BlockMma<fp16, kWarps, kRowWarps>;
  using View = Matrix<float, 1, 2, Mma::kRowStep, Mma::kColumnStep, false>;
  using CuteLayout = decltype(typename Mma::Tiled{}.get_layoutC_TV());
  float registers[8] = {};
  for (int thread = 0; thread < 32 * kWarps; thread += 5) {
    const int warp = thread / 32;
    const View view =
        View::of_lane(registers, thread % 32, Mma::warp_row(warp), Mma::warp_column(warp));
    if (!thread_agrees<Mma::kRowStep>(CuteLayout{}, thread, view)) return false;
  }
  return true;
}

static_assert(is_mma_sync_layout<4, 4>());
static_assert(is_mma_sync_layout<4, 1>());
static_assert(is_mma_sync_layout<8, 2>());

// CuTe swizzles the addresses of bytes.
template <class Element, int kColumns, class Atom>
constexpr bool is_tiling_of(Atom) {
  using Tile = SwizzledTile<Element, 16, kColumns>;
  using Tiled = decltype(tile_to_shape(Atom{}, Shape<Int<Tile::kRows>, Int<kColumns>>{}));
  for (int row = 0; row < Tile::kRows; ++row) {
    for (int column = 0; column < kColumns; column += 7) {
      const int bytes = Tiled{}.layout_b()(row, column) * sizeof(Element);
      if (Tiled{}.layout_a()(bytes) != Tile::index_of(row, column) * sizeof(Element)) return false;
      if (Tiled{}.layout_a()(bytes) !=
          swizzled_offset(Tile::kRows, kColumns * sizeof(Element), row, column * sizeof(Element)))
        return false;
    }
  }
  return true;
}

static_assert(is_tiling_of<fp16, 128>(GMMA::Layout_K_SW128_Atom<fp16>{}));
static_assert(is_tiling_of<bf16, 96>(GMMA::Layout_K_SW64_Atom<bf16>{}));
static_assert(is_tiling_of<uint8_t, 256>(GMMA::Layout_K_SW128_Atom<uint8_t>{}));
static_assert(is_tiling_of<uint8_t, 64>(GMMA::Layout_K_SW64_Atom<uint8_t>{}));
static_assert(is_tiling_of<uint8_t, 96>(GMMA::Layout_K_SW32_Atom<uint8_t>{}));
static_assert(!is_tiling_of<fp16, 128>(GMMA::Layout_K_SW64_Atom<fp16>{}));
