// What the matmul kernels share. A "token" is a row of A, and a "feature" a row of W.
// The prologue makes A' = norm(A) * gain + shift.
#pragma once

#include <optional>
#include <vector>

#include "kernels.h"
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

// Whether A, the gain and the shift are all whole runs, aligned to 16 bytes.
inline bool has_aligned_rows(const OnnxqQuantMatMul& op) {
  return op.weight.k % kRun == 0 && is_aligned(op.a, kChunkBytes) &&
         is_aligned(op.gain, kChunkBytes) && is_aligned(op.shift, kChunkBytes);
}

// A tile's worth of the tokens that go to one expert, which lie side by side. It may be empty.
struct alignas(16) Group {
  int32_t expert, first, count;
};

// For ExpertMatMul, where a token is one choice of an expert, and a tile has one expert's alone.
struct Routing {
  const int64_t* chosen;  // for each token as it was given; null in a plain product
  int64_t experts;
  uint32_t token_tiles;
  const Group* groups;       // one for each of those. Without them, each token has its own.
  int32_t tokens_a_row = 1;  // that share a row of A
};

// The kernels' parameter.
struct Product {
  Weight weight;
  OnnxqQuantMatMul op;
  // Where A was staged, op.a is the copy, with no prologue left and perhaps a scale for each token.
  OnnxqType a_type = op.type;
  OnnxqGate nonlinearity = op.gate != ONNXQ_GATE_NONE ? op.gate : op.activation;
  Routing routing = {};
  const float* token_scales = nullptr;
  uint32_t feature_tiles = 0;
  int64_t split_length = 0;
  // With K split or with experts, kernels leave their sums here, as [split, token, partial_stride].
  float* partials = nullptr;
  int64_t partial_stride = 0;
  int splits = 1;
  bool aligned_tokens = false;  // each row of A is whole runs, aligned to 16 bytes
  // Any four features from a multiple of four go to one aligned address.
  bool aligned_quads = false;
};

// blockIdx.x counts the tiles, with features fastest: blocks that run together then share rows of
// A, which are larger than rows of W. blockIdx.y counts the splits of K.
struct Tile {
  int64_t feature, token, k_begin, k_end;
  int tokens;         // that exist; an expert's tile may have none
  int64_t row_of_a;   // of the first
  int64_t first_row;  // of the expert's weight

  // Tokens past the end repeat the last.
  __device__ __forceinline__ int64_t row_for(int index) const {
    return row_of_a + lesser(index, tokens - 1);
  }
};

__device__ __forceinline__ bool is_expert(const Routing& routing, int64_t expert) {
  return expert >= 0 && expert < routing.experts;
}

__device__ __forceinline__ Group find_group(const Routing& routing, uint32_t token_tile) {
  if (routing.groups) return ptx::load<Group>(routing.groups + token_tile);
  const int64_t expert = ptx::load<int64_t>(routing.chosen + token_tile);
  return {static_cast<int32_t>(expert), static_cast<int32_t>(token_tile),
          is_expert(routing, expert)};
}

__device__ __forceinline__ Tile locate_tile(const Product& product, int features, int tokens) {
  const uint32_t token_tile = blockIdx.x / product.feature_tiles;
  const int64_t feature = int64_t{blockIdx.x % product.feature_tiles} * features;
  const int64_t k_begin = blockIdx.y * product.split_length;
  const int64_t k_end = lesser(k_begin + product.split_length, product.weight.k);
  const Routing& routing = product.routing;
  if (!routing.chosen) {
    const int64_t token = int64_t{token_tile} * tokens;
    const int count = static_cast<int>(lesser<int64_t>(product.op.m - token, tokens));
    return {feature, token, k_begin, k_end, count, token, 0};
  }
  ptx::wait_for_previous_kernel();
  const Group group = find_group(routing, token_tile);
  return {feature,
          group.first,
          k_begin,
          k_end,
          group.count,
          group.first / routing.tokens_a_row,
          group.expert * product.weight.n};
}

// Every kernel lets the next one start, and then requests weights. It must wait before that unless
// they are constant, and in any case before it reads A.
__device__ __forceinline__ void wait_unless_weight_is_constant(const Product& product) {
  if (!product.op.constant_weight) ptx::wait_for_previous_kernel();
}

inline int64_t count_tiles(const OnnxqQuantMatMul& op, int features, int tokens) {
  return ceil_div(op.weight.n, features) * ceil_div(op.m, tokens);
}

// As many splits as bring `tiles` up to `wanted` blocks, of at least `shortest` each. A split costs
// a second launch and a round trip of the sums through L2, so it is for starved grids only.
int count_splits(int64_t k, int64_t tiles, int64_t wanted, int64_t shortest);

Geometry tile_geometry(const Product& product, const Tiling& tiling, int threads, int shared_bytes);

// Which A a kernel can read. Any other is staged for it first.
enum class Reads { kAnyTypeWithPrologue, kAnyType, kHalves, kFloat16 };

inline OnnxqType copy_type(Reads reads) {
  return reads == Reads::kAnyType ? ONNXQ_FLOAT32 : ONNXQ_FLOAT16;
}

// One way to compute a product.
struct Method {
  const char* name;
  Reads reads;
  Tiling (*plan)(const OnnxqQuantMatMul& op, const Card& card);
  void (*launch)(const Product& product, const Tiling& tiling, void* stream);
  // Other tilings that would work, to be timed beside the plan.
  std::vector<Tiling> (*alternatives)(const OnnxqQuantMatMul& op, const Card& card) = nullptr;
  bool adds_own_splits = false;
};

Method general_gemv();
Method general_gemm();
Method tensor_gemv();
Method tensor_gemm();
Method folded_gemv();
Method row_gemv();
Method hopper_gemm();

bool suits_tensor_cores(const OnnxqQuantMatMul& op, const Card& card);
Method general_method(const OnnxqQuantMatMul& op);

// Each of these takes only some of the products that suit tensor cores.
bool suits_folded_gemv(const OnnxqQuantMatMul& op);
bool suits_row_gemv(const OnnxqQuantMatMul& op, const Card& card);
bool suits_hopper_gemm(const OnnxqQuantMatMul& op, const Card& card);

// Whether a kernel can read A where it lies, given that there is no prologue.
bool reads_in_place(const OnnxqQuantMatMul& op, Reads reads);

// A product's parts of the workspace, as offsets. The staged tokens come first.
struct Workspace {
  std::optional<OnnxqType> staged;
  size_t token_scales, partials, end;

  // `sums` is how many partial sums each output has there.
  Workspace(const OnnxqQuantMatMul& op, std::optional<OnnxqType> staged, int sums);
};

// Still with A as it was given.
Product prepare_product(const OnnxqQuantMatMul& op, const Tiling& tiling, const Workspace& layout,
                        void* workspace);

// What else the staging of A does.
struct StagingExtras {
  void* normed;           // receives A' as T, unless it is null
  const int32_t* places;  // of each token in the copy; null keeps their order
};

// Writes A' to the workspace, if that has a place for it, and points the product there. The copy is
// float32; or float16, divided by a power of two for each token.
void stage_tokens(Product& product, const Workspace& layout, const StagingExtras& extras,
                  const Launch& on);

}  // namespace onnxq::cuda
