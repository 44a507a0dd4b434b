// The constants of cost_model.def.
#pragma once

namespace cute_attn::cost {

struct Model {
#define CONSTANT(name, value) double name = value;
#include "launch/cost_model.def"
#undef CONSTANT

  // Calls visit(name, value) for each constant.
  template <class Visitor>
  void for_each(Visitor visit) {
#define CONSTANT(name, value) visit(#name, name);
#include "launch/cost_model.def"
#undef CONSTANT
  }
};

inline Model model;  // Only fitting changes it.

}  // namespace cute_attn::cost
