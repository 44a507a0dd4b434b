// What the tests of plans share. A test that includes this is linked with the planner.
#pragma once

#include <algorithm>

#include "../../tools/cards.h"
#include "../../tools/sweep.h"
#include "expect.h"
#include "plan/planner.h"
#include "plan/variants.h"

using namespace cute_attn;

using cards::kA100, cards::kH100;

constexpr int kOnDevice[1] = {};  // Plans do not read it.

inline bool has(const Variant& variant, std::string_view name) {
  return std::ranges::any_of(variant.features(), [&](const Feature& feature) {
    return feature.is_on && feature.name == name;
  });
}

inline Plan plan_of(const Variant& variant, const Problem& problem, const Card& card) {
  return Planner{card}.plan(problem, {variant.pass}, {&variant});
}

inline bool launches(const Plan& plan, std::string_view name) {
  return std::ranges::any_of(plan.launches,
                             [&](const Launch& launch) { return launch.kernel.name == name; });
}
