#include "sm90/decode_loads.h"

#include <numeric>

#include "launch/cost.h"
#include "passes/decode_setup.h"
#include "sm90/tensor_maps.h"

namespace cute_attn::sm90 {
namespace {

// A box lies within one page and one half of a tile. Smaller ones are slower than a gather.
int box_rows_of(const Problem& problem, int tile_keys) {
  constexpr int kLeastRows = 16;
  const Lengths& lengths = problem.key_lengths;
  if (lengths.pages && problem.cache.left_padding) return 0;
  const int rows = lengths.pages ? std::gcd(int{lengths.page_size}, tile_keys / 2) : tile_keys / 2;
  return rows >= kLeastRows ? rows : 0;
}

KeySide side_of(const Bindings& bind, SideColumns columns, int box_rows) {
  constexpr int kColumns = 128;  // This gives boxes of 128 bytes, from an FP8 cache too.
  Extent extent = Extents(bind.call.problem, kColumns, kColumns).k;
  extent.dim = columns.count, extent.promotion_bytes = 256;
  Operand operand = bind.call.*columns.tensor;
  operand.data = static_cast<char*>(operand.data) + columns.first * extent.element_bytes;
  return {box_rows ? extent.map(bind, operand, box_rows) : TensorMap{}, operand, columns.count};
}

}  // namespace

Report decode_launches(const Job& job, Plan& plan, SideColumns first, SideColumns second) {
  const WorkEstimate work = cost::forward_work(job);
  const passes::DecodeSetup setup(
      job, plan, work,
      {.is_persistent = true, .steps_to_start = cost::model.steps_to_start_a_piece});
  const int box_rows = box_rows_of(job.problem, job.variant.keys);
  plan.launch(job.kernel(/*follows_closely=*/true), setup.blocks(), [=](const Bindings& bind) {
    return TmaDecodeParams{setup.params(bind),
                           {side_of(bind, first, box_rows), side_of(bind, second, box_rows)},
                           box_rows};
  });
  return setup.finish(job, plan);
}

}  // namespace cute_attn::sm90
