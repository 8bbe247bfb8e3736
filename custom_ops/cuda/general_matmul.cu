// Products in plain float32 arithmetic, for any shape, alignment, element type and card.
#include <algorithm>

#include "epilogue.cuh"

namespace onnxq::cuda {
namespace {

// A run of a token's activations, with zeros past K.
template <class T>
__device__ __forceinline__ Floats<kRun> load_activations(const Product& product, int64_t token,
                                                         int64_t column) {
  const T* source = static_cast<const T*>(product.op.a) + token * product.weight.k + column;
  return product.aligned_tokens ? load_aligned<kRun>(source)
                                : load_ragged<kRun>(source, product.weight.k - column);
}

// The GEMV. A block takes four features and a few tokens, and its threads stride along K.

constexpr int kGemvMostWarps = 8;
constexpr int kGemvTokens = 4;

template <class T, int kBits, int kTokens>
__global__ void __launch_bounds__(kGemvMostWarps* kWarpSize) plain_gemv(const Product product) {
  ptx::wait_for_previous_kernel();
  const Weight& weight = product.weight;
  const Tile tile = locate_tile(product, kQuad, kTokens);
  if (tile.tokens < 1) return;
  Quad sums[kTokens] = {};

  // Features past the end repeat the last, and are never written.
  for (int64_t column = tile.k_begin + threadIdx.x * kRun; column < tile.k_end;
       column += blockDim.x * kRun) {
    PackedRun runs[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      runs[i] =
          fetch_run<kBits>(weight, tile.first_row + lesser(tile.feature + i, weight.n - 1), column);
    }
    Floats<kRun> activations[kTokens];
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      activations[token] = load_activations<T>(product, tile.row_for(token), column);
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const Floats<kRun> codes = centre_run<kBits>(weight, runs[i], column);
      const float scale = scale_from_bits(runs[i].scale, weight.scale_type);
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        float dot = 0.0f;
#pragma unroll
        for (int j = 0; j < kRun; ++j) dot += codes.at[j] * activations[token].at[j];
        sums[token].at[i] += scale * dot;
      }
    }
  }

  float* of_warps = reinterpret_cast<float*>(ptx::shared_memory());  // [warp, token, quad]
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    Quad total;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) total.at[i] = combine_lanes(sums[token].at[i], Sum{});
    if (lane() == 0) {
      store_aligned(of_warps + (threadIdx.x / kWarpSize * kTokens + token) * kQuad, total);
    }
  }
  __syncthreads();
  if (threadIdx.x >= kTokens) return;
  write_sums<1>(product, tile, tile.feature, {tile.token + threadIdx.x, 1, 1}, [&](int) {
    Quad total = {};
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
      total = total + load_aligned<kQuad>(of_warps + (warp * kTokens + threadIdx.x) * kQuad);
    }
    return total;
  });
}

Tiling plan_gemv(const OnnxqQuantMatMul& op, const Card& card) {
  constexpr int64_t kWarpsPerMultiprocessor = 48, kShortestSplit = 4096;
  Tiling tiling = {kQuad, op.m == 1 ? 1 : kGemvTokens};
  const int64_t tiles = count_tiles(op, tiling.features, tiling.tokens);
  tiling.splits = count_splits(op.weight.k, tiles, card.multiprocessors, kShortestSplit);
  const int64_t useful = ceil_div(op.weight.k, tiling.splits * kWarpSize * kRun);
  const int64_t wanted = ceil_div(kWarpsPerMultiprocessor * card.multiprocessors, tiles);
  tiling.warps = static_cast<int>(std::min<int64_t>({useful, wanted, kGemvMostWarps}));
  return tiling;
}

void launch_gemv(const Product& product, const Tiling& tiling, void* stream) {
  const Geometry geometry = tile_geometry(product, tiling, tiling.warps * kWarpSize,
                                          tiling.warps * tiling.tokens * sizeof(Quad));
  with_type(product.a_type, [&](auto element) {
    with_compiled_width(product.weight.bits, [&](auto width) {
      using T = decltype(element);
      constexpr int kBits = decltype(width)::value;
      launch("the general GEMV",
             tiling.tokens == 1 ? plain_gemv<T, kBits, 1> : plain_gemv<T, kBits, kGemvTokens>,
             geometry, stream, product);
    });
  });
}

// The GEMM. A block dequantizes a square tile into shared memory, 32 of K at a time, and each
// thread multiplies out 4 x 4 outputs.

constexpr int kSide = 64, kDepth = 32, kGemmThreads = 256;
constexpr int kPanelFloats = kDepth * kSide;

// Where a panel keeps element [depth][index]. The four threads that store the runs of one row would
// meet in a bank, so each run moves its rows by a different multiple of eight.
__device__ __forceinline__ int panel_offset(int depth, int index) {
  return depth * kSide + (index ^ (depth / kRun * 8));
}

__device__ __forceinline__ void store_in_panel(float* panel, int depth, int index,
                                               const Floats<kRun>& values) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    ptx::store(panel + panel_offset(depth, index) + i * kSide, values.at[i]);
  }
}

template <class T>
__global__ void __launch_bounds__(kGemmThreads, 3) plain_gemm(const Product product) {
  ptx::wait_for_previous_kernel();
  const Weight& weight = product.weight;
  const Tile tile = locate_tile(product, kSide, kSide);
  if (tile.tokens < 1) return;
  float* weights = reinterpret_cast<float*>(ptx::shared_memory());
  float* activations = weights + kPanelFloats;

  // Each thread fetches one run of each operand, a step ahead of its use.
  const int row = threadIdx.x / (kDepth / kRun), depth = threadIdx.x % (kDepth / kRun) * kRun;
  const int64_t feature = tile.first_row + lesser(tile.feature + row, weight.n - 1);
  const int64_t token = tile.row_for(row);
  PackedRun next_weights;
  Floats<kRun> next_activations;
  const auto fetch = [&](int64_t column) {
    next_weights = {};
    next_activations = {};
    if (column >= tile.k_end) return;
    next_weights = fetch_run(weight, feature, column);
    next_activations = load_activations<T>(product, token, column);
  };

  const int own_features = threadIdx.x % (kSide / kQuad) * kQuad;
  const int own_tokens = threadIdx.x / (kSide / kQuad) * kQuad;
  Quad sums[kQuad] = {};
  fetch(tile.k_begin + depth);
  for (int64_t k = tile.k_begin; k < tile.k_end; k += kDepth) {
    store_in_panel(weights, depth, row, dequantize_run(weight, next_weights, k + depth));
    store_in_panel(activations, depth, row, next_activations);
    __syncthreads();
    fetch(k + kDepth + depth);
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      const Quad w = load_aligned<kQuad>(weights + panel_offset(step, own_features));
      const Quad a = load_aligned<kQuad>(activations + panel_offset(step, own_tokens));
#pragma unroll
      for (int i = 0; i < kQuad * kQuad; ++i) {
        sums[i / kQuad].at[i % kQuad] += a.at[i / kQuad] * w.at[i % kQuad];
      }
    }
    __syncthreads();
  }

  // The epilogue indexes the sums at run time, which registers do not allow.
  float* own = weights + threadIdx.x * kQuad;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) store_aligned(own + i * kGemmThreads * kQuad, sums[i]);
  write_sums<1>(product, tile, tile.feature + own_features, {tile.token + own_tokens, 1, kQuad},
                [&](int i) { return load_aligned<kQuad>(own + i * kGemmThreads * kQuad); });
}

Tiling plan_gemm(const OnnxqQuantMatMul& op, const Card& card) {
  constexpr int64_t kBlocksPerMultiprocessor = 2;
  return {kSide, kSide,
          count_splits(op.weight.k, count_tiles(op, kSide, kSide),
                       kBlocksPerMultiprocessor * card.multiprocessors, kSplitGrain)};
}

void launch_gemm(const Product& product, const Tiling& tiling, void* stream) {
  const Geometry geometry =
      tile_geometry(product, tiling, kGemmThreads, 2 * kPanelFloats * sizeof(float));
  with_type(product.a_type, [&](auto element) {
    launch("the general GEMM", plain_gemm<decltype(element)>, geometry, stream, product);
  });
}

}  // namespace

Method general_gemv() { return {"general-gemv", Reads::kAnyType, plan_gemv, launch_gemv}; }
Method general_gemm() { return {"general-gemm", Reads::kAnyType, plan_gemm, launch_gemm}; }

}  // namespace onnxq::cuda
