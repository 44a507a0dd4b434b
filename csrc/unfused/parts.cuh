// fp32 values as (high + low / kLowPartGain) * unit, in two fp16 parts, and products of those.
#pragma once

#include "tile/numeric.cuh"
#include "unfused/params.h"

namespace cute_attn::unfused {

// The type that tensor cores multiply, for tensors of this one.
template <class Value>
using Part = conditional_t<is_same_v<Value, fp32>, fp16, Value>;

CUTE_DEVICE float power_of_two_below(float x) {
  return __int_as_float(__float_as_int(x) & 0x7f800000);
}

// Whether the call has given up on parts. Unless a kernel stands by, the scratch then holds plain
// floats, for fp64 products.
CUTE_DEVICE bool has_given_up(const Params& params) {
  return !params.magnitudes || params.magnitudes->heads_left;
}

CUTE_DEVICE float unit_of(Role role, const Params& params) {
  const Magnitudes& known = *params.magnitudes;
  if (int(role) < kUserRoles) return known.units[int(role)];
  if (role == Role::weights) return 1;
  if (role == Role::probabilities) return 0x1p-14f;
  const float largest_grad = known.peaks[int(Role::grad_out)] * known.peaks[int(Role::value)] *
                             params.problem.dim_v * params.problem.dropout.gain;
  return power_of_two_below(fmaxf(largest_grad + known.delta_peak, 0x1p-96f)) * 0x1p-14f;
}

// Calls emit(part, fragment) for each part of an fp32 tensor of registers, the high one first.
template <class Element, int kParts, class Values, class Emit>
CUTE_DEVICE void for_each_part(Values& values, Emit emit) {
  const auto high = rounded<Element>(values);
  emit(0, high);
  if constexpr (kParts > 1) {
    CUTE_UNROLL
    for (int i = 0; i < int{sizeof(Values) / sizeof(float)}; ++i) {
      values.data()[i] = (values.data()[i] - float(high.data()[i])) * kLowPartGain;
    }
    emit(1, rounded<Element>(values));
  }
}

// Reads eight neighbouring values of P or dS. If they are stored as parts, they come in their unit.
template <class Element, int kParts>
CUTE_DEVICE auto read_scores(const Params& params, int which, Position at) {
  const Source& source = params.scores[which];
  Tensor values = make_tensor<float>(Int<kVector<Element>>{});
  if (kParts > 1 && has_given_up(params)) {
    CUTE_UNROLL
    for (int i = 0; i < kVector<Element>; ++i) values.data()[i] = source.in_scratch<float>(at)[i];
    return values;
  }
  CUTE_UNROLL
  for (int part = 0; part < kParts; ++part) {
    const uint4 vector = *reinterpret_cast<const uint4*>(source.in_scratch<Element>(at, part));
    CUTE_UNROLL
    for (int i = 0; i < kVector<Element>; ++i) {
      const float value = float(reinterpret_cast<const Element*>(&vector)[i]);
      values.data()[i] = part == 0 ? value : fmaf(value, 1 / kLowPartGain, values.data()[i]);
    }
  }
  return values;
}

template <class Element, int kParts, class Values>
CUTE_DEVICE void write_parts(Values& values, const Source& target, Position at) {
  for_each_part<Element, kParts>(values, [&](int part, const auto& vector) {
    *reinterpret_cast<uint4*>(target.in_scratch<Element>(at, part)) =
        *reinterpret_cast<const uint4*>(vector.data());
  });
}

template <class Sum>
CUTE_DEVICE void add_scaled(Sum& sum, const Sum& term, float weight) {
  CUTE_UNROLL
  for (int i = 0; i < int{sizeof(Sum) / sizeof(float)}; ++i) {
    sum.data()[i] = fmaf(term.data()[i], weight, sum.data()[i]);
  }
}

// Adds a product of depth kDepth to `sum`. It leaves out that of the two low parts, which fp32
// would round away.
//
// Tensor cores truncate, so a long sum in them would drift. multiply(term, part of A, part of B,
// range of the depth, accumulates) therefore builds short terms, and ordinary additions take each
// up after finish(term). A term of the high parts is at most kTermDepth deep.
template <int kDepth, int kTermDepth, class Sum, class Multiply, class Finish>
CUTE_DEVICE void add_split_product(Sum& sum, float unit, Multiply multiply, Finish finish) {
  Sum term;
  auto take_up = [&](float weight) {
    finish(term);
    add_scaled(sum, term, weight);
  };
  multiply(term, 0, 1, Range{0, kDepth}, false);
  multiply(term, 1, 0, Range{0, kDepth}, true);
  take_up(unit / kLowPartGain);
  CUTE_UNROLL
  for (int first = 0; first < kDepth; first += kTermDepth) {
    multiply(term, 0, 0, Range{first, min(first + kTermDepth, kDepth)}, false);
    take_up(unit);
  }
}

}  // namespace cute_attn::unfused
