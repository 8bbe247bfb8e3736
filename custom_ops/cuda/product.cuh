// What the matmul kernels share. A "token" is a row of A, and a "feature" a row of W.
#pragma once

#include "weight.cuh"

namespace onnxq::cuda {

// K is split between blocks at multiples of this, which every kernel's step along K divides.
constexpr int kSplitGrain = 256;

// A block's tile of the output, and its share of K.
struct Tiling {
  int features, tokens;
  int splits = 1;
  int warps = 0;  // for kernels whose block size varies
};

// The kernels' parameter.
struct Product {
  Weight weight;
  OnnxqMatMul op;
  uint32_t feature_tiles;
  int64_t split_length;
  // With K split, kernels leave their sums here, as [split, token, partial_stride]. Else null.
  float* partials;
  int64_t partial_stride;
  int splits;
  bool aligned_tokens;  // each row of A is whole runs, aligned to 16 bytes
  bool aligned_quads;   // any four features from a multiple of four go to one aligned address
};

// blockIdx.x counts the tiles, with features fastest: blocks that run together then share rows of
// A, which are larger than rows of W. blockIdx.y counts the splits of K.
struct Tile {
  int64_t feature, token, k_begin, k_end;
};

__device__ __forceinline__ Tile locate_tile(const Product& product, int features, int tokens) {
  const int64_t k_begin = blockIdx.y * product.split_length;
  return {int64_t{blockIdx.x % product.feature_tiles} * features,
          int64_t{blockIdx.x / product.feature_tiles} * tokens, k_begin,
          lesser(k_begin + product.split_length, product.weight.k)};
}

inline int64_t count_tiles(const OnnxqMatMul& op, int features, int tokens) {
  return ceil_div(op.weight.n, features) * ceil_div(op.m, tokens);
}

// As many splits as bring `tiles` up to `wanted` blocks, of at least `shortest` each. A split costs
// a second launch and a round trip of the sums through L2, so it is for starved grids only.
int count_splits(int64_t k, int64_t tiles, int64_t wanted, int64_t shortest);

Geometry tile_geometry(const Product& product, const Tiling& tiling, int threads, int shared_bytes);

// One way to compute a product.
struct Method {
  Tiling (*plan)(const OnnxqMatMul& op, const Card& card);
  void (*launch)(const Product& product, const Tiling& tiling, void* stream);
};

Method general_gemv();
Method general_gemm();
Method tensor_gemv();
Method tensor_gemm();

}  // namespace onnxq::cuda
