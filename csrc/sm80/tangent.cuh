// Tangents on mma.sync; attention/tangent.cuh has the formulas. A block owns 64 queries or keys and
// walks the other side, or owns a tile of an additive mask's gradient and walks its terms.
#pragma once

#include "schedule/mask_gradient.cuh"
#include "schedule/tangent_rows.cuh"
#include "sm80/tangent_slices.cuh"

namespace cute_attn::sm80 {

template <class Element>
struct TangentShared {
  typename Slots<Element>::Buffers slots;
  union {
    typename Slots<Element>::template Tile<TangentConfig::keys> weights[2];
    typename TangentSums<Element>::Sum sums[2][TangentSums<Element>::kCount]
                                           [TangentConfig::queries];
  };
};

template <class Element, bool kOwnsKeys, class WorkTile>
class TangentBlock {
  static constexpr bool kFp32 = is_same_v<Element, fp32>;
  static constexpr int kSize = TangentConfig::queries, kSlice = Slots<Element>::kSlice;
  static constexpr int kResultSlices = TangentConfig::kResultColumns / (2 * kSlice);
  template <int kWarps>
  using Mma = conditional_t<kFp32, Fp32Mma<kWarps, 4>,
                            BlockMma<conditional_t<kFp32, bf16, Element>, kWarps, 4>>;
  using ScoreMma = Mma<8>;
  using ResultMma = Mma<4>;  // Each half of the block takes one of two adjacent slices.
  using ScoreTile = decltype(ScoreMma::template zeros<kSize, kSize>());
  using Result = decltype(ResultMma::template zeros<kSize, kSlice>())[kResultSlices];
  using Rule = TangentRule<Element, kOwnsKeys>;
  using Stream = SliceStream<Element, kOwnsKeys, WorkTile>;

 public:
  CUTE_DEVICE TangentBlock(const TangentParams& params, TangentShared<Element>& shared,
                           const WorkTile& tile, int first_column = 0)
      : params_(params),
        shared_(shared),
        tile_(tile),
        first_column_(first_column),
        slots_(shared.slots) {}

  // In the first order dP and tdP stay 0.
  CUTE_DEVICE void run_for_statistics() {
    TangentRows<Element> rows(params_, tile_, first_row());
    Stream stream(params_, tile_, slots_, product_slices());
    walk(stream, [&](const Rule& rule, const TileCoord& coord, auto& tiles) {
      const auto views = by_query(tiles);
      rule.with_options(coord, views, [&](const auto& own) {
        own.drop_gradients(coord, views);
        own.weigh(coord, views, rows.stats());
        rows.template add<true>(views);
      });
    });
    rows.finish(params_, tile_, first_row(), /*stores=*/half() == 0, [&](int row, auto& sums) {
      CUTE_UNROLL
      for (int i = 0; i < sums.kCount; ++i) {
        if (lane_index() % kQuad == 0) shared_.sums[half()][i][row] = sums[i];
      }
      __syncthreads();
      CUTE_UNROLL
      for (int i = 0; i < sums.kCount; ++i) sums[i] += shared_.sums[1 - half()][i][row];
    });
  }

  // They are tdK and tdV; or tO, and in the second order tdQ.
  CUTE_DEVICE void run_for_results() {
    const Problem& problem = params_.problem;
    auto slices_of = [&](int dim) {
      return min(ceil_div(max(dim - first_column_, 0), 2 * kSlice), kResultSlices);
    };
    SliceCounts counts = product_slices();
    counts.score_result = problem.is_second_order ? slices_of(problem.dim) : 0;
    counts.value_result = slices_of(problem.dim_v);
    Result tSrResult, tVrResult;
    CUTE_UNROLL
    for (int i = 0; i < kResultSlices; ++i)
      tSrResult[i] = tVrResult[i] = ResultMma::template zeros<kSize, kSlice>();

    Stream stream(params_, tile_, slots_, counts, first_column_);
    walk(stream, [&](const Rule& rule, const TileCoord& coord, auto& tiles) {
      const auto views = by_query(tiles);
      rule.with_options(coord, views, [&](const auto& own) {
        own.differentiate(coord, views, stored_stats(coord, views.scores));
      });
      add_product_rule<true>(tSrResult, tiles.tangent_grads, tiles.grads, stream,
                             counts.score_result);
      add_product_rule<!kOwnsKeys>(tVrResult, tiles.tangent_scores, tiles.scores, stream,
                                   counts.value_result);
    });
    if (problem.is_second_order)
      store(tSrResult, problem.scale, kOwnsKeys ? params_.grad_k : params_.grad_q, problem.dim);
    store(tVrResult, problem.dropout.gain, kOwnsKeys ? params_.grad_v : params_.tangents.out,
          problem.dim_v);
  }

  CUTE_DEVICE void run_for_mask() {
    Tensor tSrSum = ScoreMma::template zeros<kSize, kSize>();
    const Matrix sum = ScoreMma::matrix(tSrSum);
    Stream stream(params_, tile_, slots_, product_slices());
    walk(stream, [&](const Rule& rule, const TileCoord& coord, auto& tiles) {
      const auto views = by_query(tiles);
      rule.template differentiate</*kThroughTransforms=*/false>(coord, views,
                                                                stored_stats(coord, views.scores));
      sum.add(views.tangent_grads);
    });
    store_mask_gradient<Element>(params_.mask_gradient, tile_.block, sum);
  }

 private:
  // Calls use(rule, coord, TangentTiles) for each step.
  template <class Use>
  CUTE_DEVICE void walk(Stream& stream, Use use) {
    auto multiply = [](ScoreTile& sum, const auto& own, auto& walked) {
      if constexpr (kFp32) {
        ScoreMma::template multiply_add</*kSwapped=*/kOwnsKeys>(sum, own, walked.view());
      } else {
        ScoreMma::multiply_add(sum, own, walked.view());
      }
    };
    CUTE_NO_UNROLL
    for (auto step = tile_.walk.first(); tile_.walk.has(step); step = tile_.walk.after(step)) {
      const ScoreTile zeros = ScoreMma::template zeros<kSize, kSize>();
      TangentTiles<ScoreTile> tiles{zeros, zeros, zeros, zeros};
      CUTE_NO_UNROLL
      for (int i = 0; i < stream.counts().scores + stream.counts().grads; ++i) {
        auto* slots = stream.next();
        auto *own = slots + (kOwnsKeys ? 2 : 0), *walked = slots + (kOwnsKeys ? 0 : 2);
        const auto primal = ScoreMma::load_operand(own[0].view());
        if (i < stream.counts().scores) {
          multiply(tiles.scores, primal, walked[0]);
          // Both sides add the two terms in one order, and so get the same bits.
          if constexpr (kOwnsKeys) multiply(tiles.tangent_scores, own[1].view(), walked[0]);
          multiply(tiles.tangent_scores, primal, walked[1]);
          if constexpr (!kOwnsKeys) multiply(tiles.tangent_scores, own[1].view(), walked[0]);
        } else {
          multiply(tiles.grads, primal, walked[0]);
          if constexpr (kOwnsKeys) {
            multiply(tiles.tangent_grads, own[1].view(), walked[0]);
          } else {
            multiply(tiles.tangent_grads, primal, walked[1]);
          }
        }
      }
      const TileCoord coord = tile_.coord(step);
      const int first = kOwnsKeys ? coord.first_key : coord.first_query;
      use(Rule(params_.problem, params_.tangents.mask, tile_.sequence.band, {first, first + kSize},
               kSize),
          coord, tiles);
    }
  }

  // Adds the tangent of weights * walked, from the next `count` slices.
  template <bool kWalkedHasTangent>
  CUTE_DEVICE void add_product_rule(Result& sum, const ScoreTile& tangent_weights,
                                    const ScoreTile& weights, Stream& stream, int count) {
    auto share = [](const ScoreTile& own, auto& tile) {
      if constexpr (kFp32) {
        ScoreMma::store(own, tile);
      } else {
        ScoreMma::store(rounded<Element>(own), tile);
      }
    };
    if (count == 0) return;
    __syncthreads();
    share(tangent_weights, shared_.weights[0]);
    if constexpr (kWalkedHasTangent) share(weights, shared_.weights[1]);
    CUTE_UNROLL
    for (int i = 0; i < kResultSlices; ++i) {
      if (i == count) break;
      auto* walked = stream.next() + 2 * half();
      CUTE_UNROLL
      for (int term = 0; term <= kWalkedHasTangent; ++term)
        ResultMma::multiply_add(sum[i], shared_.weights[term].view(), walked[term].transposed());
    }
  }

  CUTE_DEVICE void store(Result& result, float factor, const Operand& tensor, int columns) const {
    const OwnRows own = rows_of(tile_);
    const auto target = head_rows<Element>(tensor, own.span, own.head, columns).from(own.first);
    CUTE_UNROLL
    for (int i = 0; i < kResultSlices; ++i) {
      ResultMma::matrix(result[i]).scale(factor);
      Tensor values = rounded<Element>(result[i]);
      store_pairs(ResultMma::matrix(values),
                  target.from_column(first_column_ + (2 * i + half()) * kSlice));
    }
  }

  template <class Queries>
  CUTE_DEVICE auto stored_stats(const TileCoord& coord, const Queries& queries) const {
    const TangentStats* own = params_.stats(params_.problem.sequence(coord.batch), coord.head) +
                              coord.first_query + queries.row(0);
    return [own](int r) -> const TangentStats& { return own[Queries::row_offset(r)]; };
  }

  CUTE_DEVICE SliceCounts product_slices() const {
    const Problem& problem = params_.problem;
    return {ceil_div(problem.dim, kSlice),
            problem.is_second_order ? ceil_div(problem.dim_v, kSlice) : 0};
  }

  CUTE_DEVICE static auto by_query(TangentTiles<ScoreTile>& tiles) {
    return tiles.viewed([](ScoreTile& tile) { return Rule::by_query(ScoreMma::matrix(tile)); });
  }

  CUTE_DEVICE static int first_row() { return warp_index() % 4 * 16 + lane_index() / kQuad; }
  CUTE_DEVICE static int half() { return warp_index() / 4; }

  const TangentParams& params_;
  TangentShared<Element>& shared_;
  const WorkTile& tile_;
  const int first_column_;
  Slots<Element> slots_;
};

// A block of a mask's gradient, as a work tile.
struct MaskTerms {
  struct Walk {
    Range terms;

    CUTE_DEVICE int first() const { return terms.begin; }
    CUTE_DEVICE bool has(int term) const { return term < terms.end; }
    CUTE_DEVICE int after(int term) const { return term + 1; }
  };

  const MaskGradient& gradient;
  Sequence sequence;
  MaskGradient::Block block = gradient.block(blockIdx.x, sequence.band);
  Walk walk{block.terms};

  CUTE_DEVICE TileCoord coord(int term) const { return gradient.coord(block, term); }
};

template <class Types, TangentConfig kConfig, bool kGeneral>
CUTE_DEVICE void tangent(const TangentParams& params, char* shared_memory) {
  static_assert(kGeneral, "one variant serves all calls");
  using Element = Uniform<Types>;
  using Shared = TangentShared<Element>;
  static_assert(sizeof(Shared) == kConfig.spec().shared_bytes, "the spec counts other bytes");
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);

  if constexpr (kConfig.pass == Pass::tangent_of_mask_gradient) {
    const MaskTerms terms{params.mask_gradient, params.problem.sequence<false>(0)};
    TangentBlock<Element, false, MaskTerms>(params, shared, terms).run_for_mask();
  } else {
    constexpr bool kOwnsKeys = kConfig.spec().owns_keys();
    using Tile = conditional_t<kOwnsKeys, KeyTile<kConfig, true>, QueryTile<kConfig, true>>;
    const unsigned blocks = TangentConfig(kConfig).blocks_of_a_tile(params.problem);
    const Tile tile(params, params.schedule.at</*kListed=*/true>(blockIdx.x / blocks));
    TangentBlock<Element, kOwnsKeys, Tile> block(params, shared, tile,
                                                 blockIdx.x % blocks * kConfig.kResultColumns);
    if constexpr (kConfig.pass == Pass::tangent_statistics) {
      block.run_for_statistics();
    } else {
      block.run_for_results();
    }
  }
}

}  // namespace cute_attn::sm80
