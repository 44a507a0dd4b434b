// The rows of variants.def, as the host sees them.
#pragma once

#include <string_view>
#include <type_traits>

#include "sm80/config.h"
#include "sm90/config.h"

namespace cute_attn {

enum class Family { sm80 = 80, sm90 = 90 };
enum class Pass { forward, backward };

struct Variant {
  std::string_view name;
  Family family;
  Pass pass;
  Geometry geometry;
  int blocks_per_sm;
};

template <class Config>
constexpr Variant describe(std::string_view name, Family family, Config config) {
  const bool forward = std::is_base_of_v<ForwardParams, typename Config::Params>;
  return {name, family, forward ? Pass::forward : Pass::backward, config.geometry(),
          config.blocks_per_sm};
}

inline constexpr Variant kVariants[] = {
#define VARIANT(family, kernel, label, ...) \
  describe(#family "_" #kernel "_" #label, Family::family, family::kernel##_config{__VA_ARGS__}),
#include "dispatch/variants.def"
#undef VARIANT
};

}  // namespace cute_attn
