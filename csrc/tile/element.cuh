// The types of elements, and what kernels need to know of each.
#pragma once

#include <cutlass/numeric_types.h>

#include <type_traits>

namespace cute_attn {

using fp16 = cutlass::half_t;
using bf16 = cutlass::bfloat16_t;
using fp32 = float;
using e4m3 = cutlass::float_e4m3_t;

// Sum           holds sums that must not lose a digit of the element.
// kIsCoarse     says that the element's rounding hides the error of an approximate exp2 or tanh.
// kNegligible   is a relative change well below one rounding.
template <class Element>
struct ElementTraits;

template <>
struct ElementTraits<fp16> {
  using Sum = float;
  static constexpr bool kIsCoarse = true;
  static constexpr float kNegligible = 0x1p-13f;
};

template <>
struct ElementTraits<bf16> {
  using Sum = float;
  static constexpr bool kIsCoarse = true;
  static constexpr float kNegligible = 0x1p-10f;
};

template <>
struct ElementTraits<fp32> {
  using Sum = double;
  static constexpr bool kIsCoarse = false;
};

template <class Element>
constexpr bool kIsCoarse = ElementTraits<Element>::kIsCoarse;

// So many elements make one 16-byte access.
template <class Element>
constexpr int kVector = 16 / sizeof(Element);

// An MMA takes 32 bytes of each row of its operands.
template <class Element>
constexpr int kMmaDepth = 2 * kVector<Element>;

// The types of a call's tensors: the first template argument of every kernel. An additive mask has
// Q's type, and the weights are rounded to V's.
template <class Query_, class KeyValue_ = Query_,
          class Output_ = std::conditional_t<std::is_same_v<Query_, e4m3>, bf16, Query_>>
struct Elements {
  using Query = Query_;
  using KeyValue = KeyValue_;
  using Output = Output_;
};

// The one type of all tensors, for a kernel that has no code for mixed ones.
template <class Types>
  requires std::is_same_v<Types, Elements<typename Types::Query>>
using Uniform = typename Types::Query;

}  // namespace cute_attn
