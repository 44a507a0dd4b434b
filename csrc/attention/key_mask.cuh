// Applies a key mask, which all queries share, such as that of a padded batch. A tile of it is so
// small that kernels read it where the user has it, with no summary.
#pragma once

#include "attention/tile_coord.h"
#include "tile/fragment.cuh"

namespace cute_attn {

// One head's row of a key mask, as terms to add to the scores. A bool is 0 or -inf.
template <class Element>
class KeyMask {
 public:
  CUTE_DEVICE KeyMask(const Mask& mask, int batch, int head, int keys)
      : mask_(mask), first_(mask.offset(batch, head, 0, 0)), last_key_(keys - 1) {}

  // Sets terms[i] to the term of key_of(i). A key past the end gets that of the last one.
  template <int kCount, class KeyOf>
  CUTE_DEVICE void load(float (&terms)[kCount], KeyOf key_of) const {
    auto load_as = [&](const auto* values, auto convert) {
      CUTE_UNROLL
      for (int i = 0; i < kCount; ++i)
        terms[i] = convert(values[first_ + min(key_of(i), last_key_)]);
    };
    if (mask_.type == Mask::Type::boolean) {
      load_as(static_cast<const uint8_t*>(mask_.data), [](int x) { return x ? 0 : -kInfinity; });
    } else if (!kIsCoarse<Element> || mask_.type == Mask::Type::fp32) {
      load_as(static_cast<const float*>(mask_.data), [](float x) { return x; });
    } else {
      load_as(static_cast<const Element*>(mask_.data), [](Element x) { return float(x); });
    }
  }

  // A whole warp calls this. It returns whether the mask hides all of up to 32 keys.
  CUTE_DEVICE bool hides(Range keys) const {
    float term[1];
    load(term, [&](int) { return min(keys.begin + lane_index(), keys.end - 1); });
    return !any_lane(term[0] != -kInfinity);
  }

  // A whole warp calls this. It prefetches the 1024 keys before `end`, where a walk starts.
  CUTE_DEVICE void prefetch(int end) const {
    const int key = min(max(end - 1 - 32 * int(lane_index()), 0), last_key_);
    const int bytes = mask_.type == Mask::Type::boolean ? 1
                      : mask_.type == Mask::Type::fp32  ? sizeof(float)
                                                        : sizeof(Element);
    prefetch_to_l1(static_cast<const char*>(mask_.data) + (first_ + key) * bytes);
  }

  // Masks a tile of (query, key) scores that still lack `scale`, and returns what they lack after.
  template <class Scores>
  CUTE_DEVICE float apply(const Scores& scores, float scale, int first_key) const {
    // Where a thread has many keys, the warp loads each once, 32 to a register, and shuffles.
    constexpr bool kByLane = Scores::kPairedColumns;
    constexpr int kCount = kByLane ? ceil_div(Scores::kColumns, 8) : Scores::kColumns;
    const int lane = lane_index(), in_quad = lane % kQuad * 2;
    auto lane_of = [](int c) { return c % 8 / 2 * 8 + c % 2; };
    float terms[kCount];
    load(terms, [&](int i) {
      if constexpr (!kByLane) return first_key + scores.column(i);
      const int block = 8 * i + 4 < Scores::kColumns ? lane / 16 * scores.column_offset(4) : 0;
      return first_key + scores.column(8 * i) - in_quad + block + lane % 16;
    });

    bool has_values = false, has_terms = false;
    CUTE_UNROLL
    for (float term : terms) has_terms |= term != 0, has_values |= term != 0 && term != -kInfinity;
    if (!any_lane(has_terms)) return scale;
    if (any_lane(has_values)) {
      CUTE_UNROLL
      for (int c = 0; c < Scores::kColumns; ++c) {
        const float term =
            kByLane ? __shfl_sync(kWholeWarp, terms[c / 8], in_quad + lane_of(c)) : terms[c];
        CUTE_UNROLL
        for (int r = 0; r < Scores::kRows; ++r) scores(r, c) = fmaf(scores(r, c), scale, term);
      }
      return 1;
    }
    // Unlike an addition, this also hides a score that is NaN.
    uint32_t hidden[kCount];
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i)
      hidden[i] = kByLane ? __ballot_sync(kWholeWarp, terms[i] != 0) >> in_quad : terms[i] != 0;
    scores.for_each([&](int r, int c) {
      if (kByLane ? hidden[c / 8] & 1u << lane_of(c) : hidden[c]) scores(r, c) = -kInfinity;
    });
    return scale;
  }

 private:
  const Mask& mask_;
  int64_t first_;
  int last_key_;
};

}  // namespace cute_attn
