// What the kernels require of an op's arguments.
#pragma once

#include "api/tensors.h"

namespace cute_attn::api {

// The problem that these tensors pose. Throws if the kernels cannot serve it.
Problem checked_problem(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                        Window window);

// 0 leaves the choice to the plan.
std::optional<Family> checked_family(int64_t family);

// Throws unless `tensor` is on `like`'s device and has this dtype and these sizes.
void require_tensor(const char* name, const Tensor& tensor, const Tensor& like, ScalarType dtype,
                    std::initializer_list<int64_t> sizes);

}  // namespace cute_attn::api
