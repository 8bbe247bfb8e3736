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
    if (has_runs_) shortcut_.lay_out(op.weight, packed.data, layout_);
  }

  // A shortcut takes as many whole strips as its runs can share alike. The pool gives a thread
  // consecutive tasks, so each run goes on from task to task.
  void run(const ThreadPool& pool) const {
    const int64_t rest = runs_ * run_length_;
    const ColumnTasks shortcuts(run_length_, columns_, kLanes);
    const ColumnTasks strips(op.weight.n - rest, columns_, kLanes);
    parallel_for(pool, shortcuts.count() + strips.count(), [&](int64_t task) {
      const int rows = op.m;
      if (task < shortcuts.count()) {
        multiply_runs({0, shortcuts.first(task), rows, shortcuts.width(task)});
      } else {
        task -= shortcuts.count();
        multiply_strips({0, rest + strips.first(task), rows, strips.width(task)});
      }
    });
  }

 private:
  void multiply_runs(Patch patch) const {
    alignas(kCacheLine) float sums[kMostStreamedRows * kSpan] = {};
    const OnnxqWeight& w = op.weight;
    const int scale_bytes = type_bytes(w.scale_type);
    RowRun runs[runs_at_once(1)];
    for (int i = 0; i < runs_; ++i) {
      const int64_t row = patch.first_column + i * run_length_;
      runs[i] = {w.codes + row * code_bytes_per_row(w),
                 static_cast<const uint8_t*>(w.scales) + row * blocks * scale_bytes,
                 w.zeros ? w.zeros + row * zero_bytes_per_row(w) : nullptr, sums + i * kSpan};
      prefetch_patch(op, {0, row, patch.rows, patch.columns});
    }
    // A load of the last zeros would reach past them, so the last task reads a copy.
    const uint8_t*& last_zeros = runs[runs_ - 1].zeros;
    const int64_t zero_bytes = patch.columns * zero_bytes_per_row(w);
    const bool is_near_end =
        w.zeros && w.zeros + w.n * zero_bytes_per_row(w) - last_zeros < zero_bytes + kQuarterBytes;
    const int64_t term_bytes = (runs_ * op.m * blocks + 1) * sizeof(Floats);
    const Scratch memory(term_bytes + (is_near_end ? zero_bytes + kQuarterBytes : 0));
    if (is_near_end) {
      memcpy(memory.data + term_bytes, last_zeros, zero_bytes);
      last_zeros = memory.data + term_bytes;
    }
    shortcut_.stream(runs, patch.columns, scale_bytes, layout_,
                     reinterpret_cast<float*>(memory.data));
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
      const StripChunk chunk = {codes_of(column, block, count, padded), affines, count, block_size};
      const uintptr_t ahead = weight.look_ahead(column, kLanes, block, count);
      product.stream[op.m - 1](chunk, tile_at(0, block), ahead, sums);
    }
  }

  const RowProduct shortcut_ = row_product(op);
  const bool has_runs_ = shortcut_.block_pieces > 0;
  // Below 4 bits, a piece's load reaches past it, so the last row is left to the strips.
  const int64_t run_rows_ = op.weight.n - (op.weight.bits < 4);
  const int runs_ = has_runs_ ? runs_at_once(op.m) : 1;
  const int64_t run_length_ = has_runs_ ? run_rows_ / runs_ / kLanes * kLanes : 0;
  const int64_t columns_ = columns_per_task(kStreamedTaskSize / runs_, op.weight.k);
  const RowLayout layout_{op.m, blocks, shortcut_.block_pieces};
};

}  // namespace
}  // namespace onnxq::cpu
