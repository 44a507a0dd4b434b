// Makes the parameters of an unfused plan's launches.
#pragma once

#include <span>

#include "launch/bindings.h"
#include "passes/summarize.h"
#include "unfused/chunks.h"

namespace cute_attn::unfused {

// One launch of a phase.
struct PhaseLaunch {
  Chunk chunk;
  Phase phase;
  int column_tiles;
  Schedule schedule;
  bool through_transforms = true;
};

// All launches of a plan point to one of these. There may be thousands, and their parameters take
// kilobytes each.
struct Binder {
  Tiling tiling;
  bool backward;
  bool fp64_only;     // The call is too small to split, so the fp64 engine does all of it.
  bool has_stand_by;  // See Job.
  bool sums_delta;
  Scratch<DeltaTerm> delta_terms;
  Chunking chunking;
  ChunkScratch scratch;
  PlannedWorkspace workspace;
  passes::SkipLists skip_lists;

  // Returns the blocks that repack one input of a chunk.
  int repack_blocks(const Problem& problem, const Chunk& chunk, Role role) const;

  RepackParams sample_params(const Bindings& bind) const;
  RepackParams repack_params(const Bindings& bind, const Chunk& chunk) const;
  Params phase_params(const Bindings& bind, const PhaseLaunch& launch) const;
  Fp64Params fp64_params(const Bindings& bind, const PhaseLaunch& launch) const;

 private:
  Source repacked(const Bindings& bind, const Chunk& chunk, Role role) const;
  std::span<const Role> input_roles(Phase phase) const;
  void set_products(const Bindings& bind, Params& params) const;
};

}  // namespace cute_attn::unfused
