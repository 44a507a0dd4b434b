// Checks a sparse mask, and defines the op that makes one of a dense mask.
#include "api/sparse.h"

#include <torch/csrc/stable/library.h>

#include "passes/to_sparse.h"

namespace cute_attn::api {
namespace {

// Blocks are counted in an int.
int checked_block_count(int64_t count) {
  require_supported(count < INT32_MAX / 2, "the mask has ", count, " blocks; split the batch");
  return count;
}

std::tuple<Tensor, Tensor> to_sparse(const Tensor& mask) {
  using passes::kSparseBlock;
  require(mask.dim() == 3 && mask.is_cuda() && mask.scalar_type() == ScalarType::Bool,
          "the op takes a 3-d bool mask");
  const int64_t planes = mask.size(0), queries = mask.size(1), keys = mask.size(2);
  require_supported(queries < kMaxLength && keys < kMaxLength, "the mask is too long");
  const int row_blocks = ceil_div(queries, kSparseBlock), key_blocks = ceil_div(keys, kSparseBlock);
  const int count = checked_block_count(planes * row_blocks * key_blocks);

  DeviceScope scope(mask);
  card_of(mask.get_device_index());  // It throws if the build has no code for the card.
  const Tensor blocks = empty_ints(mask, {planes, row_blocks, key_blocks});
  const Tensor patterns = empty_shorts(mask, {count + MaskBits::kFirstPartialPattern,
                                              kSparseBlock / MaskBits::kWordKeys, kSparseBlock});
  auto stride = [&](int dim) { return mask.size(dim) == 1 ? 0 : mask.stride(dim); };
  const uint64_t offsets = reinterpret_cast<uintptr_t>(mask.data_ptr()) | stride(0) | stride(1);
  passes::run_to_sparse({.mask = static_cast<const uint8_t*>(mask.data_ptr()),
                         .plane_stride = stride(0),
                         .query_stride = stride(1),
                         .key_stride = stride(2),
                         .queries = int(queries),
                         .keys = int(keys),
                         .is_aligned = stride(2) == 1 && offsets % 16 == 0,
                         .block_count = count,
                         .row_blocks = row_blocks,
                         .key_blocks = key_blocks,
                         .blocks = static_cast<int*>(blocks.data_ptr()),
                         .patterns = static_cast<uint16_t*>(patterns.data_ptr())},
                        scope.stream());
  return {blocks, patterns};
}

}  // namespace

void Sparsity::pose(Problem& problem, const Tensor& query) const {
  constexpr int kWordKeys = MaskBits::kWordKeys;
  require(problem.mask.type != Mask::Type::boolean, "only a float mask goes beside a sparse one");
  require(blocks.dim() == 4 && patterns.dim() == 3, "the op takes 4-d blocks and 3-d patterns");
  const int64_t count = patterns.size(0), across = patterns.size(1), rows = patterns.size(2);
  require_tensor("patterns", patterns, query, ScalarType::Short, {count, across, rows});
  require(
      count >= MaskBits::kFirstPartialPattern && across > 0 && rows > 0 && rows % kWordKeys == 0,
      "the op takes at least two patterns, of a multiple of 16 rows");
  require_supported(rows * across < kMaxLength / kWordKeys, "blocks of ", rows, " x ",
                    across * kWordKeys, " are too large");
  const int block_rows = rows, block_keys = across * kWordKeys;
  auto one_or = [&](int dim, int whole) { return blocks.size(dim) == 1 ? 1 : whole; };
  const int batches = one_or(0, problem.batch), heads = one_or(1, problem.heads);
  const int row_blocks = one_or(2, ceil_div(problem.queries, block_rows));
  const int key_blocks = one_or(3, ceil_div(problem.keys, block_keys));
  require_tensor("blocks", blocks, query, ScalarType::Int,
                 {batches, heads, row_blocks, key_blocks});
  checked_block_count(blocks.numel());
  // The backward loads the words of two queries at once.
  require(blocks.is_contiguous() && patterns.is_contiguous() &&
              reinterpret_cast<uintptr_t>(patterns.data_ptr()) % sizeof(uint32_t) == 0,
          "the op takes contiguous blocks, and contiguous patterns at a multiple of 4 bytes");
  problem.mask.bits = {.blocks = static_cast<const int*>(blocks.data_ptr()),
                       .patterns = static_cast<uint16_t*>(patterns.data_ptr()),
                       .batches = batches,
                       .heads = heads,
                       .row_blocks = row_blocks,
                       .key_blocks = key_blocks,
                       .pattern_count = checked_block_count(count),
                       .block_rows = block_rows,
                       .block_keys = block_keys};
}

STABLE_TORCH_LIBRARY_FRAGMENT(cute_attn, library) {
  library.def("to_sparse(Tensor mask) -> (Tensor blocks, Tensor patterns)");
}

STABLE_TORCH_LIBRARY_IMPL(cute_attn, CUDA, library) {
  library.impl("to_sparse", TORCH_BOX(&to_sparse));
}

}  // namespace cute_attn::api
