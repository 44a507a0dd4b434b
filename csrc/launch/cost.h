// The terms from which kernels estimate their time: rules over sizes, with no table of shapes.
//
// Times are in microseconds, as if the card's SMs were an H100's. Only their order matters, so
// they leave out what all kernels of a pass do alike.
#pragma once

#include <cmath>

#include "launch/variant.h"
#include "launch/work_estimate.h"

namespace cute_attn::cost {

constexpr double kReferenceSms = 132, kBytesPerMicrosecond = 2.5e6, kTimeOfAPass = 3;

constexpr double kLastResort =
    1e9;  // It is the time of a kernel that only a lack of others justifies.

// A forward's step has two products, and a backward's five.
constexpr int kForwardProducts = 2, kBackwardProducts = 5;

// Returns the time of two kinds of work that mostly hide each other.
inline double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

// Returns the time on one SM, at the variant's full rate.
inline double time_of_flop(const Variant& variant, double flop) {
  constexpr double kGeneralSlowdown = 1.1;
  return flop * kReferenceSms / (variant.tflops * 1e6) * (variant.general ? kGeneralSlowdown : 1);
}

// The full rate takes several blocks on an SM. One that runs alone is this many times slower.
inline double slowness_alone(const Variant& variant) {
  constexpr int kThreadsThatFillAnSm = 384;
  return 0.7 * min(variant.blocks_per_sm, ceil_div(kThreadsThatFillAnSm, variant.threads));
}

// An overhead is what the prologue and the epilogue of a work tile cost, in steps.
constexpr double kLeastOverhead = 0.5;

inline double forward_overhead(const Problem& problem, const WorkEstimate& work) {
  constexpr double kToMaskATile = 0.5;
  if (!work.band.is_uneven()) return kLeastOverhead;
  return kLeastOverhead + kToMaskATile * min(work.height, problem.queries) / work.width;
}

inline double decode_overhead(const Job& job, const WorkEstimate& work) {
  constexpr double kToStoreFromRegisters = 2.5;
  const int live_rows = min(job.problem.queries, work.height) * work.gqa.heads;
  return kLeastOverhead + kToStoreFromRegisters * live_rows / job.variant.queries;
}

inline double backward_overhead(int key_tiles = 1) {
  constexpr double kToStoreKeys = 0.5;
  return kLeastOverhead + kToStoreKeys * key_tiles;
}

// Returns the time of a mean work tile. `dims` is the sum of the two head dims, as padded.
inline double work_tile(const Variant& variant, const WorkEstimate& work, double overhead,
                        int products, int dims) {
  const double step_flop = products * double(variant.queries) * variant.keys * dims;
  return time_of_flop(variant, (work.steps + overhead) * step_flop);
}

// Returns the time of all work tiles, if memory were free.
inline double all_work_tiles(const Job& job, const WorkEstimate& work, double mean_time) {
  return mean_time * std::max(work.waves(work.count(), job.card.sms),
                              slowness_alone(job.variant) * work.unevenness);
}

// Returns the time of the pass that merges the splits of the keys.
inline double combine(const Problem& problem, int splits) {
  if (splits == 1) return 0;
  return kTimeOfAPass + 8.0 * splits * problem.query_count() * problem.dim_v / kBytesPerMicrosecond;
}

// Counts the elements of Q, K and V, and in the backward those of dO.
inline double input_elements(const Problem& problem, Pass pass) {
  const double keys =
      problem.is_packed() ? problem.key_lengths.tokens : double(problem.batch) * problem.keys;
  const int dims = problem.dim + problem.dim_v;
  return double(problem.query_count()) * (pass == Pass::backward ? dims : problem.dim) +
         keys * problem.kv_heads() * dims;
}

// A backward reads its inputs, writes dK and dV, and moves some more bytes for dQ.
inline double backward_traffic(const Problem& problem, double grad_q_bytes) {
  constexpr double kBytesPerInput = 3;
  return (kBytesPerInput * input_elements(problem, Pass::backward) + grad_q_bytes) /
         kBytesPerMicrosecond;
}

// Returns the time of a backward that stores dQ itself, and whose products take `busy`.
inline double storing_backward(const Problem& problem, double busy) {
  return overlapped(busy, backward_traffic(problem, 2.0 * problem.query_count() * problem.dim));
}

// Returns that of one which adds dQ to accumulators. Two passes clear those, and round them.
inline double accumulating_backward(const Job& job, double busy) {
  constexpr double kSemaphoreSlowdown = 1.2;
  const Problem& problem = job.problem;
  const double tiles = Workspace::make(problem, job.variant.queries, 0, 0).tiles_of_a_copy;
  double bytes = 4 * tiles * job.variant.queries * job.variant.dim;
  if (Workspace::would_be_sparse(problem)) {
    // Only mma.sync kernels have dense accumulators, and the memory of sparse ones is not worth any
    // speed.
    if (job.variant.family == Family::sm90) return kLastResort + busy;
    bytes = 4.0 * problem.query_count() * problem.dim;
  }
  if (problem.deterministic) busy *= kSemaphoreSlowdown;
  return overlapped(busy, backward_traffic(problem, 2 * bytes)) + kTimeOfAPass +
         3 * bytes / kBytesPerMicrosecond;
}

}  // namespace cute_attn::cost
