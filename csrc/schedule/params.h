// The arguments that kernels receive.
#pragma once

#include "attention/problem.h"
#include "schedule/deferred.h"
#include "schedule/gqa_packing.h"
#include "schedule/mask_gradient.h"
#include "schedule/pre_post.h"
#include "schedule/schedule.h"
#include "schedule/skip_list.h"
#include "schedule/workspace.h"

namespace cute_attn {

// The results of each split of the keys.
struct Partials {
  float* out;     // (split, query, dim_v)
  SplitLse* lse;  // (split, query)
};

// The LSE, its gradient and the sinks' terms are indexed as Problem::first_query_index says.
struct ForwardParams {
  Problem problem;
  Operand q, k, v, out;
  SplitLse* lse;  // Null when nobody needs it.
  Schedule schedule;
  SkipList key_skip_list;
  GqaPacking gqa;
  Partials partials;
};

struct BackwardParams {
  Problem problem;
  Operand q, k, v, out;
  Operand grad_out, grad_q, grad_k, grad_v;
  const SplitLse* lse;
  const float* grad_lse;  // Or null.
  float* sink_terms;      // What each query adds to its sink's gradient. Or null.
  Workspace workspace;
  PrePost pre_post;
  Schedule schedule;
  SkipList query_skip_list;
  SkipList key_skip_list;  // For DqSemaphore.
  DeferredScores deferred;
};

struct MaskGradientParams : BackwardParams {
  MaskGradient gradient;
};

enum class Pass { forward, backward, mask_gradient };

// What the host needs to know of a kernel's configuration.
struct Geometry {
  int dim, dim_v;     // The largest head dims it serves.
  int queries, keys;  // One tile of scores.
  int threads;
  int shared_bytes;
  bool all_keys = false;             // It serves only calls whose keys fit one tile.
  int columns = 0;                   // Of a unfused variant's products; 0 for a fused one.
  int parts = 1;                     // Of a value; more than 1 for fp32.
  int slice = 0;                     // Columns of the head dim that it takes at a time, if not all.
  bool packed = false;               // It serves packed sequences even as a plain variant.
  bool decodes = false;              // It packs heads, splits keys and reads caches.
  bool stores_contiguously = false;  // It writes adjacent rows of the output as one piece.
  bool whole_heads = false;  // A block of the backward takes all of a head's tiles of keys in turn.
  bool defers = false;       // It stores dS, and computes dQ in a second launch.
  bool can_fuse_pre_post =
      false;  // See PrePost. Of packed sequences if `packed`, or else of a batch.
  bool stores_through_keys = false;  // The next K or V has to wait for the results to leave.

  // Whether it is a fused kernel for fp32, whose products are in fp64.
  constexpr bool is_fp64() const { return parts > 1 && columns == 0; }

  // Whether dQ is summed in the workspace, between a pass that clears and one that rounds it.
  constexpr bool accumulates_grad_q() const {
    return !all_keys && !whole_heads && !defers && columns == 0 && !is_fp64();
  }
};

}  // namespace cute_attn
