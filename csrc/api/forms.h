// Dense, packed and sparse calls have ops of their own, which differ in a prefix and in the
// arguments that lead.
#pragma once

#include "api/call.h"

namespace cute_attn::api {

// Calls visit.operator()<types of the leading arguments...>(prefix, their schema).
template <class Visit>
void for_each_form(Visit visit) {
  visit.template operator()<>("", "");
  visit.template operator()<Tensor, Tensor, int64_t, int64_t>("varlen_",
                                                              Packing::kSchema + std::string(", "));
  visit.template operator()<Tensor, Tensor>("sparse_", Sparsity::kSchema + std::string(", "));
}

// These add the leading arguments to a call.
inline Call with(Call call) { return call; }
inline Call with(Call call, Tensor query_offsets, Tensor key_offsets, int64_t longest_query,
                 int64_t longest_key) {
  call.packing = Packing{query_offsets, key_offsets, longest_query, longest_key};
  return call;
}
inline Call with(Call call, Tensor blocks, Tensor patterns) {
  call.sparsity = Sparsity{blocks, patterns};
  return call;
}

}  // namespace cute_attn::api
