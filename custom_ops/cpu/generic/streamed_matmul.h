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
  StreamedMatMul(const OnnxqQuantMatMul& given, const ThreadPool& pool) : Operands(given, pool) {
    if (shortcut_.blocks > 0) {
      shortcut_.regroup(packed.data, op.m, shortcut_.cover, stretches());
    }
  }

  void run(const ThreadPool& pool) const {
    // The pool gives a thread consecutive tasks, so each run of rows goes on from task to task.
    const int runs = op.m == 1 && shortcut_.blocks > 0 ? 2 : 1;
    const int64_t n = op.weight.n;
    const int64_t columns = columns_per_task(kStreamedTaskSize / runs, op.weight.k);
    const int64_t tasks = ceil_div(n, runs * columns), gap = tasks * columns;
    parallel_for(pool, tasks, [this, n, columns, gap](int64_t task) {
      const auto patch = [&](int64_t column) {
        const int count = larger<int64_t>(smaller(columns, n - column), 0);
        return Patch{0, column, static_cast<int>(op.m), count};
      };
      compute(patch(task * columns), patch(gap + task * columns));
    });
  }

 private:
  RoundedStretch* stretches() const { return reinterpret_cast<RoundedStretch*>(regrouped_.data); }

  // The second patch is empty, unless A has one row.
  void compute(const Patch& first, const Patch& second) const {
    alignas(kCacheLine) float sums[kMostStreamedRows * kSpan];
    memset(sums, 0, larger(first.rows, 2) * kSpan * sizeof(float));
    if (shortcut_.blocks > 0) {
      const RowRuns runs = {weight.rows(first.first_column, first.columns),
                            second.first_column - first.first_column, second.columns};
      shortcut_.stream(runs, shortcut_.cover, stretches(), sums);
    }
    complete(first, sums);
    if (second.columns > 0) complete(second, sums + kSpan);
  }

  void complete(const Patch& patch, float* sums) const {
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
