// The rows of variants.def, as the host sees them.
#pragma once

#include <span>

#include "launch/variant.h"

namespace cute_attn {

// Returns them in the file's order, whether or not this build has their device code.
std::span<const Variant* const> all_variants();

}  // namespace cute_attn
