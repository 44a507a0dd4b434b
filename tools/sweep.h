// A wide sweep of calls, with addresses that nothing reads.
#pragma once

#include <optional>
#include <string>

#include "schedule/mask_gradient.h"

namespace cute_attn::sweep {

// Each number gives an aligned address of its own.
template <class Value = void>
Value* address(int number) {
  return reinterpret_cast<Value*>(uintptr_t(number) << 40);
}

// The tensor is (batch, row, head, dim) in memory.
inline Operand operand(int number, int heads, int rows, int dim) {
  return {address(number), int64_t{rows} * heads * dim, dim, int64_t{heads} * dim};
}

struct Case {
  std::string name;
  Problem problem;
  std::optional<MaskShape> float_mask;
};

inline Mask mask_of(Mask::Type type, MaskShape shape, const Problem& problem) {
  const int64_t row = round_up(shape.keys, 8), plane = row * shape.queries;
  Mask mask{.type = type,
            .data = address(20),
            .batch_stride = shape.batch > 1 ? plane * shape.heads : 0,
            .head_stride = shape.heads > 1 ? plane : 0,
            .query_stride = shape.queries > 1 ? row : 0,
            .key_stride = shape.keys > 1,
            .repeat = problem.batch / shape.batch,
            .batches = shape.batch,
            .heads = shape.heads,
            .alignment = shape.keys > 1 ? 16 : 0};
  mask.size_summary(problem.queries, problem.keys);
  return mask;
}

// Each head has blocks of its own.
inline MaskBits sparse_mask_of(const Problem& problem, int block = 128) {
  return {.blocks = address<int>(27),
          .patterns = address<uint16_t>(28),
          .batches = 1,
          .heads = problem.heads,
          .row_blocks = ceil_div(problem.queries, block),
          .key_blocks = ceil_div(problem.keys, block),
          .pattern_count = MaskBits::kFirstPartialPattern,
          .block_rows = block,
          .block_keys = block};
}

// Calls visit(case) for each set of options on these sizes.
template <class Visitor>
void for_each_option(const std::string& sizes, const Problem& bare, Visitor visit) {
  auto with = [&](const char* option, auto change) {
    Case one{sizes + " " + option, bare};
    change(one.problem);
    visit(one);
  };
  auto with_float_mask = [&](const char* option, MaskShape shape, Softcap softcap = {}) {
    Case one{sizes + " " + option, bare, shape};
    one.problem.mask =
        mask_of(bare.dtypes.is_fp32() ? Mask::Type::fp32 : Mask::Type::element, shape, bare);
    one.problem.softcap = softcap;
    visit(one);
  };
  auto pack = [](Problem& problem) {
    problem.query_lengths = {address<int>(21), problem.queries * (problem.batch + 1) / 2};
    problem.key_lengths = {address<int>(22), problem.keys * (problem.batch + 1) / 2};
  };
  with("bare", [](Problem&) {});
  with("causal", [](Problem& problem) { problem.window.right = 0; });
  with("window", [](Problem& problem) { problem.window = {300, 0, true}; });
  with("deterministic", [](Problem& problem) { problem.deterministic = true; });
  with("sinks", [](Problem& problem) { problem.sinks = address<float>(23); });
  with("dropout",
       [](Problem& problem) { problem.dropout = Dropout::make(address<uint64_t>(24), 0.1); });
  with("padding", [](Problem& problem) {
    problem.mask = mask_of(Mask::Type::boolean, {problem.batch, 1, 1, problem.keys}, problem);
    problem.deterministic = true;
  });
  with_float_mask("bias", {1, bare.heads, bare.queries, bare.keys});
  with_float_mask("capped-bias", {bare.batch, 1, 1, bare.keys}, Softcap::make(30, bare.scale));
  with("sparse", [](Problem& problem) { problem.mask.bits = sparse_mask_of(problem); });
  with("packed", pack);
  with("packed-causal", [&](Problem& problem) {
    pack(problem), problem.window = {.right = 0, .bottom_right = true};
  });
  with("packed-deterministic",
       [&](Problem& problem) { pack(problem), problem.deterministic = true; });
  with("cached", [](Problem& problem) { problem.key_lengths.counts = address<int>(25); });
  with("paged", [](Problem& problem) {
    problem.key_lengths = {.counts = address<int>(25),
                           .pages = address<int>(26),
                           .pages_stride = 4096,
                           .page_size = 32,
                           .page_count = 999};
  });
  with("step", [&](Problem& problem) {
    pack(problem), problem.key_lengths = {.counts = address<int>(25)};
  });
  with("invariant", [](Problem& problem) { problem.batch_invariant = true; });
}

template <class Visitor>
void for_each_case(Visitor visit) {
  constexpr int kHeads[][3] = {
      {1, 1, 1}, {1, 32, 8}, {2, 28, 7}, {16, 16, 1}, {64, 12, 2}};  // (batch, heads, group)
  constexpr int kLengths[][2] = {{1, 4},     {4, 9000},  {49, 49},     {197, 197},
                                 {385, 385}, {4096, 77}, {1024, 1027}, {9000, 9003}};
  constexpr int kDims[][2] = {{8, 8},     {32, 32},   {64, 64},   {72, 72},    {128, 128},
                              {192, 128}, {256, 256}, {384, 384}, {1024, 1024}};
  for (const auto& [batch, heads, group] : kHeads) {
    for (const auto& [queries, keys] : kLengths) {
      for (const auto& [dim, dim_v] : kDims) {
        for (Dtype dtype : {Dtype::bf16, Dtype::fp32}) {
          std::string sizes(name_of(dtype));
          for (int size : {batch, heads, heads / group, queries, keys, dim, dim_v}) {
            sizes += " " + std::to_string(size);
          }
          for_each_option(sizes, {dtype, batch, heads, group, queries, keys, dim, dim_v, 0.125},
                          visit);
        }
      }
    }
  }
}

}  // namespace cute_attn::sweep
