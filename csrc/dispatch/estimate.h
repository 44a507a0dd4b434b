// How long a variant would take: a rule over sizes, with no table of shapes.
//
// Times are in microseconds, as if the card's SMs were an H100's. Only their order matters.
#pragma once

#include <cmath>

#include "dispatch/deferral.h"

namespace cute_attn {
namespace estimate {

constexpr double kReferenceSms = 132, kBytesPerMicrosecond = 2.5e6;
constexpr double kTimeOfAPass = 3, kTimeToSetUpTma = 2;

// TMA pays by the row of a box, and dearly if that starts within a sector of memory.
constexpr bool splits_sectors(const Variant& variant, const Problem& problem) {
  return variant.family == Family::sm90 && variant.pass == Pass::forward &&
         !variant.geometry.joins_rows && problem.dim % 16 != 0;
}

// What it costs to start and end a strip, in steps.
constexpr double overhead(const Variant& variant, const Problem& problem, const Strips& strips) {
  constexpr double kOfAnyStrip = 0.5, kToMaskATile = 0.5, kToStoreSplitSectors = 0.5;
  constexpr double kToStoreFromRegisters = 2.5, kToStoreThroughKeys = 1;
  const Geometry& geometry = variant.geometry;
  double steps = kOfAnyStrip;
  if (geometry.defers) {
    steps += kToStoreFromRegisters;
  } else if (geometry.decodes) {
    const int live_rows = lesser(problem.queries, strips.height) * strips.stacking.heads;
    steps += kToStoreFromRegisters * live_rows / geometry.queries;
  } else if (variant.pass == Pass::forward) {
    if (splits_sectors(variant, problem)) steps += kToStoreSplitSectors;
    if (strips.band.is_uneven()) steps += kToMaskATile * strips.height / strips.width;
  } else if (geometry.stores_through_keys) {
    steps += kToStoreThroughKeys;
  }
  return steps;
}

// Of one block, at the variant's full rate.
constexpr double mean_strip(const Variant& variant, const Problem& problem, const Strips& strips) {
  constexpr double kGeneralSlowdown = 1.1, kNarrowBoxSlowdown = 1.3, kFp64EngineSlowdown = 100;
  const Geometry& geometry = variant.geometry;
  const int step = greater(geometry.columns, geometry.slice);
  // Only the backward has products as wide as Q, which pay for whole tiles of columns.
  const int depth_step = variant.pass == Pass::forward ? lesser(step, 128) : step;
  const int dims = step ? padded(problem.dim, depth_step) + padded(problem.dim_v, step)
                        : geometry.dim + geometry.dim_v;
  const int products = variant.pass != Pass::backward ? 2 : geometry.defers ? 4 : 5;
  const double tile_flop = products * double(geometry.queries) * geometry.keys * dims;
  const bool has_narrow_boxes = splits_sectors(variant, problem) && panel_width(geometry.dim) < 64;
  const bool on_fp64_engine = geometry.columns > 0 && blocked::is_too_small_to_split(problem);
  return (strips.steps + overhead(variant, problem, strips)) * tile_flop * kReferenceSms /
         (variant.tflops * 1e6) * (variant.general ? kGeneralSlowdown : 1) *
         (has_narrow_boxes ? kNarrowBoxSlowdown : 1) * (on_fp64_engine ? kFp64EngineSlowdown : 1);
}

// dQ's accumulators are cleared, updated and read.
constexpr double accumulation(const Geometry& geometry, const Problem& problem) {
  const double rows = double(Workspace::make(problem, geometry.queries, 0, 0).tile_count(problem)) *
                      geometry.queries;
  return kTimeOfAPass + 12 * rows * geometry.dim / kBytesPerMicrosecond;
}

constexpr double combination(const Problem& problem, int splits) {
  return kTimeOfAPass + 8.0 * splits * problem.query_count() * problem.dim_v / kBytesPerMicrosecond;
}

// Both launches of a backward that defers dQ.
constexpr double deferral(const Variant& variant, const Problem& problem, const Card& card,
                          const Strips& strips) {
  constexpr double kFlopPerMicrosecond = 600e6;
  const Deferral chunks(variant.geometry, problem, strips, card.sms);
  if (!chunks.fits) return INFINITY;
  const Strips second = Strips::of_grad_q(variant, problem);
  const double step =
      second.height * second.width * kReferenceSms *
      std::max(2 * variant.geometry.dim / kFlopPerMicrosecond, 2 / kBytesPerMicrosecond);
  return chunks.waves(strips, card.sms, chunks.heads) * mean_strip(variant, problem, strips) +
         chunks.waves(second, card.sms, chunks.heads) * (second.steps + 1) * step + kTimeOfAPass +
         2 * kTimeToSetUpTma;
}

}  // namespace estimate

// Infinite if the variant would need too much memory.
constexpr double estimated_time(const Variant& variant, const Problem& problem, const Card& card) {
  using namespace estimate;
  const Strips strips(variant, problem, card);
  if (variant.geometry.defers) return deferral(variant, problem, card, strips);
  // A variant reaches its rate only with all its blocks on an SM.
  const double waves = std::max(strips.waves(strips.count(), card.sms),
                                0.7 * variant.blocks_per_sm * strips.unevenness);
  const bool accumulates = variant.pass == Pass::backward && variant.geometry.accumulates_grad_q();
  const int splits = strips.stacking.splits;
  return waves * mean_strip(variant, problem, strips) +
         (accumulates ? accumulation(variant.geometry, problem) : 0) +
         (splits > 1 ? combination(problem, splits) : 0) +
         (variant.family == Family::sm90 ? kTimeToSetUpTma : 0);
}

}  // namespace cute_attn
