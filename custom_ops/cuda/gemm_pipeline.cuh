// All of the tensor-core GEMM but the multiplying.
//
// Each warp takes 32 features and all of the tile's tokens, so every weight is dequantized once a
// tile. The warps share the activations, which arrive by cp.async three stages ahead of their use.
#pragma once

#include "warp_tile.cuh"

namespace onnxq::cuda {

// A stage is [token][64 of K], with the chunks of each row swizzled.
constexpr int kStages = 4, kStageLength = 64;
constexpr int kStageSteps = kStageLength / kStep, kStageRowBytes = kStageLength * sizeof(Float16);

template <int kWarpCount, int kTokenCount>
struct TileShape {
  static constexpr int kWarps = kWarpCount, kTokens = kTokenCount;
  static constexpr int kThreads = kWarps * kWarpSize, kFeatures = kWarps * kWarpFeatures;
  static constexpr int kGroups = kTokens / kMmaTokens, kStageBytes = kTokens * kStageRowBytes;

  static int shared_bytes(const OnnxqWeight& weight) {
    return kStages * kStageBytes + kWarps * stream_bytes(weight);
  }
};

#ifdef ONNXQ_TENSOR_CORES

template <class F, class S>
class GemmPipeline {
 public:
  __device__ __forceinline__ GemmPipeline(const Product& product, const Tile& tile)
      : product_(product),
        k_(static_cast<uint32_t>(tile.k_begin) - kStageLength),
        k_end_(static_cast<uint32_t>(tile.k_end)),
        stream_(product.weight, tile, feature(tile),
                kStages * S::kStageBytes + threadIdx.x / kWarpSize * WeightStream<F>::kBytes) {
    const int token = threadIdx.x / kChunksPerToken;
    source_ = ptx::opaque(static_cast<const uint8_t*>(product.op.a) +
                          (tile.row_of_a + token) * token_stride());
    tokens_left_ = ptx::opaque(static_cast<uint32_t>(tile.tokens - token));

    const uint32_t k_begin = k_ + kStageLength;
    ptx::let_next_kernel_start();
    wait_unless_weight_is_constant(product);
    stream_.copy_codes(k_begin, buffer_of(k_begin));
    stream_.fetch_table(k_begin);
    ptx::wait_for_previous_kernel();
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) {
      copy_activations(k_begin + stage * kStageLength);
      ptx::commit_copies();
    }
  }

  // Waits for the next stage, and starts to refill the place of the last.
  __device__ __forceinline__ bool next_stage() {
    k_ += kStageLength;
    if (k_ >= k_end_) return false;
    // A slice's codes are requested as the slice before it starts: for a short one, two stages ago.
    const bool starts_slice = slice_step(0) == 0;
    if (F::kSliceLength == 2 * kStageLength && starts_slice) {
      ptx::wait_for_copies<1>();
    } else {
      ptx::wait_for_copies<kStages - 2>();
    }
    __syncthreads();  // this stage is complete, and the last is free
    copy_activations(k_ + (kStages - 1) * kStageLength);
    if (starts_slice) {
      stream_.copy_codes(k_ + F::kSliceLength, buffer() ^ 1);
      stream_.publish_table();
      __syncwarp();  // the table is complete
      stream_.fetch_table(k_ + F::kSliceLength);
    }
    ptx::commit_copies();
    return true;
  }

  __device__ __forceinline__ const WeightStream<F>& stream() const { return stream_; }
  __device__ __forceinline__ int buffer() const { return buffer_of(k_); }
  // Which step of the slice that step of the stage is.
  __device__ __forceinline__ int slice_step(int step) const {
    return k_ % F::kSliceLength / kStageLength * kStageSteps | step;
  }

  // Chunk `common + own` of a token, where only `own` depends on the lane.
  __device__ __forceinline__ const uint8_t* activations(int token, int common, int own) const {
    return shared_at((lane_offset(token, own) ^ common * kChunkBytes) + stage_offset(k_));
  }

  __device__ __forceinline__ void write(const WarpSums<S::kGroups>& sums) const {
    constexpr int kStride = kWarpSize / kWarpQuads, kResidualsInFlight = 4;
    const int quad = lane() % kWarpQuads, first = lane() / kWarpQuads;
    const Tile tile = locate_tile(product_, S::kFeatures, S::kTokens);  // no registers to keep it
#pragma unroll
    for (int done = 0; done < S::kTokens; done += kScratchTokens) {
      __syncwarp();  // the scratch is free
      stash_sums(stream_.scratch(), sums, done / kMmaTokens);
      __syncwarp();  // the sums are stashed
      const TokenSeries tokens = {tile.token + done + first, kStride, kScratchTokens / kStride};
      write_sums<kResidualsInFlight>(
          product_, tile, feature(tile) + quad * kQuad, tokens, [&](int i) {
            return load_aligned<kQuad>(scratch_quad(stream_.scratch(), first + i * kStride, quad));
          });
    }
  }

 private:
  static constexpr int kChunksPerToken = kStageLength / kRun;

  __device__ __forceinline__ static int buffer_of(uint32_t k) { return k / F::kSliceLength % 2; }

  __device__ __forceinline__ static uint32_t stage_offset(uint32_t k) {
    return k / kStageLength % kStages * S::kStageBytes;
  }

  // In the first stage. Eight lanes read four chunks each of two tokens at once, so odd tokens swap
  // halves of the banks.
  __device__ __forceinline__ static uint32_t lane_offset(uint32_t token, uint32_t chunk) {
    return ptx::opaque(token * kStageRowBytes + (chunk ^ token % 2 * 4) * kChunkBytes);
  }

  __device__ __forceinline__ int64_t token_stride() const {
    return product_.weight.k * sizeof(Float16);
  }

  __device__ __forceinline__ static int64_t feature(const Tile& tile) {
    return tile.feature + threadIdx.x / kWarpSize * kWarpFeatures;
  }

  // Starts to copy the stage at `k`, with zeros past K. Tokens past M stay garbage, which reaches
  // only outputs that are never written.
  __device__ __forceinline__ void copy_activations(uint32_t k) const {
    constexpr int kTokensAtOnce = S::kThreads / kChunksPerToken;
    const uint32_t chunk = threadIdx.x % kChunksPerToken, own_k = k + chunk * kRun;
    const int tokens = ptx::opaque(k < k_end_ ? tokens_left_ : 0);
    const uint32_t first = lane_offset(threadIdx.x / kChunksPerToken, chunk) + stage_offset(k);
    const uint8_t* source = source_ + (own_k < k_end_ ? own_k : 0) * sizeof(Float16);
#pragma unroll
    for (int ahead = 0; ahead < S::kTokens; ahead += kTokensAtOnce) {
      ptx::copy_async_if(ahead < tokens, shared_at(first) + ahead * kStageRowBytes, source,
                         own_k >= k_end_);
      source = ptx::opaque(source + kTokensAtOnce * token_stride());
    }
  }

  const Product& product_;
  uint32_t k_;  // of the current stage
  const uint32_t k_end_;
  WeightStream<F> stream_;
  const uint8_t* source_;
  int tokens_left_;
};

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda
