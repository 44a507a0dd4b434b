// Scratch memory as a plan sees it: offsets into one buffer that does not exist yet.
#pragma once

#include "schedule/schedule.h"
#include "schedule/skip_list.h"
#include "schedule/workspace.h"

namespace cute_attn {

// An array that was never allocated, or is empty, binds to null.
template <class Value>
struct Scratch {
  int64_t offset = -1;

  explicit operator bool() const { return offset >= 0; }
  Scratch from(int64_t index) const { return {offset + index * int64_t{sizeof(Value)}}; }
};

class Arena {
 public:
  template <class Value>
  Scratch<Value> allocate(int64_t count) {
    constexpr int64_t kAlignment = 256;
    const Scratch<Value> array{count > 0 ? bytes_ : -1};
    bytes_ += (count * sizeof(Value) + kAlignment - 1) / kAlignment * kAlignment;
    return array;
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

// Each of these is a kernel's parameter whose pointers are still null, and the scratch that they
// will point to.

struct PlannedSchedule {
  Schedule layout = {};
  Scratch<int> tile_counter = {};
  Scratch<PackedTile> packed_tiles = {};
  Scratch<int> sorted_tiles = {};
  bool is_cleared_by_a_pass = false;  // Otherwise the executor provides the tile counter.
};

struct PlannedSkipList {
  SkipList layout = {};
  Scratch<int> data = {};
  Scratch<int> steps = {};  // Only a sparse mask's list has these; see SkipListParams.
};

struct PlannedWorkspace {
  Workspace layout = {};
  Scratch<float> grad_q = {}, stats = {};
  Scratch<int> semaphores = {};
};

// What passes derive from a problem's mask and offsets. Every later launch finds it in the problem.
struct ProblemScratch {
  Scratch<char> mask_summary;
  Scratch<int> query_starts, key_starts;
};

}  // namespace cute_attn
