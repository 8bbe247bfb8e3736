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
    if (shortcut_.stretches > 0) {
      shortcut_.regroup(packed.data, op.m, shortcut_.shape.pieces, stretches());
    }
  }

  // A shortcut takes as many whole strips as its runs can share alike. The pool gives a thread
  // consecutive tasks, so each run goes on from task to task.
  void run(const ThreadPool& pool) const {
    const int64_t shortcuts = ceil_div(run_length_, columns_), rest = runs_ * run_length_;
    parallel_for(pool, shortcuts + ceil_div(op.weight.n - rest, columns_), [&](int64_t task) {
      if (task < shortcuts) {
        multiply_runs(patch(task * columns_, run_length_));
      } else {
        multiply_strips(patch(rest + (task - shortcuts) * columns_, op.weight.n));
      }
    });
  }

 private:
  RoundedStretch* stretches() const { return reinterpret_cast<RoundedStretch*>(regrouped_.data); }

  Patch patch(int64_t first, int64_t end) const {
    return {0, first, static_cast<int>(op.m), static_cast<int>(smaller(columns_, end - first))};
  }

  void multiply_runs(Patch patch) const {
    alignas(kCacheLine) float sums[kMostStreamedRows * kSpan] = {};
    const OnnxqWeight& w = op.weight;
    const bool copies_zeros = w.zeros && (is_widened(w.bits) || blocks * w.bits % 8 != 0);
    const int64_t copy_bytes = copies_zeros ? patch.columns * blocks + sizeof(Words) : 0;
    const Scratch copies(runs_ * copy_bytes);
    RowRun runs[runs_at_once(1)];
    for (int i = 0; i < runs_; ++i) {
      const int64_t row = patch.first_column + i * run_length_;
      runs[i] = {w.codes + row * code_bytes_per_row(w),
                 static_cast<const uint8_t*>(w.scales) + row * blocks * shortcut_.shape.scale_bytes,
                 w.zeros ? w.zeros + row * zero_bytes_per_row(w) : nullptr, sums + i * kSpan};
      prefetch_patch(op, {0, row, patch.rows, patch.columns});
      if (copies_zeros) {
        copy_zeros(runs[i].zeros, patch.columns, copies.data + i * copy_bytes);
        runs[i].zeros = copies.data + i * copy_bytes;
      }
    }
    shortcut_.stream(runs, patch.columns, shortcut_.shape, stretches());
    for (int i = 0; i < runs_; ++i, patch.first_column += run_length_) {
      finish_patch(op, patch, runs[i].sums);
    }
  }

  // Some rows' zeros as a run reads them: without gaps, and as bytes if their width is widened.
  // The run then prefetches its copy, so the next task's zeros are prefetched here.
  void copy_zeros(const uint8_t* zeros, int rows, uint8_t* out) const {
    const OnnxqWeight& w = op.weight;
    const int64_t bytes = zero_bytes_per_row(w);
    prefetch<kSecondLevel>(address_of(zeros) + rows * bytes, rows * bytes);
    if (!is_widened(w.bits)) return close_up_zeros(zeros, rows, bytes, out);
    with_any_code_width(w.bits, [&](auto width) {
      constexpr int kBits = decltype(width)::kBits;
      const PackedRows packed = {zeros, bytes, w.zeros + w.n * bytes, rows};
      if constexpr (is_widened(kBits)) widen_rows<kBits, 8>(packed, blocks, out, blocks);
    });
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
  const bool has_runs_ = shortcut_.stretches > 0;
  // Below 4 bits, a piece's load reaches past it, so the last row is left to the strips.
  const int64_t run_rows_ = op.weight.n - (op.weight.bits < 4);
  const int runs_ = has_runs_ ? runs_at_once(op.m) : 1;
  // The runs cover the same rows of W for every M, so that a row of A always gets the same bits.
  static constexpr int64_t kRunUnit = runs_at_once(1) * kLanes;
  const int64_t run_length_ = has_runs_ ? run_rows_ / kRunUnit * kRunUnit / runs_ : 0;
  const int64_t columns_ = columns_per_task(kStreamedTaskSize / runs_, op.weight.k);
  const Scratch regrouped_{op.m * shortcut_.stretches * sizeof(RoundedStretch)};
};

}  // namespace
}  // namespace onnxq::cpu
