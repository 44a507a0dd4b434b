// The operands of tangent.cuh stream through shared memory in slices of the head dim, four tiles at
// a time. So one kernel serves every width, in 16 bits and in fp32.
#pragma once

#include "sm80/fp32_gemm.cuh"
#include "sm80/tangent.h"

namespace cute_attn::sm80 {

constexpr int kSlots = 4;

// load(rows) starts the next slice on its way, and land(slots) returns its tiles to the whole
// block. `slots` has a bit for each that will be read.
template <class Element>
class Slots {
 public:
  static constexpr int kSlice = 64, kThreads = 32 * TangentConfig::warps;
  template <int kColumns>
  using Tile = SwizzledTile<Element, TangentConfig::queries, kColumns>;
  using Buffers = Tile<kSlice>[2][kSlots];

  CUTE_DEVICE explicit Slots(Buffers& buffers) : buffers_(buffers) {}

  CUTE_DEVICE void load(const GlobalRows<Element> (&rows)[kSlots]) {
    CUTE_UNROLL
    for (int i = 0; i < kSlots; ++i) load_async<kThreads>(buffers_[landed_ % 2][i], rows[i]);
  }

  CUTE_DEVICE Tile<kSlice>* land(unsigned) {
    await_loads();
    return buffers_[landed_++ % 2];
  }

 private:
  Buffers& buffers_;
  unsigned landed_ = 0;
};

// fp32 travels through registers, where it is split.
template <>
class Slots<fp32> {
 public:
  static constexpr int kSlice = 32, kThreads = 32 * TangentConfig::warps;
  template <int kColumns>
  using Tile = Fp32Tile<TangentConfig::queries, kColumns>;
  using Buffers = Tile<kSlice>[kSlots];

  CUTE_DEVICE explicit Slots(Buffers& buffers) : buffers_(buffers) {}

  CUTE_DEVICE void load(const GlobalRows<fp32> (&rows)[kSlots]) {
    CUTE_UNROLL
    for (int i = 0; i < kSlots; ++i) in_flight_[i].load(rows[i]);
  }

  CUTE_DEVICE Tile<kSlice>* land(unsigned slots) {
    __syncthreads();
    CUTE_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (i % 2 == 0 || slots >> i & 1) in_flight_[i].store(buffers_[i]);
    }
    __syncthreads();
    return buffers_;
  }

 private:
  Buffers& buffers_;
  TileInFlight<Tile<kSlice>, kThreads> in_flight_[kSlots];
};

// A step takes so many slices of each kind, in this order. Each tile is followed by its tangent.
struct SliceCounts {
  int scores;            // Q and K.
  int grads = 0;         // dO, whose tangent is 0, and V.
  int score_result = 0;  // Two adjacent slices of the walked side's Q or K.
  int value_result = 0;  // The same of its dO or V.
};

// Delivers the slices of all steps of a work tile's walk, and loads one ahead. The results start at
// `first_column`.
template <class Element, bool kOwnsKeys, class WorkTile>
class SliceStream {
  static constexpr int kSlice = Slots<Element>::kSlice;

 public:
  CUTE_DEVICE SliceStream(const TangentParams& params, const WorkTile& tile, Slots<Element>& slots,
                          SliceCounts counts, int first_column = 0)
      : params_(params), tile_(tile), slots_(slots), counts_(counts), first_column_(first_column) {
    find_rows();
    load_next();
  }

  CUTE_DEVICE const SliceCounts& counts() const { return counts_; }

  CUTE_DEVICE auto* next() {
    auto* tiles = slots_.land(loaded_);
    load_next();
    return tiles;
  }

 private:
  // Each of eight lanes finds one operand's rows in a new step. For every slice, that would take as
  // long as its products.
  CUTE_DEVICE void find_rows() {
    if (!tile_.walk.has(step_)) return;
    const Problem& problem = params_.problem;
    const Tangents& tangents = params_.tangents;
    const unsigned lane = not_hoisted(lane_index());
    const bool is_tangent = lane & 1, of_keys = lane & 2, of_values = lane & kSlots;
    const Operand& of_query = of_values ? params_.grad_out : is_tangent ? tangents.q : params_.q;
    const Operand& of_key =
        of_values ? (is_tangent ? tangents.v : params_.v) : (is_tangent ? tangents.k : params_.k);
    const TileCoord coord = tile_.coord(step_);
    const Sequence sequence = problem.sequence(coord.batch);
    const Span span = of_keys ? sequence.keys : sequence.queries;
    const int first = of_keys ? coord.first_key : coord.first_query;
    const int count = is_tangent && of_values && !of_keys ? 0 : span.length - first;
    own_ =
        head_rows<Element>(of_keys ? of_key : of_query, {span.entry, span.first_row + first, count},
                           of_keys ? problem.kv_head(coord.head) : coord.head, 0);
  }

  CUTE_DEVICE void load_next() {
    if (!tile_.walk.has(step_)) return;
    const int products = counts_.scores + counts_.grads;
    const bool is_result = slice_ >= products;
    const int index = is_result ? slice_ - products : slice_;
    const int of_scores = is_result ? counts_.score_result : counts_.scores;
    const bool of_values = index >= of_scores;
    const int within = of_values ? index - of_scores : index;

    GlobalRows<Element> rows[kSlots];
    CUTE_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      const int lane = of_values * kSlots + (is_result ? (kOwnsKeys ? 0 : 2) + i % 2 : i);
      const auto data = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own_.data), lane);
      const GlobalRows<Element> whole{reinterpret_cast<Element*>(data),
                                      __shfl_sync(kWholeWarp, own_.stride, lane),
                                      __shfl_sync(kWholeWarp, own_.rows, lane),
                                      of_values ? params_.problem.dim_v : params_.problem.dim};
      rows[i] = whole.from_column(is_result ? first_column_ + (2 * within + i / 2) * kSlice
                                            : within * kSlice);
    }
    slots_.load(rows);
    loaded_ = !of_values ? 0b1111 : !is_result ? 0b1101 : kOwnsKeys ? 0b0101 : 0b1111;
    if (++slice_ < products + counts_.score_result + counts_.value_result) return;
    slice_ = 0, step_ = tile_.walk.after(step_);
    find_rows();
  }

  const TangentParams& params_;
  const WorkTile& tile_;
  Slots<Element>& slots_;
  const SliceCounts counts_;
  const int first_column_;
  decltype(std::declval<WorkTile>().walk.first()) step_ = tile_.walk.first();
  int slice_ = 0;
  unsigned loaded_;  // dO has no tangent, which leaves slots empty.
  GlobalRows<Element> own_;
};

}  // namespace cute_attn::sm80
