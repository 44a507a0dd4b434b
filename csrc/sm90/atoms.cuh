// Moves a warp's rows of an accumulator to the fp32 sums in a Workspace.
#pragma once

#include "sm90/copy.cuh"

namespace cute_attn::sm90 {

// 16 x 8 values of an accumulator, as the workspace orders them.
struct Atom {
  float4 lanes[32];
};

template <class Tensor>
CUTE_DEVICE float4 values_of_atom(const Tensor& accumulator, int atom) {
  const float* values = accumulator.data() + 4 * atom;
  return {values[0], values[1], values[2], values[3]};
}

template <class Tensor>
CUTE_DEVICE void store_atoms(const Tensor& accumulator, Atom* atoms) {
  CUTE_UNROLL
  for (int i = 0; i < int{sizeof(Tensor) / sizeof(float4)}; ++i)
    atoms[i].lanes[lane_index()] = values_of_atom(accumulator, i);
}

// One thread has TMA add kAtoms of `shared` to global memory.
template <int kAtoms>
CUTE_DEVICE void reduce_add_async(const Atom* shared, float* global) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(global), "r"(cast_smem_ptr_to_uint(shared)), "n"(kAtoms * sizeof(Atom))
               : "memory");
  tma_store_arrive();
}

// Adds a warp's rows of an accumulator to consecutive atoms in global memory, through
// `store_buffer`.
template <class Tensor>
CUTE_DEVICE void reduce_add_async(const Tensor& accumulator, Atom* store_buffer, float* global) {
  store_atoms(accumulator, store_buffer);
  publish_to_async();
  if (elect_one_sync()) reduce_add_async<sizeof(Tensor) / sizeof(float4)>(store_buffer, global);
}

// Adds them from registers, which holds the warp up until the memory system has taken them.
template <class Tensor>
CUTE_DEVICE void add_directly(const Tensor& accumulator, float* global) {
  CUTE_UNROLL
  for (int i = 0; i < int{sizeof(Tensor) / sizeof(float4)}; ++i) {
    atomicAdd(&reinterpret_cast<Atom*>(global)[i].lanes[lane_index()],
              values_of_atom(accumulator, i));
  }
}

}  // namespace cute_attn::sm90
