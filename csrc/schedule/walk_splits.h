// How a backward fills the card where tiles of keys are few.
#pragma once

#include "tile/integer.h"

namespace cute_attn {

// A tile of keys is walked over all heads of its GQA group, and over all queries that see it.
// Either may be split among blocks, which then add their dK and dV to fp32 accumulators. The
// schedule counts each split of a group as a head, and each split of the queries as a tile.
struct WalkSplits {
  int heads;  // A split of a group has so many query heads.
  FastDivmod of_group = 1, of_queries = 1;

  CUTE_ATTN_HOST_DEVICE constexpr int count() const { return of_group * of_queries; }

  CUTE_ATTN_HOST_DEVICE constexpr Range of(Range query_tiles, int split) const {
    const int size = query_tiles.size();
    return {query_tiles.begin + of_queries.quotient(size * split),
            query_tiles.begin + of_queries.quotient(size * (split + 1))};
  }
};

}  // namespace cute_attn
