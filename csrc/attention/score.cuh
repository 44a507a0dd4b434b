// From the products q . k to the scores that enter the softmax.
#pragma once

#include "attention/key_mask.cuh"
#include "attention/masking.cuh"
#include "attention/pattern_bits.cuh"
#include "attention/score_transforms.cuh"

namespace cute_attn {

struct IgnoreDerivative {
  CUTE_DEVICE void operator()(int, int, float, float) const {}
};

// A MaskTile, and the tile's bits, which a kernel may fetch while its products are still running.
template <class MaskTile, class Scores>
struct WithBits : MaskTile {
  PatternBits<Scores> bits;
};

// Turns the products of one work tile into scores, a step at a time. Rows are queries, or keys if
// kRowsAreKeys. A plain variant applies only the band, and its kMask or kTransform.
template <class Element, bool kGeneral, bool kRowsAreKeys, PlainMask kMask = PlainMask::none,
          PlainTransform kTransform = PlainTransform::none>
class ScoreRule {
  static_assert(kMask == PlainMask::none || kTransform == PlainTransform::none, "one is the most");
  static constexpr bool kBoolean = kMask == PlainMask::boolean;
  static constexpr bool kKeyMask = kBoolean || kMask == PlainMask::keys;
  static constexpr bool kBias = kMask == PlainMask::bias;
  static constexpr bool kBits = kGeneral || kBoolean || kBias || kMask == PlainMask::bits;

 public:
  // A transform may call `chain`.
  static constexpr bool kChains = kGeneral || kTransform == PlainTransform::softcap;

  // `band` is (query, key). `rows` are those whose results matter.
  CUTE_DEVICE ScoreRule(const Problem& problem, const Band& band, Range rows, int tile_width)
      : problem_(problem),
        band_(band),
        tile_width_(tile_width),
        covered_(oriented_band().tiles_covered_by(rows, tile_width)) {}

  // A whole warp calls this as early in a work tile as it can. The walk starts before key `end`.
  CUTE_DEVICE void prefetch(int batch, int head, int end) const {
    if (kMask == PlainMask::keys || ((kGeneral || kBoolean) && problem_.mask.is_key_mask()))
      key_mask(batch, head).prefetch(end);
  }

  template <class Matrix>
  CUTE_DEVICE static auto by_query(const Matrix& matrix) {
    if constexpr (kRowsAreKeys) {
      return matrix.transposed();
    } else {
      return matrix;
    }
  }

  // Returns the MaskTile to pass to `apply`. It reads no score. In a general variant one more
  // branch would cost the calls that have no mask 2%.
  template <class Scores, class MaskTile>
  CUTE_DEVICE auto fetch(const Scores& scores, const TileCoord& coord, MaskTile mask_tile) const {
    if constexpr (kBits && !kGeneral) {
      WithBits<MaskTile, decltype(by_query(scores))> fetched{mask_tile};
      if (needs_bits(coord)) fetched.bits.fetch(by_query(scores), problem_.mask.bits, coord);
      return fetched;
    } else {
      return mask_tile;
    }
  }

  // Returns what the softmax still has to multiply the scores by, which it does at no cost. The
  // transforms that come before the additive mask call `chain`; see score_transforms.cuh.
  template <class Scores, class MaskTile = NoMaskTile, class Chain = IgnoreDerivative>
  [[nodiscard]] CUTE_DEVICE float apply(const Scores& scores, const TileCoord& coord,
                                        MaskTile add_mask_tile = {}, Chain chain = {}) const {
    const float scale =
        has_band_alone(coord) ? problem_.scale : transform(scores, coord, add_mask_tile, chain);
    apply_band(scores, coord);
    return scale;
  }

  // A bool mask and the band only hide scores, so they also suit products with other scales.
  template <class Scores, class... MaskTile>
  CUTE_DEVICE void hide(const Scores& scores, const TileCoord& coord, MaskTile... mask_tile) const {
    static_assert(!kGeneral && (kBoolean || kMask == PlainMask::none), "others may add to scores");
    static_cast<void>(apply(scores, coord, mask_tile...));
  }

  // Returns whether `hide` would leave a tile of columns as it is.
  CUTE_DEVICE bool is_open(int tile, TileKind kind) const {
    return kind == TileKind::open && unsigned(tile - covered_.begin) < unsigned(covered_.size());
  }

  // One branch on this spares most tiles of a mask the branches of all the options.
  CUTE_DEVICE bool has_band_alone(const TileCoord& coord) const {
    if constexpr (kTransform != PlainTransform::none) return false;
    if constexpr (!kGeneral) return kBits ? coord.kind == TileKind::open : !kKeyMask;
    return (coord.kind == TileKind::open) & !problem_.scales_early();
  }

  template <class Scores>
  CUTE_DEVICE void apply_band(const Scores& scores, const TileCoord& coord) const {
    const int first_row = kRowsAreKeys ? coord.first_key : coord.first_query;
    const int first_column = kRowsAreKeys ? coord.first_query : coord.first_key;
    if (!covered_.contains(tile_of(first_column, tile_width_))) {
      mask_band(scores, oriented_band(), not_hoisted(first_row), first_column);
    }
  }

  CUTE_DEVICE KeyMask<Element> key_mask(int batch, int head) const {
    return {problem_.mask, batch, head, band_.columns};
  }

 private:
  CUTE_DEVICE Band oriented_band() const { return kRowsAreKeys ? band_.transposed() : band_; }

  CUTE_DEVICE bool needs_bits(const TileCoord& coord) const {
    return kMask == PlainMask::bits ? coord.kind != TileKind::open
                                    : kBits && problem_.mask.needs_bits(coord.kind);
  }

  template <class Scores, class MaskTile, class Chain>
  CUTE_DEVICE float transform(const Scores& tile, const TileCoord& coord, MaskTile add_mask_tile,
                              Chain chain) const {
    auto scores = by_query(tile);
    const Problem& problem = problem_;
    scores.first_row = not_hoisted(scores.first_row);
    scores.first_column = not_hoisted(scores.first_column);
    float scale = problem.scale;
    if constexpr (kTransform == PlainTransform::softcap)
      return apply_softcap<Element>(problem.softcap, scores, chain);
    if (kTransform == PlainTransform::alibi || (kGeneral && problem.scales_early())) {
      if (kGeneral && problem.softcap.is_on()) {
        scores.scale(apply_softcap<Element>(problem.softcap, scores, chain));
      } else {
        scores.scale(scale);
      }
      if (!kGeneral || problem.alibi.is_on()) {
        apply_alibi(problem.alibi, scores, coord,
                    problem.window.diagonal(band_.rows, band_.columns));
      }
      if (coord.kind == TileKind::open) return 1;
      scale = 1;
    }
    if ((kGeneral || kKeyMask) && coord.kind == TileKind::keys) {
      scale = key_mask(not_hoisted(coord.batch), coord.head)
                  .apply(scores, scale, coord.first_key, add_mask_tile);
    }
    if constexpr (kGeneral || kBias) {
      if (coord.kind == TileKind::values) {
        if (!add_mask_tile(tile, scale) && kGeneral)
          add_mask<Element>(scores, scale, problem.mask, coord, band_);
        scale = 1;
      }
    }
    if (needs_bits(coord)) {
      if constexpr (requires { add_mask_tile.bits; }) {
        add_mask_tile.bits.hide(scores);
      } else if constexpr (kBits) {
        PatternBits<decltype(scores)> bits;
        bits.fetch(scores, problem.mask.bits, coord);
        bits.hide(scores);
      }
    }
    return scale;
  }

  const Problem& problem_;
  Band band_;
  int tile_width_;
  Range covered_;  // The tiles that the band leaves whole.
};

}  // namespace cute_attn
