// Batches and prefill: bound by the tensor cores.
//
// Each warp takes 32 features and all of the tile's tokens, so every weight is dequantized once a
// tile. The warps share the activations, which arrive by cp.async a stage ahead of their use.
#include <algorithm>

#include "warp_tile.cuh"

namespace onnxq::cuda {
namespace {

// Long enough for one stage of arithmetic to hide the next one's latency, and a barrier's cost.
constexpr int kStageLength = 128;
constexpr int kStageRowBytes = kStageLength * 2;

template <int kWarpCount, int kTokenCount, int kResidentCount>
struct Shape {
  static constexpr int kWarps = kWarpCount, kTokens = kTokenCount;
  static constexpr int kResident = kResidentCount;  // blocks a multiprocessor, by registers
  static constexpr int kThreads = kWarps * kWarpSize, kFeatures = kWarps * kWarpFeatures;
  static constexpr int kStageBytes = kTokens * kStageRowBytes;

  static int shared_bytes(const OnnxqWeight& weight) {
    return 2 * kStageBytes + kWarps * stream_bytes(weight);
  }
};

// Tiles are wider than tall because a feature takes a quarter of a token's bytes from L2.
using SmallTile = Shape<4, 64, 3>;
using LargeTile = Shape<8, 128, 1>;

#ifdef ONNXQ_TENSOR_CORES

// Eight lanes read four chunks each of two tokens at once, so odd tokens swap halves of the banks.
__device__ __forceinline__ int stage_offset(int token, int chunk) {
  return token * kStageRowBytes + (chunk ^ (token & 1) * 4) * kChunkBytes;
}

// Starts to copy the stage at `k`, with zeros past K. Tokens past M stay garbage, which reaches
// only outputs that are never written.
template <class T, class S>
__device__ __forceinline__ void copy_activations(const Product& product, const Tile& tile, int k,
                                                 uint8_t* stage) {
  constexpr int kChunksPerRow = kStageRowBytes / kChunkBytes;
  constexpr int kTokensAtOnce = S::kThreads / kChunksPerRow;
  const int token = threadIdx.x / kChunksPerRow, chunk = threadIdx.x % kChunksPerRow;
  const int own_k = k + chunk * kRun, k_end = static_cast<int>(tile.k_end);
  const int tokens = static_cast<int>(lesser<int64_t>(product.op.m - tile.token, S::kTokens));
  const int tokens_left = k < k_end ? tokens - token : 0;
  const uint32_t stride = static_cast<uint32_t>(product.weight.k);
  const T* source = static_cast<const T*>(product.op.a) + (tile.token + token) * product.weight.k +
                    (own_k < k_end ? own_k : 0);
#pragma unroll
  for (int ahead = 0; ahead < S::kTokens; ahead += kTokensAtOnce) {
    if (ahead < tokens_left) {
      ptx::copy_async(stage + stage_offset(token, chunk) + ahead * kStageRowBytes,
                      source + ahead * stride, own_k < k_end);
    }
  }
}

template <class T, int kGroups>
__device__ __forceinline__ void write_tile(const Product& product, int64_t feature, int64_t token,
                                           uint8_t* scratch,
                                           const TokenGroupSums (&sums)[kGroups]) {
  constexpr int kGroupsAtOnce = kScratchTokens / kMmaTokens;
  constexpr int kStride = kWarpSize / kWarpQuads;
  static_assert(kGroups == kGroupsAtOnce || kGroups == 2 * kGroupsAtOnce);
  const int quad = threadIdx.x % kWarpQuads, first = threadIdx.x % kWarpSize / kWarpQuads;
#pragma unroll
  for (int done = 0; done < kGroups; done += kGroupsAtOnce) {
    __syncwarp();  // the scratch is free
#pragma unroll
    for (int group = 0; group < kGroupsAtOnce; ++group) {
      stash_sums(scratch, group, sums[done + group]);
    }
    __syncwarp();  // the sums are stashed
    const TokenSeries tokens = {token + done * kMmaTokens + first, kStride,
                                kScratchTokens / kStride};
    write_sums<T, 8>(product, feature + quad * kQuad, tokens, [&](int i) {
      return load_aligned<kQuad>(scratch_quad(scratch, first + i * kStride, quad));
    });
  }
}

#endif  // ONNXQ_TENSOR_CORES

template <class F, class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    mma_gemm([[maybe_unused]] const Product product) {
#ifdef ONNXQ_TENSOR_CORES
  using T = typename F::T;
  constexpr int kGroups = S::kTokens / kMmaTokens, kSteps = kStageLength / kStep;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const Tile tile = locate_tile(product, S::kFeatures, S::kTokens);
  const int k_begin = static_cast<int>(tile.k_begin), k_end = static_cast<int>(tile.k_end);
  const int64_t feature = tile.feature + warp * kWarpFeatures;
  const auto stage_of = [](uint32_t k) {
    return ptx::shared_memory() + k / kStageLength % 2 * S::kStageBytes;
  };
  const auto buffer_of = [](uint32_t k) -> int { return k / F::kSliceLength % 2; };
  WeightStream<F> stream(
      product.weight, feature, k_end,
      ptx::shared_memory() + 2 * S::kStageBytes + warp * WeightStream<F>::kBytes);

  ptx::wait_for_previous_kernel();
  stream.copy_codes(k_begin, buffer_of(k_begin));
  copy_activations<T, S>(product, tile, k_begin, stage_of(k_begin));
  ptx::commit_copies();
  stream.fetch_table(k_begin);

  TokenGroupSums sums[kGroups] = {};
#pragma unroll 1
  for (int k = k_begin; k < k_end; k += kStageLength) {
    // A slice of 4-bit codes lasts two stages, and the next may stay in flight for both.
    const int first_step = static_cast<uint32_t>(k) % F::kSliceLength / kStep;
    first_step == 0 ? ptx::wait_for_copies<0>() : ptx::wait_for_copies<1>();
    __syncthreads();  // this stage is complete, and the other is free
    copy_activations<T, S>(product, tile, k + kStageLength, stage_of(k + kStageLength));
    ptx::commit_copies();
    if (first_step == 0) {
      stream.copy_codes(k + F::kSliceLength, buffer_of(k + F::kSliceLength));
      ptx::commit_copies();
      stream.publish_table();
      stream.fetch_table(k + F::kSliceLength);
      __syncwarp();  // the table is complete
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const StepWeights<F> weights(stream, buffer_of(k), first_step + step);
      const uint8_t* runs = stage_of(k) + stage_offset(lane / 4, 4 * step + lane % 4);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        weights.multiply(ptx::load<uint4>(runs + group * kMmaTokens * kStageRowBytes), sums[group]);
      }
    }
  }
  write_tile<T>(product, feature, tile.token, stream.scratch(), sums);
#endif
}

// Folding spares four float32 operations for every two mma. With float16 scales and elements it
// gives just the weights that Dequantize would; any other pair would lose range or precision.
bool folds_scales(const OnnxqMatMul& op) {
  return op.type == ONNXQ_FLOAT16 && op.weight.scale_type == ONNXQ_FLOAT16;
}

// Unfolded blocks of 16 would not fit in the registers of the large tile.
template <class F>
constexpr bool kHasLargeTile = F::kFolded || F::kSpan == kStep;

Tiling plan_gemm(const OnnxqMatMul& op, const Card& card) {
  const int64_t small_tiles = count_tiles(op, SmallTile::kFeatures, SmallTile::kTokens);
  const int64_t large_tiles = count_tiles(op, LargeTile::kFeatures, LargeTile::kTokens);
  // A large tile does the work of four small ones in about the time of three.
  const bool large_is_faster = 3 * ceil_div(large_tiles, card.multiprocessors) <=
                               ceil_div(small_tiles, card.multiprocessors);
  if (large_is_faster && (folds_scales(op) || entry_span(op.weight) == kStep) &&
      LargeTile::shared_bytes(op.weight) <= card.shared_bytes_per_block) {
    return {LargeTile::kFeatures, LargeTile::kTokens};
  }
  constexpr int64_t kShortestSplit = 512;
  const int resident =
      std::min(SmallTile::kResident, card.resident_blocks(SmallTile::shared_bytes(op.weight)));
  return {SmallTile::kFeatures, SmallTile::kTokens,
          count_splits(op.weight.k, small_tiles, resident * card.multiprocessors, kShortestSplit)};
}

template <class F, class S>
void launch_shape(const Product& product, const Tiling& tiling, void* stream) {
  launch("the tensor-core GEMM", mma_gemm<F, S>,
         tile_geometry(product, tiling, S::kThreads, S::shared_bytes(product.weight)), stream,
         product);
}

template <class F>
void launch_format(const Product& product, const Tiling& tiling, void* stream) {
  if constexpr (F::kIsFloat16 && !F::kFolded) {
    using Folded = Format<Float16, F::kBits, F::kSpan, true>;
    if (folds_scales(product.op)) return launch_format<Folded>(product, tiling, stream);
  }
  if constexpr (kHasLargeTile<F>) {
    if (tiling.tokens == LargeTile::kTokens) {
      return launch_shape<F, LargeTile>(product, tiling, stream);
    }
  }
  launch_shape<F, SmallTile>(product, tiling, stream);
}

void launch_gemm(const Product& product, const Tiling& tiling, void* stream) {
  with_format(product.op,
              [&](auto format) { launch_format<decltype(format)>(product, tiling, stream); });
}

}  // namespace

Method tensor_gemm() { return {plan_gemm, launch_gemm}; }

}  // namespace onnxq::cuda
