// What the tensor-core GEMMs share: everything but the multiplying.
//
// Each warp takes 32 features and all of the tile's tokens, so every weight is dequantized once a
// tile. The warps share the activations, which arrive by cp.async a stage ahead of their use.
#pragma once

#include "warp_tile.cuh"

namespace onnxq::cuda {

// Long enough for one stage of arithmetic to hide the next one's latency, and a barrier's cost.
constexpr int kStageLength = 128;
constexpr int kStageSteps = kStageLength / kStep;
// A stage is two panels, each [token][64 of K], with the chunks of each row swizzled.
constexpr int kPanelRowBytes = 128;

template <int kWarpCount, int kTokenCount, int kStageCount>
struct TileShape {
  static constexpr int kWarps = kWarpCount, kTokens = kTokenCount, kStages = kStageCount;
  static constexpr int kThreads = kWarps * kWarpSize, kFeatures = kWarps * kWarpFeatures;
  static constexpr int kGroups = kTokens / kMmaTokens;
  static constexpr int kPanelBytes = kTokens * kPanelRowBytes, kStageBytes = 2 * kPanelBytes;

  static int shared_bytes(const OnnxqWeight& weight) {
    return kStages * kStageBytes + kWarps * stream_bytes(weight);
  }
};

template <class S>
void launch_gemm(void (*kernel)(Product), const Product& product, const Tiling& tiling,
                 void* stream) {
  launch("the tensor-core GEMM", kernel,
         tile_geometry(product, tiling, S::kThreads, S::shared_bytes(product.weight)), stream,
         product);
}

// The large tile, with folded scales, on a card that has wgmma.
void launch_wgmma_gemm(const Product& product, const Tiling& tiling, void* stream);

#ifdef ONNXQ_TENSOR_CORES

template <class F, class S>
class GemmPipeline {
  using T = typename F::T;

 public:
  __device__ __forceinline__ explicit GemmPipeline(const Product& product)
      : product_(product),
        tile_(locate_tile(product, S::kFeatures, S::kTokens)),
        k_(static_cast<uint32_t>(tile_.k_begin) - kStageLength),
        k_end_(static_cast<uint32_t>(tile_.k_end)),
        stream_(product.weight, feature(), k_end_,
                S::kStages * S::kStageBytes + threadIdx.x / kWarpSize * WeightStream<F>::kBytes) {
    const int64_t token = tile_.token + threadIdx.x / kChunksPerToken;
    source_ = ptx::opaque(static_cast<const uint8_t*>(product.op.a) + token * token_stride());
    tokens_left_ =
        ptx::opaque(static_cast<uint32_t>(lesser<int64_t>(product.op.m - token, S::kTokens)));

    const uint32_t k_begin = k_ + kStageLength;
    ptx::wait_for_previous_kernel();
    stream_.copy_codes(k_begin, buffer_of(k_begin));
    copy_activations(k_begin, 0);
    ptx::commit_copies();
    stream_.fetch_table(k_begin);
  }

  // Waits for the next stage, and starts to fetch the one after it, into the place of the stage
  // kStages - 1 before it. `before_barrier` runs once this thread's own copies have landed.
  template <class Action>
  __device__ __forceinline__ bool next_stage(Action before_barrier) {
    k_ += kStageLength;
    if (k_ >= k_end_) return false;
    stage_ = stage_after(stage_);
    // A slice of 4-bit codes lasts two stages, and the next may stay in flight for both.
    const bool starts_slice = slice_step(0) == 0;
    if (starts_slice) {
      ptx::wait_for_copies<0>();
    } else {
      ptx::wait_for_copies<1>();
    }
    before_barrier();
    __syncthreads();  // this stage is complete, and the oldest is free
    copy_activations(k_ + kStageLength, stage_after(stage_));
    ptx::commit_copies();
    if (starts_slice) {
      stream_.copy_codes(k_ + F::kSliceLength, buffer() ^ 1);
      ptx::commit_copies();
      stream_.publish_table();
      __syncwarp();  // the table is complete
      stream_.fetch_table(k_ + F::kSliceLength);
    }
    return true;
  }

  __device__ __forceinline__ bool next_stage() {
    return next_stage([] {});
  }

  __device__ __forceinline__ const WeightStream<F>& stream() const { return stream_; }
  __device__ __forceinline__ int buffer() const { return buffer_of(k_); }
  // Which step of the slice that step of the stage is.
  __device__ __forceinline__ int slice_step(int step) const {
    return k_ % F::kSliceLength / kStageLength * kStageSteps | step;
  }

  __device__ __forceinline__ uint32_t stage_address() const {
    return ptx::shared_address(ptx::shared_memory()) + stage_ * S::kStageBytes;
  }

  // Chunk `common + own` of a token, where only `own` depends on the lane.
  __device__ __forceinline__ const uint8_t* activations(int token, int common, int own) const {
    const uint32_t offset = lane_offset(token, own) ^ common % 8 * kChunkBytes;
    return shared_at(offset + stage_ * S::kStageBytes) + common / 8 * S::kPanelBytes;
  }

  __device__ __forceinline__ void write(const WarpSums<S::kGroups>& sums) const {
    constexpr int kStride = kWarpSize / kWarpQuads, kResidualsInFlight = 8;
    const int quad = lane() % kWarpQuads, first = lane() / kWarpQuads;
#pragma unroll
    for (int done = 0; done < S::kTokens; done += kScratchTokens) {
      __syncwarp();  // the scratch is free
      stash_sums(stream_.scratch(), sums, done / kMmaTokens);
      __syncwarp();  // the sums are stashed
      const TokenSeries tokens = {tile_.token + done + first, kStride, kScratchTokens / kStride};
      write_sums<T, kResidualsInFlight>(product_, feature() + quad * kQuad, tokens, [&](int i) {
        return load_aligned<kQuad>(scratch_quad(stream_.scratch(), first + i * kStride, quad));
      });
    }
  }

 private:
  static constexpr int kChunksPerToken = kStageLength / kRun;

  __device__ __forceinline__ static int buffer_of(uint32_t k) { return k / F::kSliceLength % 2; }

  __device__ __forceinline__ static int stage_after(int stage) {
    return stage == S::kStages - 1 ? 0 : stage + 1;
  }

  // In the first stage.
  __device__ __forceinline__ static uint32_t lane_offset(uint32_t token, uint32_t chunk) {
    return ptx::opaque(chunk / 8 * S::kPanelBytes + token * kPanelRowBytes +
                       (chunk % 8 ^ S::swizzle(token)) * kChunkBytes);
  }

  __device__ __forceinline__ int64_t token_stride() const { return product_.weight.k * sizeof(T); }

  __device__ __forceinline__ int64_t feature() const {
    return tile_.feature + threadIdx.x / kWarpSize * kWarpFeatures;
  }

  // Starts to copy the stage at `k`, with zeros past K. Tokens past M stay garbage, which reaches
  // only outputs that are never written.
  __device__ __forceinline__ void copy_activations(uint32_t k, int stage) const {
    constexpr int kTokensAtOnce = S::kThreads / kChunksPerToken;
    const uint32_t chunk = threadIdx.x % kChunksPerToken, own_k = k + chunk * kRun;
    const int tokens = ptx::opaque(k < k_end_ ? tokens_left_ : 0);
    const uint32_t first =
        lane_offset(threadIdx.x / kChunksPerToken, chunk) + stage * S::kStageBytes;
    const uint8_t* source = source_ + (own_k < k_end_ ? own_k : 0) * sizeof(T);
#pragma unroll
    for (int ahead = 0; ahead < S::kTokens; ahead += kTokensAtOnce) {
      ptx::copy_async_if(ahead < tokens, shared_at(first) + ahead * kPanelRowBytes, source,
                         own_k >= k_end_);
      source = ptx::opaque(source + kTokensAtOnce * token_stride());
    }
  }

  const Product& product_;
  const Tile tile_;
  uint32_t k_;  // of the current stage
  const uint32_t k_end_;
  WeightStream<F> stream_;
  const uint8_t* source_;
  int tokens_left_;
  int stage_ = S::kStages - 1;
};

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda
