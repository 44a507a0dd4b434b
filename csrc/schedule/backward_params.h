// The parameters that the backward's kernels and passes have in common.
#pragma once

#include "attention/call.h"
#include "schedule/schedule.h"
#include "schedule/skip_list.h"
#include "schedule/walk_splits.h"
#include "schedule/workspace.h"

namespace cute_attn {

struct WorkspaceParams : BackwardCall {
  Workspace workspace;
};

// What every backward needs whose work tiles are tiles of keys.
struct KeyTileParams : WorkspaceParams {
  Schedule schedule;
  WalkSplits splits;
  Workspace key_workspace;  // Its accumulators are null unless walks are split.
  SkipList query_skip_list;
  SkipList key_skip_list;  // A DqSemaphore finds its predecessor with it.
};

}  // namespace cute_attn
