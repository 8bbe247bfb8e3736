// A matmul with very few rows, whose speed is that of reading W from memory. A task takes some
// consecutive rows of W, and multiplies them as they arrive.
#pragma once

#include "epilogue.h"
#include "int8_rows.h"
#include "operands.h"

namespace onnxq::cpu {
namespace {

// The most weights in a task: some ten microseconds of reading.
constexpr int64_t kStreamedTaskSize = 256 << 10;

class StreamedMatMul : Operands {
 public:
  StreamedMatMul(const OnnxqMatMul& given, const ThreadPool& pool) : Operands(given, pool) {
    if (shortcut_.blocks > 0) {
      shortcut_.regroup(packed.data, op.m, shortcut_.cover, stretches());
    }
  }

  void run(const ThreadPool& pool) const {
    const int64_t n = op.weight.n, columns = columns_per_task(kStreamedTaskSize, op.weight.k);
    parallel_for(pool, ceil_div(n, columns), [this, n, columns](int64_t task) {
      const int64_t column = task * columns;
      compute({0, column, static_cast<int>(op.m), static_cast<int>(smaller(columns, n - column))});
    });
  }

 private:
  RoundedStretch* stretches() const { return reinterpret_cast<RoundedStretch*>(regrouped_.data); }

  void compute(const Patch& patch) const {
    alignas(kCacheLine) float sums[kMostStreamedRows * kSpan];
    memset(sums, 0, patch.rows * kSpan * sizeof(float));
    if (shortcut_.blocks > 0) {
      shortcut_.stream(weight.rows(patch.first_column, patch.columns), shortcut_.cover, stretches(),
                       sums);
    }
    for (int column = 0; column < patch.columns && shortcut_.blocks < blocks; column += kLanes) {
      multiply_strip(patch.first_column + column, sums + column);
    }
    finish_patch(op, patch, sums);
  }

  void multiply_strip(int64_t column, float* sums) const {
    Affine affines[kMostChunkBlocks];
    PaddedStrip padded;
    for (int64_t block = shortcut_.blocks; block < blocks; block += chunk_blocks) {
      const int count = blocks_in_chunk(block);
      weight.read_affines(column, block, count, affines, padded);
      const StripChunk chunk = {weight.codes(column, block, count, padded), affines, count,
                                block_size};
      // The shortcut has already brought in the ends of its rows.
      const uintptr_t ahead =
          shortcut_.blocks > 0 ? address_of(sums) : weight.look_ahead(column, kLanes, block, count);
      product.stream[op.m - 1](chunk, tile_at(0, block), ahead, sums);
    }
  }

  const RowProduct shortcut_ = row_product(op);
  const Scratch regrouped_{op.m * (shortcut_.cover.longs + shortcut_.cover.shorts) *
                           sizeof(RoundedStretch)};
};

}  // namespace
}  // namespace onnxq::cpu
