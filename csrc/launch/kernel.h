// What a kernel's config gives the planner. Beside its tunable fields, each config has:
//
//   Params                the kernel's one argument
//   spec()                a KernelSpec
//   serves(job)           whether it computes this job, given that the spec allows it
//   cost(job)             the estimated time, by the rules of cost.h
//   launches(job, plan)   adds its scratch and its launches to the plan
//   features()            the names under which tests and `info` list its modes
//
// The functions that take a job are defined in a .cpp, so that editing one compiles no device code.
#pragma once

#include <string_view>
#include <vector>

#include "attention/mask.h"
#include "attention/score_options.h"

namespace cute_attn {

struct Job;
struct Plan;

// The tangent of a backward takes the last four in turn, and the very last only if the mask has a
// gradient. That of a forward takes the pass by queries, and the statistics if that needs them.
enum class Pass {
  forward,
  backward,
  mask_gradient,
  tangent_statistics,
  tangent_by_queries,
  tangent_by_keys,
  tangent_of_mask_gradient
};

constexpr std::string_view name_of(Pass pass) {
  constexpr std::string_view kNames[] = {"forward",
                                         "backward",
                                         "mask_gradient",
                                         "tangent_statistics",
                                         "tangent_by_queries",
                                         "tangent_by_keys",
                                         "tangent_of_mask_gradient"};
  return kNames[int(pass)];
}

// sm80 stands for the kernels on mma.sync, which run on every card. sm90 needs wgmma and TMA.
enum class Family { sm80 = 80, sm90 = 90 };

// fp16 and bf16 are multiplied as they are. fp32 is split into two scaled fp16 parts or
// into three bf16 parts, or widened to fp64. On request, 16-bit Q and K are quantised to int8. e4m3
// is multiplied as it is.
enum class Arithmetic { half, split, bf16x3, fp64, int8, e4m3 };

// A kernel that streams its operands in slices serves head dims up to this.
constexpr int kAnyDim = 1 << 16;

struct KernelSpec {
  Pass pass;
  Family family;
  Arithmetic arithmetic = Arithmetic::half;
  int dim, dim_v;     // These are the largest head dims that it serves.
  int queries, keys;  // This is the size of a tile of scores.
  int threads;
  int shared_bytes;
  int blocks_per_sm = 1;  // It caps the registers, so that this many fit.
  int cluster = 1;        // So many blocks, each on an SM of its own, share a work tile.
  // It cannot beat a variant of its family that is this many times narrower. The planner then saves
  // the time of an estimate.
  int hopeless_width = 2;
  PlainMask mask = PlainMask::none;  // As a plain variant, it serves only calls with such a mask.
  PlainTransform transform = PlainTransform::none;
  bool dropout = false;    // As a plain variant, it serves only calls with dropout.
  bool decodes = false;    // Its work tiles are DecodeWork: it has GQA packing and split-KV.
  bool invariant = false;  // It can be batch-invariant.
  // It calls follow_previous_launch itself, where it first needs that launch's results.
  bool follows_late = false;

  constexpr bool is_8bit() const { return arithmetic >= Arithmetic::int8; }
  // Returns whether a work tile is a tile of keys.
  CUTE_ATTN_HOST_DEVICE constexpr bool owns_keys() const {
    return pass == Pass::backward || pass == Pass::tangent_by_keys;
  }
};

// What `explain` tells of a kernel's launches.
struct Report {
  int64_t blocks = 0;
  int splits = 1;             // This counts splits of the keys or of the walks, or chunks.
  int pre_post_distance = 0;  // See PrePost.
};

struct Feature {
  std::string_view name;
  bool is_on = true;
};
using Features = std::vector<Feature>;

constexpr Feature feature_of(PlainMask mask) {
  constexpr std::string_view kNames[] = {"", "key_mask", "bool_mask", "bias", "any_bool_mask"};
  return {kNames[int(mask)], mask != PlainMask::none};
}

constexpr Feature feature_of(PlainTransform transform) {
  constexpr std::string_view kNames[] = {"", "only_softcap", "only_alibi"};
  return {kNames[int(transform)], transform != PlainTransform::none};
}

}  // namespace cute_attn
