// The device code embedded in this library. CMake generates the definitions.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "launch/card.h"

namespace cute_attn {

// Names the fatbin of a variant, which others may share, or that of a .cu file of passes.
struct Image {
  std::string_view name;
  const void* fatbin;
};

extern const std::span<const Image> kImages;
extern const Targets kTargets;

// Returns null if this build left the image out.
inline const Image* find_image(std::string_view name) {
  const auto image = std::ranges::find(kImages, name, &Image::name);
  return image == kImages.end() ? nullptr : &*image;
}

}  // namespace cute_attn
