// The parameters of decode_loads.cuh.
#pragma once

#include "launch/kernel.h"
#include "schedule/decode_work.h"
#include "sm90/hardware.h"

namespace cute_attn::sm90 {

// What one ring of buffers holds of each key: K, V, or some of K's columns.
struct KeySide {
  TensorMap map;
  Operand operand;
  int columns;
};

struct TmaDecodeParams : DecodeParams {
  KeySide sides[2];
  int box_rows;  // The maps' boxes have so many. It is 0 if all rows must be gathered.
};

constexpr int kDecodeBarrierBytes = 768;  // This holds the barriers, and the queue of DecodeWork.

struct SideColumns {
  Operand ForwardCall::* tensor;
  int first, count;
};

// Plans a kernel whose sides hold these columns.
Report decode_launches(const Job& job, Plan& plan, SideColumns first, SideColumns second);

}  // namespace cute_attn::sm90
