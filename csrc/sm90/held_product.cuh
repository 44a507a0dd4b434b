// A product whose whole A operand is in registers, while B passes through a ring.
#pragma once

#include "sm90/gemm.cuh"
#include "sm90/pipeline.cuh"

namespace cute_attn::sm90 {

// Computes the first `steps` of a[step] b_in(stage), on the ring's items from `count` on. That is
// this warpgroup's turn at ping-pong, so the ring has to hold all of them.
template <class Sum, class A, int kSteps, class B, int kStages>
CUTE_DEVICE void multiply_in_turn(Sum& sum, const A (&a)[kSteps], B b_in, int steps,
                                  Ring<kStages>& ring, unsigned& count,
                                  const PingPong<2>& ping_pong) {
  static_assert(kSteps <= kStages, "the other warpgroup releases nothing before its turn");
  constexpr int kInFlight = 2;  // A step is short, and nobody else feeds the tensor cores.
  auto await = [&](unsigned item) { return ring.wait(item), b_in(ring.stage(item)); };
  ping_pong.take();
  start_multiply(sum, a[0], await(count));
  CUTE_UNROLL
  for (int step = 1; step < kSteps; ++step) {
    if (step == steps) break;
    start_multiply_add(sum, a[step], await(count + step));
    if (step >= kInFlight) warpgroup_wait<kInFlight>(), ring.release(count + step - kInFlight);
  }
  ping_pong.pass();
  count += steps;
  warpgroup_wait<1>();
  if (steps > 1) ring.release(count - 2);
  finish<0>(sum);
  ring.release(count - 1);
}

}  // namespace cute_attn::sm90
