// What the matmul kernels share. A "token" is a row of A, and a "feature" a row of W.
#pragma once

#include <vector>

#include "weight.cuh"

namespace onnxq::cuda {

// K is split between blocks at multiples of this, which every kernel's step along K divides.
constexpr int kSplitGrain = 256;

// A block's tile of the output, and its share of K.
struct Tiling {
  int features, tokens;
  int splits = 1;
  // For the kernels in which they vary.
  int warps = 0, stages = 0, token_stages = 0;
};

// A' = norm(A) * gain + shift.
struct Prologue {
  const float *gain, *shift;
  OnnxqNorm norm;
  float epsilon;
};

inline Prologue prologue_of(const OnnxqQuantMatMul& op) {
  return {op.gain, op.shift, op.norm, op.epsilon};
}

// Whether these are all whole runs, aligned to 16 bytes.
inline bool has_aligned_rows(const OnnxqMatMul& op, const Prologue& prologue) {
  return op.weight.k % kRun == 0 && is_aligned(op.a, kChunkBytes) &&
         is_aligned(prologue.gain, kChunkBytes) && is_aligned(prologue.shift, kChunkBytes);
}

// The kernels' parameter.
struct Product {
  Weight weight;
  OnnxqMatMul op;
  // Where A was staged, op.a is the copy, with no prologue left and perhaps a scale for each token.
  OnnxqType a_type = op.type;
  Prologue prologue = {};
  const float* token_scales = nullptr;
  bool constant_weight = false;  // so it may be read before the previous kernel has ended
  uint32_t feature_tiles = 0;
  int64_t split_length = 0;
  // With K split, kernels leave their sums here, as [split, token, partial_stride]. Else null.
  float* partials = nullptr;
  int64_t partial_stride = 0;
  int splits = 1;
  bool aligned_tokens = false;  // each row of A is whole runs, aligned to 16 bytes
  bool aligned_quads =
      false;  // any four features from a multiple of four go to one aligned address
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

// Every kernel lets the next one start, and then requests weights. It must wait before that unless
// they are constant, and in any case before it reads A.
__device__ __forceinline__ void wait_unless_weight_is_constant(const Product& product) {
  if (!product.constant_weight) ptx::wait_for_previous_kernel();
}

inline int64_t count_tiles(const OnnxqMatMul& op, int features, int tokens) {
  return ceil_div(op.weight.n, features) * ceil_div(op.m, tokens);
}

// As many splits as bring `tiles` up to `wanted` blocks, of at least `shortest` each. A split costs
// a second launch and a round trip of the sums through L2, so it is for starved grids only.
int count_splits(int64_t k, int64_t tiles, int64_t wanted, int64_t shortest);

Geometry tile_geometry(const Product& product, const Tiling& tiling, int threads, int shared_bytes);

// Which A a kernel can read. Any other is staged for it first.
enum class Reads { kAnyTypeWithPrologue, kAnyType, kHalves, kFloat16 };

// One way to compute a product.
struct Method {
  const char* name;
  Reads reads;
  Tiling (*plan)(const OnnxqMatMul& op, const Card& card);
  void (*launch)(const Product& product, const Tiling& tiling, void* stream);
  // Other tilings that would work, to be timed beside the plan.
  std::vector<Tiling> (*alternatives)(const OnnxqMatMul& op, const Card& card) = nullptr;
  bool adds_own_splits = false;
};

Method general_gemv();
Method general_gemm();
Method tensor_gemv();
Method tensor_gemm();
Method folded_gemv();
Method row_gemv();
Method hopper_gemm();

// Each of these takes only some of the products that suit tensor cores.
bool suits_folded_gemv(const OnnxqMatMul& op);
bool suits_row_gemv(const OnnxqQuantMatMul& op, const Card& card);
bool suits_hopper_gemm(const OnnxqMatMul& op, const Card& card);

// Writes A' as float32; or as float16, divided by a power of two for each token.
void stage_tokens(const Product& product, OnnxqType type, void* staged, float* scales,
                  void* stream);

}  // namespace onnxq::cuda
