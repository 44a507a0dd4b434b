// The host side of the unfused kernels of both families.
#pragma once

#include "launch/variant.h"
#include "unfused/params.h"

namespace cute_attn::unfused {

// Fused kernels serve 16 bits up to head dim 256, and always beat these.
bool serves(const Problem& problem);

// The family's own overhead counts steps for each work tile.
double cost(const Tiling& tiling, const Job& job, double family_overhead = 0);

using MakeParams = std::function<Params(const Bindings&)>;

// Plans every chunk. plan_phase(blocks, make_params) plans one launch of the family's own kernel.
Report launches(const Tiling& tiling, const Job& job, Plan& plan,
                const std::function<void(int, MakeParams)>& plan_phase);

}  // namespace cute_attn::unfused
