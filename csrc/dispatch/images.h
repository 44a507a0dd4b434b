// The device code embedded in this library. CMake generates the definitions.
#pragma once

#include <span>
#include <string_view>

#include "dispatch/card.h"

namespace cute_attn {

// One fatbin: a row of variants.def, or a file of csrc/passes.
struct Image {
  std::string_view name;
  const void* fatbin;
};

extern const std::span<const Image> kImages;
extern const Targets kTargets;

}  // namespace cute_attn
