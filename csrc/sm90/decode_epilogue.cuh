// Stores the results of a decoding kernel on wgmma.
#pragma once

#include "schedule/decode.cuh"

namespace cute_attn::sm90 {

// `output` views the normalised accumulator, which starts at `first_column`. A whole result goes
// out in vectors, because pairs of 16-bit values would each fill half a sector.
template <class Element, class Tile, class Accumulator, class Output>
CUTE_DEVICE void store_decoded(const DecodeParams& params, const DecodeWork& work,
                               const RowLses<2>& lses, const Accumulator& accumulator,
                               const Output& output, int first_column = 0) {
  if (uniform(work.is_split())) return decode_epilogue<Element, Tile>(params, work, lses, output);
  const int column = first_column + lane_index() % kQuad * kVector<Element>;
  char* rows[2] = {};
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const Tile tile(params, work, output.row(r));
    if (output.row(r) >= tile.live_rows()) continue;
    store_decoded_row<Element>(params, tile, output.row(r), column == 0, lses.lse(r),
                               [&](auto* row) { rows[r] = reinterpret_cast<char*>(row + column); });
  }
  if (!any_lane(rows[0] || rows[1])) return;
  for_each_row_vector(rounded<Element>(accumulator), [&](int r, int further, uint4 vector) {
    if (rows[r] && column + further < params.problem.dim_v)
      __stcg(reinterpret_cast<uint4*>(rows[r] + further * sizeof(Element)), vector);
  });
}

}  // namespace cute_attn::sm90
