// The new keys and values of a call that has a K/V cache.
#pragma once

#include "api/call.h"
#include "passes/append.h"

namespace cute_attn::api {

// The call's key and value are the caches. Throws unless these tensors fit them.
passes::AppendParams checked_append(const Call& call, const Problem& problem, const Tensor& key,
                                    const Tensor& value);

}  // namespace cute_attn::api
