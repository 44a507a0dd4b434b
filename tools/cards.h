// Cards for planning without one, from their data sheets.
#pragma once

#include "launch/card.h"

namespace cute_attn::cards {

constexpr Card kA100{80, 108, 163 << 10, 2.039e6, 40 << 20, 0.53, 0.36};
constexpr Card kRtx3090{86, 82, 99 << 10, 0.936e6, 6 << 20, 0.16, 0.013};
constexpr Card kRtx4090{89, 128, 99 << 10, 1.008e6, 72 << 20, 0.24, 0.02};
constexpr Card kH100{90, 132, 227 << 10};
constexpr Card kB200{100, 148, 227 << 10, 8e6, 126 << 20, 0.74, 0.5};

constexpr Card kAll[] = {kA100, kRtx3090, kRtx4090, kH100, kB200};

}  // namespace cute_attn::cards
