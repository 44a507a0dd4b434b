// The arguments that the attention ops share, and the problem that they pose.
#pragma once

#include "api/cache.h"
#include "api/sparse.h"
#include "plan/planner.h"

namespace cute_attn::api {

// Query, key and value are then (1, heads, tokens, dim).
struct Packing {
  static constexpr const char* kSchema =
      "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k";

  Tensor query_offsets, key_offsets;
  int64_t longest_query, longest_key;
};

struct Call {
  static constexpr const char* kSchema =
      "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? slopes, Tensor? sinks, "
      "Tensor? seed, float scale, float softcap, float dropout_p, int left, int right, "
      "bool bottom_right, bool? deterministic, int family";
  // These were added to released ops, so they come after an op's other arguments.
  static constexpr const char* kLaterSchema =
      "bool batch_invariant=False, Tensor? summary=None, bool allows_8bit=False";
  // These come before the Call in a backward.
  static constexpr const char* kBackwardSchema =
      "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, bool mask_needs_grad";

  // Instantiates Ops with the C++ types of kSchema, and then `Later`.
  template <template <class...> class Ops, class... Later>
  using WithTypes = Ops<Tensor, Tensor, Tensor, std::optional<Tensor>, std::optional<Tensor>,
                        std::optional<Tensor>, std::optional<Tensor>, double, double, double,
                        int64_t, int64_t, bool, std::optional<bool>, int64_t, Later...>;
  template <template <class...> class Ops>
  using WithAllTypes = WithTypes<Ops, bool, std::optional<Tensor>, bool>;

  Tensor query, key, value;
  std::optional<Tensor> mask, slopes, sinks, seed;
  double scale, softcap, dropout_p;
  int64_t left, right;  // Negative for an open side.
  bool bottom_right;
  std::optional<bool> deterministic;
  int64_t family;  // 0 leaves the choice to the plan.
  bool batch_invariant = false;
  std::optional<Tensor> summary = {};  // The `summarize` op has made it of this call.
  bool allows_8bit = false;  // Over an FP8 cache, it also says that e4m3 holds the queries.

  // Some ops have one of these too.
  std::optional<Packing> packing = {};
  std::optional<Cache> cache = {};
  std::optional<Sparsity> sparsity = {};

  // Throws if the kernels cannot serve the call.
  Problem problem() const;
  Request forward_request(bool infers) const;
  Request backward_request(bool mask_needs_grad) const;

  // Throws unless these can be a forward's results.
  void require_results(const Tensor& out, const Tensor& lse) const;

  void pose_masks(Problem& problem) const;

  bool must_copy_mask() const;
  // Makes that copy, and points `posed` at it.
  void make_mask_readable(Problem& posed);
};

Mask checked_mask(const Tensor& tensor, const Tensor& query, const Problem& problem);

bool has_no_scores(const Problem& problem);

}  // namespace cute_attn::api
