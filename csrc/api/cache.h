// Writes to a K/V cache.
#pragma once

#include "api/call.h"

namespace cute_attn::api {

// The call's key and value are the caches. They stay as they were if it cannot be served.
void append_to_cache(const Call& call, const Tensor& key, const Tensor& value);

}  // namespace cute_attn::api
