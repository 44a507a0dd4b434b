// The addresses of one run of a plan, from which each launch makes its parameters.
#pragma once

#include "attention/call.h"
#include "attention/tangents.h"
#include "launch/executor.h"
#include "launch/scratch.h"

namespace cute_attn {

// A forward leaves the gradients null.
struct Tensors : BackwardCall {
  void* grad_mask;
  Descales descales;
  Tangents tangents;
};

class Bindings {
  char* const scratch_;

 public:
  // This is what the caller passed. Packed operands are (1, heads, tokens, dim) here.
  const Tensors& given;
  // This is what kernels see: with the mask's summary, safe offsets, and ragged views if packed.
  Tensors call;
  Executor& executor;

  Bindings(const Tensors& tensors, void* scratch, const ProblemScratch& derived, Executor& executor)
      : scratch_(static_cast<char*>(scratch)), given(tensors), call(tensors), executor(executor) {
    const Bindings& bind = *this;
    Problem& problem = call.problem;
    if (derived.mask_summary) problem.mask.place_summary(bind(derived.mask_summary));
    if (!problem.is_packed()) return;
    problem.query_lengths.starts = bind(derived.query_starts);
    problem.key_lengths.starts = bind(derived.key_starts);
    auto make_ragged = [](Dtype dtype, auto&... operands) {
      ((operands = Lengths::ragged_view(operands, bytes_of(dtype))), ...);
    };
    make_ragged(problem.dtypes.query, call.q, call.grad_q, call.tangents.q);
    make_ragged(problem.dtypes.output, call.out, call.grad_out, call.tangents.out);
    if (problem.is_cached()) return;
    make_ragged(problem.dtypes.key_value, call.k, call.v, call.grad_k, call.grad_v, call.tangents.k,
                call.tangents.v);
  }

  template <class Value>
  Value* operator()(Scratch<Value> array) const {
    return array ? reinterpret_cast<Value*>(scratch_ + array.offset) : nullptr;
  }

  Schedule operator()(const PlannedSchedule& planned) const {
    Schedule schedule = planned.layout;
    schedule.tile_counter = (*this)(planned.tile_counter);
    if (planned.tile_counter && !planned.is_cleared_by_a_pass) {
      schedule.tile_counter = executor.tile_counter(schedule.tile_counter);
    }
    schedule.packed_tiles = (*this)(planned.packed_tiles);
    schedule.sorted_tiles = (*this)(planned.sorted_tiles);
    return schedule;
  }

  SkipList operator()(const PlannedSkipList& planned) const {
    SkipList skip_list = planned.layout;
    skip_list.data = (*this)(planned.data);
    return skip_list;
  }

  Workspace operator()(const PlannedWorkspace& planned) const {
    Workspace workspace = planned.layout;
    workspace.grad_q = (*this)(planned.grad_q);
    workspace.stats = (*this)(planned.stats);
    workspace.semaphores = (*this)(planned.semaphores);
    return workspace;
  }
};

}  // namespace cute_attn
