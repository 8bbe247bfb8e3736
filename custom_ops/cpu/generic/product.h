// What the matmul needs from a way of multiplying: int8_product.h or float_product.h.
//
// A is first packed into tiles of a few rows. Then, with very few rows, `stream` multiplies a strip
// of W straight from memory. With more, `unpack` spreads a few strips into a panel that stays in
// the first-level cache, and `multiply` runs each tile of A against it.
#pragma once

#include "strips.h"

namespace onnxq::cpu {
namespace {

constexpr int kMostStreamedRows = 4;
constexpr int kMostTileRows = 6;
constexpr int kPanelBytes = 16384;
// The most columns in a task, and the row stride of its sums.
constexpr int kSpan = 64;

// Where to prefetch W while multiplying, and how far to move on for each block.
struct Lookahead {
  uintptr_t address;
  int64_t bytes_per_block;
};

struct Panel {
  const void* weights;
  const Affine* affines;  // [strip][kMostChunkBlocks]
  const float* energies;  // [block]; see checks_sums
  int blocks, block_size;
};

// Each adds into sums[row * kSpan + column]. `tile` points at the first block to multiply.
using Stream = void (*)(const StripChunk& chunk, const void* tile, uintptr_t ahead, float* sums);
using Multiply = void (*)(const Panel& panel, const void* tile, Lookahead ahead, float* sums);

struct Product {
  int tile_rows;
  int panel_strips;
  int panel_depth;         // elements of K
  int packed_block_bytes;  // of one row of A
  bool takes_any_width;    // or else widened codes
  // Packs whole blocks of A as row `row` of a tile that has `rows` rows.
  void (*pack)(const float* values, int blocks, int block_size, int row, int rows, void* tile);
  void (*unpack)(const StripChunk& chunk, int strip, void* panel, float* energies);
  // Entry i takes a tile of i + 1 rows.
  Stream stream[kMostStreamedRows];
  Multiply multiply[kMostTileRows];
};

template <class Kernels>
constexpr Product product_of(int packed_block_bytes) {
  // Tiles taller than kRows never occur, so those entries just repeat the tallest.
  constexpr int kRows = Kernels::kRows;
  static_assert(kMostStreamedRows <= kRows && kRows <= kMostTileRows);
  return {kRows,
          Kernels::kStrips,
          Kernels::kDepth,
          packed_block_bytes,
          Kernels::kTakesAnyWidth,
          Kernels::pack,
          Kernels::unpack,
          {Kernels::template stream<1>, Kernels::template stream<2>, Kernels::template stream<3>,
           Kernels::template stream<4>},
          {Kernels::template multiply<1>, Kernels::template multiply<2>,
           Kernels::template multiply<3>, Kernels::template multiply<4>,
           Kernels::template multiply<smaller(5, kRows)>, Kernels::template multiply<kRows>}};
}

}  // namespace
}  // namespace onnxq::cpu
