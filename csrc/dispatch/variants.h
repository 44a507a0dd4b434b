// The rows of variants.def, as the host sees them.
#pragma once

#include <string_view>

#include "sm80/config.h"
#include "sm90/config.h"

namespace cute_attn {

enum class Family { sm80 = 80, sm90 = 90 };

struct Variant {
  std::string_view name;
  Family family;
  Pass pass;
  bool general;
  Geometry geometry;
  int blocks_per_sm;
  int tflops;
};

template <class Config>
constexpr Variant describe(std::string_view name, bool general, Family family, int tflops,
                           Config config) {
  return {name, family, Config::pass, general, config.geometry(), config.blocks_per_sm, tflops};
}

#define BUILD_plain(name, ...) describe(name, false, __VA_ARGS__),
#define BUILD_general(name, ...) describe(name "_general", true, __VA_ARGS__),
#define BUILD_fp32(name, ...) BUILD_general(name, __VA_ARGS__)
#define BUILD_both(...) BUILD_plain(__VA_ARGS__) BUILD_general(__VA_ARGS__)
#define VARIANT(family, kernel, label, builds, tflops, ...)              \
  BUILD_##builds(#family "_" #kernel "_" #label, Family::family, tflops, \
                 family::kernel##_config{__VA_ARGS__})

inline constexpr Variant kVariants[] = {
#include "dispatch/variants.def"
};

#undef VARIANT
#undef BUILD_both
#undef BUILD_fp32
#undef BUILD_general
#undef BUILD_plain

}  // namespace cute_attn
