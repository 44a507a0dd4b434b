// One warp's two products with tiles of an FP8 cache, which are widened in registers.
//
// A tile holds pairs of e4m3 as 16-bit elements, so ldmatrix gives a thread twice the columns that
// mma.sync expects of it. The order of a sum's terms is free, and so is that of an output's
// columns, so both follow what the thread gets.
#pragma once

#include "sm80/gemm.cuh"
#include "tile/fp8.cuh"

namespace cute_attn::sm80 {

template <class Query>
class Fp8Mma : public BlockMma<fp16, 1, 1> {
 public:
  // scores (16, keys) += Q (16, dim) K (keys, dim). A thread has 4 neighbours of each 16 columns.
  template <class Sum, class Queries, class Keys>
  CUTE_DEVICE static void add_scores(Sum& scores, Queries& q, Keys& k) {
    const auto load_k = b_loader(k.view());
    auto cursor = q.cursor(lane_index() / kQuad, lane_index() % kQuad * 4);
    cursor.offset = not_hoisted(cursor.offset);
    CUTE_UNROLL
    for (int column = 0; column < Queries::kColumns; column += 32) {
      Block of_queries[2];
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint2 upper = cursor.template at<uint2>(0, column + 16 * half),
                    lower = cursor.template at<uint2>(8, column + 16 * half);
        of_queries[half] = {upper.x, lower.x, upper.y, lower.y};
      }
      CUTE_UNROLL
      for (int n = 0; n < Keys::kRows / 16; ++n) {
        const Block of_keys = load_k(n, column / 32);
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i)
          add_atom<Query>(scores, 2 * n + i / 2, of_queries[i % 2], of_keys.quarters[i],
                          of_keys.quarters[i] >> 16);
      }
    }
  }

  // output (16, dim) += P (16, keys) V (keys, dim). Of two neighbouring atoms, the first has the
  // even ones of 16 columns, and the second the odd ones.
  template <class Sum, class Weights, class Values>
  CUTE_DEVICE static void add_values(Sum& output, Weights weights, Values& v) {
    const auto load_v = b_loader(v.transposed());
    CUTE_UNROLL
    for (int k = 0; k < Values::kRows / 16; ++k) {
      CUTE_UNROLL
      for (int n = 0; n < Values::kColumns / 16; ++n) {
        const Block of_values = load_v(n, k);
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const uint32_t* keys = of_values.quarters + i / 2 * 2;
          const uint32_t bytes = i % 2 ? 0x31 : 0x20;
          add_atom<fp16>(output, 4 * n + i, blocks(weights)[k], __byte_perm(keys[0], 0, bytes),
                         __byte_perm(keys[1], 0, bytes));
        }
      }
    }
  }

 private:
  // B is the two pairs of e4m3 in the low halves of `first` and `second`.
  template <class Element, class Sum>
  CUTE_DEVICE static void add_atom(Sum& sum, int atom, const Block& a, uint32_t first,
                                   uint32_t second) {
    float* d = sum.data() + 4 * atom;
    const auto& [a0, a1, a2, a3] = a.quarters;
    BlockMma<Element, 1, 1>::Operation::fma(d[0], d[1], d[2], d[3], a0, a1, a2, a3,
                                            widened_pair<Element>(first),
                                            widened_pair<Element>(second), d[0], d[1], d[2], d[3]);
  }
};

}  // namespace cute_attn::sm80
