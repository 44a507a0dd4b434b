// Plans a call, and runs the plan.
#pragma once

#include "api/call.h"
#include "runtime/planners.h"

namespace cute_attn::api {

// It plans first, so that a call that cannot be served launches nothing, not even a copy.
inline std::shared_ptr<const Plan> plan_call(Call& call, Problem& problem, const Request& request) {
  const int device = call.query.get_device_index();
  auto plan = plan_for(device, problem, request);
  if (!call.must_copy_mask()) return plan;
  call.make_mask_readable(problem);
  return plan_for(device, problem, request);
}

// torch's allocator keeps freed memory for this stream, so the scratch outlives the launches.
inline void run(const Plan& plan, const Tensors& tensors, const Tensor& like, Stream& stream) {
  if (plan.scratch.bytes() == 0) return plan.run(tensors, nullptr, stream);
  const Tensor scratch = empty_floats(like, {plan.scratch.bytes() / int64_t{sizeof(float)}});
  plan.run(tensors, scratch.data_ptr(), stream);
}

}  // namespace cute_attn::api
