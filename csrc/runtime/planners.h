// The planner of each device, over the variants that this build holds.
#pragma once

#include <memory>

#include "plan/planner.h"

namespace cute_attn {

std::span<const Variant* const> compiled_variants();

// Throws if the build holds no code for this device.
Planner planner_for(int device);

// Returns that planner's plan, which each thread remembers for its recent problems.
std::shared_ptr<const Plan> plan_for(int device, const Problem& problem, const Request& request);

// This is for tests and tuning, and not for concurrent use. From now on, planners know only the
// variants whose name matches `pattern` and that need at most `shared_bytes`, and their chunks fit
// `scratch_bytes`. An empty pattern and 0 lift the limits.
void restrict_planners(const std::string& pattern, int shared_bytes, int64_t scratch_bytes);

// For fitting: changes a row of cost_model.def. It is not for concurrent use either.
void set_cost_constant(std::string_view name, double value);

}  // namespace cute_attn
