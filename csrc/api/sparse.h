// The arguments that the ops on a sparse mask add to a call.
#pragma once

#include "api/tensors.h"
#include "attention/problem.h"

namespace cute_attn::api {

struct Sparsity {
  static constexpr const char* kSchema = "Tensor blocks, Tensor patterns";

  Tensor blocks, patterns;

  // Adds the sparse mask to the problem's. Throws if the kernels cannot serve the two.
  void pose(Problem& problem, const Tensor& query) const;
};

}  // namespace cute_attn::api
