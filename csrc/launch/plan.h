// A plan: the launches of one call, in order, and the scratch memory that they use.
//
// A plan holds no address. A launch keeps sizes and scratch offsets, and makes its parameters from
// the Bindings when the plan runs. All that can refuse a call is therefore over before any launch.
#pragma once

#include <functional>
#include <optional>

#include "launch/bindings.h"
#include "launch/kernel.h"

namespace cute_attn {

struct Launch {
  Kernel kernel;
  int64_t blocks;
  std::function<void(const Launch&, const Bindings&)> submit;
  Scratch<int> heads_left = {};  // See Problem.
};

struct Clear {
  std::function<void*(const Bindings&)> address;
  int64_t bytes;
};

struct Plan {
  Arena scratch;
  ProblemScratch derived;
  std::vector<Clear> clears;  // These come before all launches.
  std::vector<Launch> launches;
  Report report;

  // A backward leaves its statistics here for the kernel of the mask's gradient. They are complete
  // after the first `setup_launches`.
  PlannedWorkspace workspace;
  size_t setup_launches = 0;
  bool ends_with_postprocess = false;
  Report mask_gradient_report;

  bool needs_statistics = false;  // A pass of tangents has to follow Pass::tangent_statistics.

  // make_params(bindings) returns the kernel's argument. It must capture by value. A cluster counts
  // as one of the `blocks`.
  template <class MakeParams>
  void launch(const Kernel& kernel, int64_t blocks, MakeParams make_params) {
    auto submit = [make_params = std::move(make_params)](const Launch& launch,
                                                         const Bindings& bind) {
      const auto params = make_params(bind);
      bind.executor.launch(launch.kernel, launch.blocks, &params, sizeof(params));
    };
    launches.push_back({kernel, blocks, std::move(submit)});
  }

  // `tensors` holds the problem that was planned, and `memory` has scratch.bytes().
  void run(const Tensors& tensors, void* memory, Executor& executor) const {
    Bindings bind(tensors, memory, derived, executor);
    for (const Clear& clear : clears) executor.clear(clear.address(bind), clear.bytes);
    for (const Launch& launch : launches) {
      bind.call.problem.heads_left = bind(launch.heads_left);
      launch.submit(launch, bind);
    }
  }
};

}  // namespace cute_attn
