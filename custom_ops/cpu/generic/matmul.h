// Int4MatMul and Int8MatMul: packs A, cuts the output into patches and runs a task for each.
//
// The cut depends only on the shapes, and K is never shared between tasks, so the result does not
// depend on the threads. Tasks are short, so a pool that hands them out on demand keeps many or
// uneven cores busy; neighbouring tasks read neighbouring rows of W.
#pragma once

#include "epilogue.h"
#include "float_product.h"
#include "int8_product.h"

namespace onnxq::cpu {
namespace {

// A patch has enough rows to repay unpacking W, and otherwise few enough for its share of the
// packed A to stay in the second-level cache.
constexpr int kMostPatchRows = 132, kFewestPatchRows = 60;
constexpr int64_t kPatchActivationBytes = 256 << 10;
// Multiply-adds in a task: from a microsecond or two of streaming to some tens of multiplying.
constexpr int64_t kStreamedTaskSize = 64 << 10, kPanelTaskSize = 4 << 20;
// Elements of A that a packing task takes.
constexpr int64_t kPackTaskSize = 8 << 10;

Product choose_product(const OnnxqMatMul& op) {
  const int block_size = op.weight.block_size;
  if (op.compute == ONNXQ_COMPUTE_FLOAT) {
    return op.weight.bits == 4 ? float_product<4>(block_size) : float_product<8>(block_size);
  }
  return op.weight.bits == 4 ? int8_product<4>(block_size) : int8_product<8>(block_size);
}

class MatMul {
 public:
  explicit MatMul(const OnnxqMatMul& op)
      : op_(op),
        product_(choose_product(op)),
        weight_(op.weight),
        block_size_(op.weight.block_size),
        blocks_(blocks_per_row(op.weight)),
        chunk_blocks_(kChunk / block_size_),
        packed_row_bytes_(blocks_ * product_.packed_block_bytes),
        packed_(op.m * packed_row_bytes_) {}

  void run(const ThreadPool& pool) const {
    const int64_t m = op_.m, n = op_.weight.n, k = op_.weight.k;
    const int64_t pack_rows = round_up(ceil_div(kPackTaskSize, k), product_.tile_rows);
    parallel_for(pool, ceil_div(m, pack_rows), [&](int64_t task) {
      for (int64_t row = task * pack_rows; row < smaller(m, (task + 1) * pack_rows); ++row) {
        pack_row(row);
      }
    });

    const int64_t rows = patch_rows(), columns = patch_columns(rows);
    const int64_t across = ceil_div(n, columns);
    parallel_for(pool, ceil_div(m, rows) * across, [&](int64_t task) {
      const int64_t row = task / across * rows, column = task % across * columns;
      compute({row, column, static_cast<int>(smaller(rows, m - row)),
               static_cast<int>(smaller(columns, n - column))});
    });
  }

 private:
  bool streams() const { return op_.m <= kMostStreamedRows; }

  int64_t patch_rows() const {
    const int64_t fitting =
        larger<int64_t>(kPatchActivationBytes / packed_row_bytes_, kFewestPatchRows);
    const int64_t patches = ceil_div(op_.m, smaller<int64_t>(fitting, kMostPatchRows));
    return smaller(op_.m, round_up(ceil_div(op_.m, patches), product_.tile_rows));
  }

  // A multiple of a panel's width and of a cache line of output.
  int64_t patch_columns(int64_t rows) const {
    const int64_t size = streams() ? kStreamedTaskSize : kPanelTaskSize / rows;
    int64_t columns = kSpan;
    const int64_t fewest = larger(kTileVectors * kLanes, 16);
    while (columns > fewest && columns * op_.weight.k > size) columns /= 2;
    return columns;
  }

  // The tile that starts at `first_row` is [block][row], without gaps even if it is short.
  int tile_height(int64_t first_row) const {
    return smaller<int64_t>(product_.tile_rows, op_.m - first_row);
  }

  uint8_t* tile_at(int64_t first_row, int64_t block) const {
    return packed_.data + first_row * packed_row_bytes_ +
           block * tile_height(first_row) * product_.packed_block_bytes;
  }

  int blocks_in_chunk(int64_t first_block) const {
    return smaller<int64_t>(chunk_blocks_, blocks_ - first_block);
  }

  void pack_row(int64_t row) const {
    const int64_t k = op_.weight.k, row_in_tile = row % product_.tile_rows;
    float buffer[kChunk];
    for (int64_t block = 0; block < blocks_; block += chunk_blocks_) {
      const int blocks = blocks_in_chunk(block);
      const int64_t first = block * block_size_, padded = blocks * block_size_;
      const int64_t count = smaller(padded, k - first);
      const float* values = buffer;
      if (count == padded) {
        values = view_floats(op_.a, op_.type, row * k + first, count, buffer);
      } else {
        read_floats(op_.a, op_.type, row * k + first, count, buffer);
        memset(buffer + count, 0, (padded - count) * sizeof(float));
      }
      product_.pack(values, blocks, block_size_, row_in_tile, tile_height(row - row_in_tile),
                    tile_at(row - row_in_tile, block));
    }
  }

  void compute(const Patch& patch) const {
    alignas(kCacheLine) float sums[kMostPatchRows * kSpan];
    memset(sums, 0, patch.rows * kSpan * sizeof(float));
    const int width = streams() ? kLanes : product_.panel_strips * kLanes;
    for (int column = 0; column < patch.columns; column += width) {
      if (streams()) {
        stream_strip(patch.first_column + column, sums + column);
      } else {
        multiply_strips(patch, patch.first_column + column, sums + column);
      }
    }
    finish_patch(op_, patch, sums);
  }

  void stream_strip(int64_t column, float* sums) const {
    Affine affines[kMostChunkBlocks];
    PaddedStrip padded;
    for (int64_t block = 0; block < blocks_; block += chunk_blocks_) {
      const int blocks = blocks_in_chunk(block);
      const uintptr_t ahead = weight_.look_ahead(column, kLanes, block, blocks);
      weight_.read_affines(column, block, blocks, affines, padded);
      const StripChunk chunk = {weight_.codes(column, block, blocks, padded), affines, blocks,
                                block_size_};
      product_.stream[op_.m - 1](chunk, tile_at(0, block), ahead, sums);
    }
  }

  void multiply_strips(const Patch& patch, int64_t column, float* sums) const {
    alignas(kCacheLine) uint8_t weights[kPanelBytes];
    Affine affines[kTileVectors * kMostChunkBlocks];
    PaddedStrip padded;
    const int strips = product_.panel_strips, depth = product_.panel_depth / block_size_;
    for (int64_t chunk = 0; chunk < blocks_; chunk += chunk_blocks_) {
      const int chunk_blocks = blocks_in_chunk(chunk);
      for (int s = 0; s < strips; ++s) {
        weight_.read_affines(column + s * kLanes, chunk, chunk_blocks,
                             affines + s * kMostChunkBlocks, padded);
      }
      for (int done = 0; done < chunk_blocks; done += depth) {
        const Panel panel = {weights, affines + done, smaller(depth, chunk_blocks - done),
                             block_size_};
        for (int s = 0; s < strips; ++s) {
          const Strip codes =
              weight_.codes(column + s * kLanes, chunk + done, panel.blocks, padded);
          product_.unpack({codes, panel.affines + s * kMostChunkBlocks, panel.blocks, block_size_},
                          s, weights);
        }
        multiply_panel(patch, panel, column, chunk + done, sums);
      }
    }
  }

  void multiply_panel(const Patch& patch, const Panel& panel, int64_t column, int64_t block,
                      float* sums) const {
    const int width = product_.panel_strips * kLanes;
    const int tiles = (patch.rows + product_.tile_rows - 1) / product_.tile_rows;
    Lookahead ahead = {weight_.look_ahead(column, width, block, panel.blocks),
                       (width * weight_.block_bytes() + tiles - 1) / tiles};
    for (int row = 0; row < patch.rows; row += product_.tile_rows) {
      const int64_t first_row = patch.first_row + row;
      product_.multiply[tile_height(first_row) - 1](panel, tile_at(first_row, block), ahead,
                                                    sums + row * kSpan);
      ahead.address += ahead.bytes_per_block * panel.blocks;
    }
  }

  const OnnxqMatMul op_;
  const Product product_;
  const WeightReader weight_;
  const int block_size_;
  const int64_t blocks_;
  const int chunk_blocks_;
  const int64_t packed_row_bytes_;
  const Scratch packed_;
};

void run_matmul(const OnnxqMatMul& op, const ThreadPool& pool) {
  if (op.m > 0) MatMul(op).run(pool);
}

}  // namespace
}  // namespace onnxq::cpu
