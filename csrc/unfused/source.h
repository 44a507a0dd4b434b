// The tensors that the products of unfused attention read and write.
#pragma once

#include "attention/lengths.h"

namespace cute_attn::unfused {

// What a tensor holds. The first four are the user's.
enum class Role { query, key, grad_out, value, weights, probabilities, grad_scores };
constexpr int kUserRoles = 4;

// A position in a Source, in the terms of the whole problem. Heads count through the batch.
struct Position {
  int head, row, column;
};

// The user's tensor, or scratch that holds a part of the problem. Scratch has the parts of fp32
// values as its batch.
struct Source {
  Operand operand;
  int batch;
  FastDivmod heads;
  int rows, columns;
  Position first = {};
  Lengths lengths = {};
  Role role = {};

  struct Index {
    int batch, head, row, column;
  };

  // Returns the index in the operand. A paged cache needs `find`.
  CUTE_ATTN_HOST_DEVICE constexpr Index index(Position at) const {
    int flat = at.head - first.head;
    const int head = heads.divmod(flat);
    const Span span = lengths.span(flat, rows);
    return {span.entry, head, span.first_row + at.row - first.row, at.column - first.column};
  }

  // Does the same for scratch, at a fraction of the latency.
  CUTE_ATTN_HOST_DEVICE constexpr Index scratch_index(Position at, int part = 0) const {
    return {part, at.head - first.head, at.row - first.row, at.column - first.column};
  }

  template <class Value>
  CUTE_ATTN_HOST_DEVICE Value* in_scratch(Position at, int part = 0) const {
    const Index i = scratch_index(at, part);
    return operand.row<Value>(i.batch, i.head, i.row) + i.column;
  }

  // An Index's row must be less than this.
  CUTE_ATTN_HOST_DEVICE constexpr int row_limit() const { return lengths.rows_of_entry(rows); }

  CUTE_ATTN_HOST_DEVICE constexpr int length(int head) const {
    return lengths.span(heads.quotient(head - first.head), rows).length;
  }

  // Returns null if there is no such element.
  template <class Value>
  CUTE_ATTN_HOST_DEVICE Value* find(Position at) const {
    const Index i = index(at);
    if (at.row - first.row >= length(at.head) || i.column >= columns) return nullptr;
    Value* row = lengths.row<Value>(operand, i.batch, i.head, i.row);
    return row ? row + i.column : nullptr;
  }
};

}  // namespace cute_attn::unfused
