// How long a variant would take: a rule over sizes, with no table of shapes.
//
// Times are in microseconds, as if the card's SMs were an H100's. Only their order matters, so
// they leave out what all variants of a pass do alike.
#pragma once

#include <cmath>

#include "dispatch/deferral.h"

namespace cute_attn {
namespace estimate {

constexpr double kReferenceSms = 132, kBytesPerMicrosecond = 2.5e6;
constexpr double kTimeOfAPass = 3, kTimeToSetUpTma = 2;

// The time of two kinds of work that mostly hide each other.
inline double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

// On one SM, at the variant's full rate.
constexpr double time_of_flop(const Variant& variant, double flop) {
  constexpr double kGeneralSlowdown = 1.1;
  return flop * kReferenceSms / (variant.tflops * 1e6) * (variant.general ? kGeneralSlowdown : 1);
}

// That rate takes several blocks on an SM. One that runs alone is this many times slower.
constexpr double slowness_alone(const Variant& variant) {
  constexpr int kThreadsThatFillAnSm = 384;
  return 0.7 * min(variant.blocks_per_sm, ceil_div(kThreadsThatFillAnSm, variant.geometry.threads));
}

// TMA pays by the row of a box, and dearly if that starts within a sector of memory.
constexpr bool splits_sectors(const Variant& variant, const Problem& problem) {
  return variant.family == Family::sm90 && variant.pass == Pass::forward &&
         !variant.geometry.stores_contiguously && problem.dim % 16 != 0;
}

// What it costs to start and end a strip, in steps.
constexpr double overhead(const Variant& variant, const Problem& problem,
                          const WorkEstimate& strips) {
  constexpr double kOfAnyStrip = 0.5, kToMaskATile = 0.5, kToStoreSplitSectors = 0.5;
  constexpr double kToStoreFromRegisters = 2.5, kToStoreThroughKeys = 1, kToStoreKeys = 0.5;
  const Geometry& geometry = variant.geometry;
  double steps = kOfAnyStrip + (geometry.stores_through_keys ? kToStoreThroughKeys : 0);
  if (geometry.decodes) {
    const int live_rows = min(problem.queries, strips.height) * strips.gqa.heads;
    steps += kToStoreFromRegisters * live_rows / geometry.queries;
  } else if (variant.pass == Pass::forward) {
    if (splits_sectors(variant, problem)) steps += kToStoreSplitSectors;
    if (strips.band.is_uneven()) {
      steps += kToMaskATile * min(strips.height, problem.queries) / strips.width;
    }
  } else {
    steps += kToStoreKeys * (geometry.whole_heads ? ceil_div(problem.keys, geometry.keys) : 1);
  }
  return steps;
}

constexpr double mean_strip(const Variant& variant, const Problem& problem,
                            const WorkEstimate& strips) {
  constexpr double kNarrowBoxSlowdown = 1.3;
  const Geometry& geometry = variant.geometry;
  const int step = max(geometry.columns, geometry.slice);
  // Only the backward has products as wide as Q, which pay for whole tiles of columns.
  const int depth_step = variant.pass == Pass::forward ? min(step, 128) : step;
  const int dims = step ? round_up(problem.dim, depth_step) + round_up(problem.dim_v, step)
                        : geometry.dim + geometry.dim_v;
  const int products = variant.pass != Pass::backward ? 2 : geometry.defers ? 4 : 5;
  const double tile_flop = products * double(geometry.queries) * geometry.keys * dims;
  const bool has_narrow_boxes =
      splits_sectors(variant, problem) && panel_bytes(geometry.dim * kHalfBytes) < 128;
  return time_of_flop(variant, (strips.steps + overhead(variant, problem, strips)) * tile_flop) *
         (has_narrow_boxes ? kNarrowBoxSlowdown : 1);
}

// All of a variant's strips, were memory free.
constexpr double products(const Variant& variant, const Problem& problem, const Card& card,
                          const WorkEstimate& strips) {
  const double waves =
      std::max(strips.waves(strips.count(), card.sms), slowness_alone(variant) * strips.unevenness);
  return waves * mean_strip(variant, problem, strips) +
         (variant.family == Family::sm90 ? kTimeToSetUpTma : 0);
}

// Of Q, K and V, and in the backward dO.
constexpr double input_elements(const Problem& problem, Pass pass) {
  const double keys =
      problem.is_packed() ? problem.key_lengths.tokens : double(problem.batch) * problem.keys;
  const int dims = problem.dim + problem.dim_v;
  return double(problem.query_count()) * (pass == Pass::backward ? dims : problem.dim) +
         keys * problem.kv_heads() * dims;
}

// A backward reads its inputs, writes dK and dV, and moves some bytes for dQ.
constexpr double traffic(const Problem& problem, double for_grad_q) {
  constexpr double kBytesPerInput = 3;
  return (kBytesPerInput * input_elements(problem, Pass::backward) + for_grad_q) /
         kBytesPerMicrosecond;
}

// Blocks that take whole heads meet Q, dO and their sums of dQ again at each later tile of keys,
// which is cheap only while all of those fit L2.
constexpr double carrying(const Geometry& geometry, const Problem& problem, const Card& card,
                          const WorkEstimate& strips) {
  constexpr double kUsableL2 = 24e6;
  constexpr double kBytesHeld = 8, kBytesFound = 1, kBytesMissed = 12;  // For each element of dQ.
  const double first_steps = double(problem.group) * ceil_div(problem.queries, geometry.queries);
  const int tile = geometry.queries * geometry.dim;
  const double held = min(strips.count(), card.sms) * first_steps * tile * kBytesHeld;
  const double bytes = kBytesFound + kBytesMissed * std::max(1 - kUsableL2 / held, 0.0);
  return max(strips.count(), card.sms) * (strips.steps - first_steps) * tile * bytes /
         kBytesPerMicrosecond;
}

inline double fused_backward(const Variant& variant, const Problem& problem, const Card& card,
                             const WorkEstimate& strips) {
  const Geometry& geometry = variant.geometry;
  const double busy = products(variant, problem, card, strips);
  if (!geometry.accumulates_grad_q()) {
    return overlapped(busy, traffic(problem, 2.0 * problem.query_count() * problem.dim)) +
           (geometry.whole_heads ? carrying(geometry, problem, card, strips) : 0);
  }
  // The products read and write dQ's accumulators; passes clear them, and round them.
  const double tiles = Workspace::make(problem, geometry.queries, 0, 0).tile_count(problem);
  const double bytes = 4 * tiles * geometry.queries * geometry.dim;
  constexpr double kSemaphoreSlowdown = 1.3;
  const double in_turns = problem.deterministic ? kSemaphoreSlowdown : 1;
  return overlapped(busy * in_turns, traffic(problem, 2 * bytes)) + kTimeOfAPass +
         3 * bytes / kBytesPerMicrosecond;
}

inline double deferring_backward(const Variant& variant, const Problem& problem, const Card& card,
                                 const WorkEstimate& strips) {
  constexpr double kFlopPerMicrosecond = 600e6;
  const Deferral chunks(variant.geometry, problem, strips, card.sms);
  if (!chunks.fits) return INFINITY;
  const double busy =
      chunks.waves(strips, card.sms, chunks.heads) * mean_strip(variant, problem, strips);
  const double stored_bytes = 2.0 * strips.count() * strips.steps * strips.height * strips.width;

  const WorkEstimate second = WorkEstimate::of_grad_q(variant, problem);
  const double step =
      second.height * second.width * kReferenceSms *
      std::max(2 * variant.geometry.dim / kFlopPerMicrosecond, 2 / kBytesPerMicrosecond);
  return overlapped(busy, traffic(problem, stored_bytes)) +
         chunks.waves(second, card.sms, chunks.heads) * (second.steps + 1) * step + kTimeOfAPass +
         2 * kTimeToSetUpTma;
}

constexpr double unfused_pass(const Variant& variant, const Problem& problem, const Card& card,
                              const WorkEstimate& strips) {
  constexpr double kLastResort = 1e9;  // On the fp64 engine, it is for what nothing else serves.
  constexpr double kBytesToRepack = 8;
  const bool is_fp32 = problem.dtypes.is_fp32();
  return products(variant, problem, card, strips) + (is_fp32 ? 8 : 2) * kTimeOfAPass +
         is_fp32 * kBytesToRepack * input_elements(problem, variant.pass) / kBytesPerMicrosecond +
         unfused::is_too_small_to_split(problem) * kLastResort;
}

inline double fp64_pass(const Variant& variant, const Problem& problem, const Card& card,
                        const WorkEstimate& strips) {
  constexpr double kStepsToStartAndEnd = 1;
  const int dim = round_up(problem.dim, 32), dim_v = round_up(problem.dim_v, 32);
  const int slice = variant.geometry.slice;
  double all = 0, longest = 0;
  // Each slice of a result takes a walk of its own, with products of this depth for the scores.
  auto add = [&](const WorkEstimate& of, int depth, int columns) {
    const double step = 2.0 * of.height * of.width * ceil_div(columns, slice) * (depth + slice);
    const double strip = time_of_flop(variant, (of.steps + kStepsToStartAndEnd) * step);
    all += strip * of.count(), longest = std::max(longest, strip * of.unevenness);
  };
  if (variant.pass == Pass::backward) {
    using sm80::kFp64Rows, sm80::kFp64Columns;
    const WorkEstimate of_queries({.queries = kFp64Rows, .keys = kFp64Columns}, false, problem, 0);
    const WorkEstimate of_keys({.queries = kFp64Columns, .keys = kFp64Rows}, true, problem, 0);
    add(of_queries, dim + dim_v, dim), add(of_keys, dim + dim_v, dim), add(of_keys, dim, dim_v);
  } else {
    add(strips, dim, dim_v);
  }
  constexpr double kShareLeftAtTheEnd = 0.75;  // The longest walk may start late.
  return all / card.sms + kShareLeftAtTheEnd * slowness_alone(variant) * longest;
}

constexpr double combination(const Problem& problem, int splits) {
  return kTimeOfAPass + 8.0 * splits * problem.query_count() * problem.dim_v / kBytesPerMicrosecond;
}

}  // namespace estimate

// Infinite if the variant would need too much memory.
inline double estimated_time(const Variant& variant, const Problem& problem, const Card& card) {
  using namespace estimate;
  const Geometry& geometry = variant.geometry;
  const auto of_pass = geometry.is_fp64()               ? fp64_pass
                       : geometry.columns > 0           ? unfused_pass
                       : geometry.defers                ? deferring_backward
                       : variant.pass == Pass::backward ? fused_backward
                                                        : products;
  const WorkEstimate strips(variant, problem, card);
  const int splits = strips.gqa.splits;
  return of_pass(variant, problem, card, strips) + (splits > 1 ? combination(problem, splits) : 0);
}

}  // namespace cute_attn
