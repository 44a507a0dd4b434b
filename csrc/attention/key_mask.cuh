// Applies a key mask, which all queries share, such as that of a padded batch. A tile of it is so
// small that kernels read it where the user has it, with no summary.
#pragma once

#include "attention/tile_coord.h"
#include "tile/fragment.cuh"

namespace cute_attn {

// A kernel may have an additive mask's tile closer at hand than global memory. It then passes
// add(scores, scale), which returns whether it did add the tile.
struct NoMaskTile {
  template <class Scores>
  CUTE_DEVICE bool operator()(const Scores&, float) const {
    return false;
  }
};

// One with tiles of up to 32 keys may pass a key mask's terms in its place, a lane to a key.
struct LoadedKeyTerm : NoMaskTile {
  float term;
};

// One head's row of a key mask, as terms to add to the scores. A bool is 0 or -inf.
template <class Element>
class KeyMask {
 public:
  CUTE_DEVICE KeyMask(const Mask& mask, int batch, int head, int keys)
      : mask_(mask), first_(mask.offset(batch, head, 0, 0)), last_key_(keys - 1) {}

  // Sets terms[i] to the term of key_of(i). A key past the end gets that of the last one.
  template <int kCount, class KeyOf>
  CUTE_DEVICE void load(float (&terms)[kCount], KeyOf key_of) const {
    with_values([&](const auto* values) {
      CUTE_UNROLL
      for (int i = 0; i < kCount; ++i) terms[i] = term_of(values[index_of(key_of(i))]);
    });
  }

  // These do that for one key in two halves, of which only the second waits for memory.
  CUTE_DEVICE uint32_t fetch(int key) const {
    uint32_t bits;
    with_values([&]<class Value>(const Value* values) {
      bits = reinterpret_cast<const uint_byte_t<sizeof(Value)>*>(values)[index_of(key)];
    });
    return bits;
  }
  CUTE_DEVICE float term_of_fetched(uint32_t bits) const {
    float term;
    with_values([&]<class Value>(const Value*) {
      Value value;
      memcpy(&value, &bits, sizeof(Value));
      term = term_of(value);
    });
    return term;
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
  template <class Scores, class Loaded>
  CUTE_DEVICE float apply(const Scores& scores, float scale, int first_key, Loaded loaded) const {
    // Where a thread has many keys, the warp loads each once, 32 to a register, and shuffles.
    constexpr bool kByLane = Scores::kPairedColumns;
    constexpr int kCount = kByLane ? ceil_div(Scores::kColumns, 8) : Scores::kColumns;
    const int lane = lane_index(), in_quad = lane % kQuad * 2;
    auto lane_of = [](int c) { return c % 8 / 2 * 8 + c % 2; };
    float terms[kCount];
    if constexpr (std::is_same_v<Loaded, LoadedKeyTerm>) {
      static_assert(kByLane && kCount == 1, "a lane has one key");
      terms[0] = loaded.term;
    } else {
      load(terms, [&](int i) {
        if constexpr (!kByLane) return first_key + scores.column(i);
        const int block = 8 * i + 4 < Scores::kColumns ? lane / 16 * scores.column_offset(4) : 0;
        return first_key + scores.column(8 * i) - in_quad + block + lane % 16;
      });
    }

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
  template <class Use>
  CUTE_DEVICE void with_values(Use use) const {
    if (mask_.type == Mask::Type::boolean) {
      use(static_cast<const uint8_t*>(mask_.data));
    } else if (!kIsCoarse<Element> || mask_.type == Mask::Type::fp32) {
      use(static_cast<const float*>(mask_.data));
    } else {
      use(static_cast<const Element*>(mask_.data));
    }
  }

  template <class Value>
  CUTE_DEVICE static float term_of(Value value) {
    return float(value);
  }
  CUTE_DEVICE static float term_of(uint8_t is_visible) { return is_visible ? 0 : -kInfinity; }

  CUTE_DEVICE int64_t index_of(int key) const { return first_ + min(key, last_key_); }

  const Mask& mask_;
  int64_t first_;
  int last_key_;
};

}  // namespace cute_attn
