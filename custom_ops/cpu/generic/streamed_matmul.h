// A matmul with very few rows, whose speed is that of reading W from memory. A task takes some
// consecutive rows of W, and multiplies them as they arrive.
#pragma once

#include "epilogue.h"
#include "int16_rows.h"
#include "int8_rows.h"
#include "operands.h"

namespace onnxq::cpu {
namespace {

// The most weights in a task: some ten microseconds of reading.
constexpr int64_t kStreamedTaskSize = 256 << 10;

class StreamedMatMul : Operands {
 public:
  StreamedMatMul(const OnnxqQuantMatMul& given, const ThreadPool& pool) : Operands(given, pool) {
    if (shortcut_.stretches > 0) {
      shortcut_.regroup(packed.data, op.m, shortcut_.shape.pieces, stretches());
    }
  }

  void run(const ThreadPool& pool) const {
    if (suits_int16_rows(op)) return run_int16_rows(pool);
    run_tasks(pool, [this](const Patch& patch) { multiply_runs(patch); });
  }

 private:
  // A shortcut takes as many whole strips as its runs can share alike. The pool gives a thread
  // consecutive tasks, so each run goes on from task to task.
  template <class Shortcut>
  void run_tasks(const ThreadPool& pool, Shortcut shortcut) const {
    const int64_t shortcuts = ceil_div(run_length_, columns_), rest = runs_ * run_length_;
    parallel_for(pool, shortcuts + ceil_div(op.weight.n - rest, columns_), [&](int64_t task) {
      if (task < shortcuts) {
        shortcut(patch(task * columns_, run_length_));
      } else {
        multiply_strips(patch(rest + (task - shortcuts) * columns_, op.weight.n));
      }
    });
  }

  RoundedStretch* stretches() const { return reinterpret_cast<RoundedStretch*>(regrouped_.data); }

  Patch patch(int64_t first, int64_t end) const {
    return {0, first, static_cast<int>(op.m), static_cast<int>(smaller(columns_, end - first))};
  }

  template <class Sums = Ints>
  void run_int16_rows(const ThreadPool& pool) const {
    if constexpr (kFastPairs) {
      const Int16Rows<Sums> rows(op.weight, packed.data, product.packed_block_bytes);
      run_tasks(pool, [&](Patch patch) {
        alignas(kCacheLine) float sums[kMostStreamedRows * kSpan] = {};
        rows.multiply(patch.first_column, run_length_, patch.columns, sums);
        for (int i = 0; i < runs_; ++i, patch.first_column += run_length_) {
          finish_patch(op, patch, sums + i * kSpan);
        }
      });
    }
  }

  void multiply_runs(Patch patch) const {
    alignas(kCacheLine) float sums[kMostStreamedRows * kSpan] = {};
    const OnnxqWeight& w = op.weight;
    const int64_t zero_bytes = zero_bytes_per_row(w);
    const bool has_gaps = w.zeros && blocks * w.bits % 8 != 0;
    const Scratch closed_up(has_gaps ? runs_ * patch.columns * zero_bytes : 0);
    RowRun runs[runs_at_once(1)];
    for (int i = 0; i < runs_; ++i) {
      const int64_t row = patch.first_column + i * run_length_;
      runs[i] = {w.codes + row * shortcut_.shape.pieces * kPieceBytes,
                 static_cast<const uint8_t*>(w.scales) + row * blocks * shortcut_.shape.scale_bytes,
                 w.zeros ? w.zeros + row * zero_bytes : nullptr, sums + i * kSpan};
      prefetch_patch(op, {0, row, patch.rows, patch.columns});
      if (has_gaps) {
        uint8_t* copy = closed_up.data + i * patch.columns * zero_bytes;
        close_up_zeros(runs[i].zeros, patch.columns, zero_bytes, copy);
        runs[i].zeros = copy;
      }
    }
    shortcut_.stream(runs, patch.columns, shortcut_.shape, stretches());
    for (int i = 0; i < runs_; ++i, patch.first_column += run_length_) {
      finish_patch(op, patch, runs[i].sums);
    }
  }

  void multiply_strips(const Patch& patch) const {
    alignas(kCacheLine) float sums[kMostStreamedRows * kSpan];
    memset(sums, 0, patch.rows * kSpan * sizeof(float));
    for (int column = 0; column < patch.columns; column += kLanes) {
      multiply_strip(patch.first_column + column, sums + column);
    }
    finish_patch(op, patch, sums);
  }

  void multiply_strip(int64_t column, float* sums) const {
    Affine affines[kMostChunkBlocks];
    PaddedStrip padded;
    for (int64_t block = 0; block < blocks; block += chunk_blocks) {
      const int count = blocks_in_chunk(block);
      weight.read_affines(column, block, count, affines, padded);
      const StripChunk chunk = {weight.widened_codes(column, block, count, padded), affines, count,
                                block_size};
      const uintptr_t ahead = weight.look_ahead(column, kLanes, block, count);
      product.stream[op.m - 1](chunk, tile_at(0, block), ahead, sums);
    }
  }

  const RowProduct shortcut_ = row_product(op);
  const bool has_runs_ = shortcut_.stretches > 0 || suits_int16_rows(op);
  const int runs_ = has_runs_ ? runs_at_once(op.m) : 1;
  const int64_t run_length_ = has_runs_ ? op.weight.n / (runs_ * kLanes) * kLanes : 0;
  const int64_t columns_ = columns_per_task(kStreamedTaskSize / runs_, op.weight.k);
  const Scratch regrouped_{op.m * shortcut_.stretches * sizeof(RoundedStretch)};
};

}  // namespace
}  // namespace onnxq::cpu
