// A matmul with more rows, whose speed is that of the multipliers. A task computes one patch of
// the output: it unpacks its rows of W a panel at a time, and runs its tiles of A against each.
#pragma once

#include "epilogue.h"
#include "operands.h"

namespace onnxq::cpu {
namespace {

// A patch has enough rows to repay unpacking W, and otherwise few enough for its share of the
// packed A to stay in the second-level cache. The most is a multiple of a full tile's height.
constexpr int64_t kMostPatchRows = 132, kFewestPatchRows = 66;
constexpr int64_t kPatchActivationBytes = 256 << 10;
// Multiply-adds in a task: some tens of microseconds.
constexpr int64_t kPanelTaskSize = 4 << 20;

class PanelMatMul : Operands {
 public:
  using Operands::Operands;

  void run(const ThreadPool& pool) const {
    const int64_t m = op.m, rows = patch_rows();
    const ColumnTasks across(op.weight.n, columns_per_task(kPanelTaskSize / rows, op.weight.k),
                             product.panel_strips * kLanes);
    parallel_for(pool, ceil_div(m, rows) * across.count(), [=](int64_t task) {
      const int64_t row = task / across.count() * rows, part = task % across.count();
      const int height = smaller(rows, m - row);
      compute({row, across.first(part), height, across.width(part)});
    });
  }

 private:
  int64_t patch_rows() const {
    const int64_t fitting = larger(kPatchActivationBytes / packed_row_bytes, kFewestPatchRows);
    const int64_t patches = ceil_div(op.m, smaller(fitting, kMostPatchRows));
    return smaller(op.m, round_up(ceil_div(op.m, patches), product.tile_rows));
  }

  void compute(const Patch& patch) const {
    alignas(kCacheLine) float sums[(kMostPatchRows + kMostTileRows) * kSpan];
    for (int column = 0; column < patch.columns; column += product.panel_strips * kLanes) {
      multiply_strips(patch, patch.first_column + column, finish_tile_ ? sums : sums + column);
    }
    if (!finish_tile_) finish_patch(op, patch, sums);
  }

  void multiply_strips(const Patch& patch, int64_t column, float* sums) const {
    alignas(kCacheLine) uint8_t weights[kPanelBytes];
    Affine affines[kTileVectors * kMostChunkBlocks];
    float energies[kMostChunkBlocks];
    PaddedStrip padded;
    const int strips = product.panel_strips, depth = product.panel_depth / block_size;
    for (int64_t chunk = 0; chunk < blocks; chunk += chunk_blocks) {
      const int count = blocks_in_chunk(chunk);
      for (int s = 0; s < strips; ++s) {
        weight.read_affines(column + s * kLanes, chunk, count, affines + s * kMostChunkBlocks,
                            padded);
      }
      for (int done = 0; done < count; done += depth) {
        const Panel panel = {weights, affines + done, energies, smaller(depth, count - done),
                             block_size};
        for (int s = 0; s < strips; ++s) {
          const Strip codes = codes_of(column + s * kLanes, chunk + done, panel.blocks, padded);
          product.unpack({codes, panel.affines + s * kMostChunkBlocks, panel.blocks, block_size}, s,
                         weights, energies);
        }
        multiply_panel(patch, panel, column, chunk + done, sums);
      }
    }
  }

  ONNXQ_INLINE void clear_tile(float* sums) const {
    ONNXQ_UNROLL
    for (int strip = 0; strip < kTileVectors; ++strip) {
      if (strip == product.panel_strips) break;
      ONNXQ_UNROLL
      for (int row = 0; row < kMostTileRows; ++row)
        store(sums + row * kSpan + strip * kLanes, Floats{});
    }
  }

  void multiply_panel(const Patch& patch, const Panel& panel, int64_t column, int64_t block,
                      float* sums) const {
    const int width = product.panel_strips * kLanes;
    const bool is_last = block + panel.blocks == blocks;
    const int tiles = (patch.rows + product.tile_rows - 1) / product.tile_rows;
    Lookahead ahead = {weight.look_ahead(column, width, block, panel.blocks),
                       (width * weight.block_bytes() + tiles - 1) / tiles};
    for (int row = 0; row < patch.rows; row += product.tile_rows) {
      const int64_t first_row = patch.first_row + row;
      const int height = tile_height(first_row);
      float* tile_sums = sums + row * kSpan;
      if (block == 0) clear_tile(tile_sums);
      const Patch tile = {first_row, column, height, width};
      if (is_last) prefetch_patch(op, tile);
      product.multiply[height - 1](panel, tile_at(first_row, block), ahead, tile_sums);
      if (is_last && finish_tile_) finish_tile_(op, tile, tile_sums);
      ahead.address += ahead.bytes_per_block * panel.blocks;
    }
  }

  const FinishTile finish_tile_ = tile_finisher(op, product.panel_strips* kLanes);
};

}  // namespace
}  // namespace onnxq::cpu
