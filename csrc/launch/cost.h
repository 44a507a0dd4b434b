// The terms from which kernels estimate their time: rules over sizes, with no table of shapes.
//
// Times are in microseconds, from the card's own rates. Only their order matters, so they leave out
// what all kernels of a pass do alike.
#pragma once

#include <cmath>

#include "launch/cost_model.h"
#include "launch/variant.h"
#include "launch/work_estimate.h"

namespace cute_attn::cost {

constexpr double kReferenceSms = 132;  // The rates of variants are those of an H100's SMs together.

// This is the time of a kernel that only a lack of others justifies.
constexpr double kLastResort = 1e9;

// A forward's step has two products, and a backward's five. A mask's gradient needs S and dP.
constexpr int kForwardProducts = 2, kBackwardProducts = 5, kMaskGradientProducts = 2;

// Returns the time of two kinds of work that mostly hide each other.
inline double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

inline double time_of_bytes(const Card& card, double bytes) {
  return bytes / (model.memory_efficiency * card.peak_bytes_per_microsecond);
}

// The full rate takes several blocks on an SM. One that runs alone is this many times slower.
inline double slowness_alone(const Variant& variant) {
  constexpr int kThreadsThatFillAnSm = 384;
  return model.slowness_alone *
         min(variant.blocks_per_sm, ceil_div(kThreadsThatFillAnSm, variant.threads));
}

// Returns the time on one SM that holds as many blocks as fit.
inline double time_of_flop(const Job& job, double flop) {
  const Variant& variant = job.variant;
  const double speed =
      variant.arithmetic == Arithmetic::fp64 ? job.card.fp64_speed : job.card.tensor_speed;
  const double starving = std::max(slowness_alone(variant) / job.blocks_per_sm(), 1.0);
  return flop * kReferenceSms / (variant.tflops * 1e6 * speed * variant.cluster) * starving *
         (variant.general ? model.general_slowdown : 1);
}

// Returns the work tiles of a forward. Those of a decoding kernel are GQA-packed and split.
inline WorkEstimate forward_work(const Job& job) {
  const int queries = job.variant.queries, keys = job.variant.keys;
  return job.variant.decodes
             ? WorkEstimate::decoding(job.problem, queries, keys, job.resident_blocks())
             : WorkEstimate::by_queries(job.problem, queries, keys);
}

// An overhead is what the prologue and the epilogue of a work tile cost, in steps.
inline double forward_overhead(const Problem& problem, const WorkEstimate& work) {
  if (!work.band.is_uneven()) return model.least_overhead;
  return model.least_overhead +
         model.steps_to_mask_a_tile * min(work.height, problem.queries) / work.width;
}

inline double decode_overhead(const Job& job, const WorkEstimate& work) {
  const int live_rows = min(job.problem.queries, work.height) * work.gqa.heads;
  return model.least_overhead +
         model.steps_to_store_from_registers * live_rows / job.variant.queries;
}

// Returns the time that dropout and a mask add to one score on one SM. That of a key mask is too
// small to count, and a plain variant's rate includes its bias.
inline double time_of_options(const Job& job) {
  const Mask& mask = job.problem.mask;
  double time = job.problem.dropout.seed ? model.time_to_drop : 0;
  if (mask.type != Mask::Type::none && !mask.is_key_mask() && job.variant.mask != PlainMask::bias) {
    // Transposed scores load an additive mask one value at a time, which only wgmma hides.
    const bool is_slow = mask.is_additive() && job.variant.pass == Pass::backward &&
                         job.variant.family == Family::sm80;
    time += model.time_to_mask * (is_slow ? model.transposed_mask_slowdown : 1);
  }
  if (mask.is_sparse()) time += model.time_to_mask;
  const bool drops_in_forward = job.variant.dropout && job.variant.pass == Pass::forward;
  if (job.variant.family == Family::sm90 && !drops_in_forward) time *= model.wgmma_options_slowdown;
  return 1e-6 * time / job.card.tensor_speed;
}

// A kernel's first step runs at the pace at which its instructions arrive. A general variant jumps
// over those of the other options, and the options' own grow with the scores that a thread holds.
inline double time_to_start(const Job& job) {
  const Variant& variant = job.variant;
  if (!variant.general) return 0;
  const double scores = double(variant.queries) * variant.keys / variant.threads;
  return (variant.family == Family::sm90 ? model.time_to_start_wgmma_general
                                         : model.time_to_start_general) +
         model.cold_options_slowdown * scores * time_of_options(job);
}

inline double backward_overhead(int key_tiles = 1) {
  return model.least_overhead + model.steps_to_store_keys * key_tiles;
}

// Returns the share of the tiles that a sparse mask is expected to leave. The host cannot read it,
// so whole blocks count as chosen one by one, and the tile that holds fewer of them is skipped more
// often. Partial blocks are the edges of larger shapes, which suit any tile.
inline double share_of_tiles(const Job& job) {
  const Problem& problem = job.problem;
  const MaskBits& mask = problem.mask.bits;
  if (!problem.mask.is_sparse() || mask.has_partial_blocks() ||
      job.variant.pass == Pass::mask_gradient)
    return 1;
  constexpr double kShareOfBlocks = 1.0 / 8;
  const int blocks = min(ceil_div(job.variant.queries, mask.block_rows), mask.row_blocks) *
                     min(ceil_div(job.variant.keys, mask.block_keys), mask.key_blocks);
  return 1 - std::pow(1 - kShareOfBlocks, blocks);
}

// Returns the time of a mean work tile. `dims` is the sum of the two head dims, as padded.
inline double work_tile(const Job& job, const WorkEstimate& work, double overhead, int products,
                        int dims) {
  const double scores = double(job.variant.queries) * job.variant.keys;
  const double steps = work.steps * share_of_tiles(job);
  return time_of_flop(job, (steps + overhead) * products * scores * dims) +
         steps * scores * time_of_options(job);
}

// Returns the time of all work tiles, if memory were free.
inline double all_work_tiles(const Job& job, const WorkEstimate& work, double mean_time) {
  return mean_time * std::max(work.waves(work.count(), job.sms()),
                              std::min<double>(slowness_alone(job.variant), job.blocks_per_sm()) *
                                  work.unevenness);
}

// Returns the time of all terms of a mask's gradient.
inline double mask_gradient(const Job& job, int dims) {
  const auto work = WorkEstimate::by_queries(job.problem, job.variant.queries, job.variant.keys);
  return all_work_tiles(job, work,
                        work_tile(job, work, backward_overhead(), kMaskGradientProducts, dims));
}

// Returns the time of the pass that merges the splits of the keys.
inline double combine(const Job& job, int splits) {
  if (splits == 1) return 0;
  return model.time_to_combine +
         time_of_bytes(job.card, 8.0 * splits * job.problem.query_count() * job.problem.dim_v);
}

// Counts the elements of Q, K and V, and in the backward those of dO.
inline double input_elements(const Problem& problem, Pass pass) {
  const double keys = problem.key_lengths.starts ? problem.key_lengths.tokens
                                                 : double(problem.batch) * problem.keys;
  const int dims = problem.dim + problem.dim_v;
  return double(problem.query_count()) * (pass == Pass::backward ? dims : problem.dim) +
         keys * problem.kv_heads() * dims;
}

// Returns the time of a forward whose work tiles would take `busy` if memory were free. Unless
// `prefetches`, only an SM's other blocks hide the loads of a work tile's start.
inline double forward(const Job& job, const WorkEstimate& work, double busy, bool prefetches) {
  const Problem& problem = job.problem;
  const double elements =
      input_elements(problem, Pass::forward) + double(problem.query_count()) * problem.dim_v;
  const double traffic = time_of_bytes(job.card, elements * bytes_of(problem.dtypes.key_value));
  const double exposed =
      prefetches ? 0 : model.exposed_traffic * std::min(traffic, busy) / job.blocks_per_sm();
  return time_to_start(job) + overlapped(busy, traffic) + exposed + combine(job, work.key_splits) +
         (work.is_listed ? model.time_of_a_pass : 0);
}

// Returns the time of a decoding kernel in which a whole block takes each step.
inline double block_decode(const Job& job, bool prefetches) {
  const WorkEstimate work = forward_work(job);
  const double mean = work_tile(job, work, decode_overhead(job, work), kForwardProducts,
                                job.variant.dim + job.variant.dim_v);
  const Problem& problem = job.problem;
  const int columns = job.variant.dim + (problem.value_is_in_key ? 0 : job.variant.dim_v);
  const double widening = problem.dtypes.has_fp8_cache() && !job.variant.is_8bit()
                              ? 1e-6 * model.time_to_widen * work.steps * job.variant.keys * columns
                              : 0;
  return forward(job, work, all_work_tiles(job, work, std::max(mean, widening)), prefetches);
}

// The last dK and dV of a launch leave with nothing to hide them.
inline double time_to_start_and_end_backward(const Job& job) {
  const Variant& variant = job.variant;
  const Mask& mask = job.problem.mask;
  const bool loads_singly = variant.family == Family::sm90 && mask.is_additive() &&
                            !mask.is_key_mask() && !mask.is_tileable();
  return time_to_start(job) + (loads_singly ? model.time_to_start_an_unaligned_mask : 0) +
         model.time_to_store_a_register * variant.keys * variant.dim / variant.threads;
}

// A backward reads its inputs, writes dK and dV, and moves some more bytes for dQ.
inline double backward_traffic(const Job& job, double grad_q_bytes) {
  constexpr double kBytesPerInput = 3;
  return time_of_bytes(job.card,
                       kBytesPerInput * input_elements(job.problem, Pass::backward) + grad_q_bytes);
}

// Returns the time of a backward that stores dQ itself, and whose products take `busy`.
inline double storing_backward(const Job& job, double busy) {
  return time_to_start_and_end_backward(job) +
         overlapped(busy, backward_traffic(job, 2.0 * job.problem.query_count() * job.problem.dim));
}

// Returns that of one which adds dQ to accumulators. Two passes clear those, and round them.
// Semaphores slow the products down only if the warps that start those wait for them.
inline double accumulating_backward(const Job& job, double busy, bool consumers_add = true) {
  const Problem& problem = job.problem;
  const double tiles = Workspace::make(problem, job.variant.queries, 0, 0).tiles_of_a_copy;
  double bytes = 4 * tiles * job.variant.queries * job.variant.dim;
  if (Workspace::would_be_sparse(problem)) {
    // Only mma.sync kernels have dense accumulators, and the memory of sparse ones is not worth any
    // speed.
    if (job.variant.family == Family::sm90) return kLastResort + busy;
    bytes = 4.0 * problem.query_count() * problem.dim;
  }
  if (problem.deterministic && consumers_add) busy *= model.semaphore_slowdown;
  return overlapped(busy, backward_traffic(job, 2 * bytes)) + time_to_start_and_end_backward(job) +
         model.time_of_a_pass + time_of_bytes(job.card, 3 * bytes);
}

}  // namespace cute_attn::cost
