// A warp of the folded GEMV: how it fetches a slice of its rows, and multiplies it.
//
// Scales and zeros are aligned, so cp.async brings them beside the codes. The scale is folded into
// the weight. Codes are paired as they lie in a word, and the activations, which are fewer, are
// permuted to match.
#pragma once

#include "ptx_mma.cuh"
#include "weight.cuh"

namespace onnxq::cuda {

constexpr int kMmaRows = 16, kSliceStages = 2;
constexpr int kRowBytes = 128, kSliceLength = 2 * kRowBytes, kSteps = kSliceLength / kStep;

// A stage is a slice of each row's codes, then a chunk of each's scales, then a word of its zeros.
ONNXQ_SHARED constexpr int stage_bytes(int rows) {
  return (rows * (kRowBytes + kChunkBytes + 4) + kRowBytes - 1) / kRowBytes * kRowBytes;
}

template <int kRowCount, int kBlockSize>
struct Slices {
  static constexpr int kRows = kRowCount, kBlocks = kSliceLength / kBlockSize;
  static constexpr int kScaleBytes = kBlocks * sizeof(Float16), kZeroBytes = kBlocks / 2;
  static constexpr int kScales = kRows * kRowBytes, kZeros = kScales + kRows * kChunkBytes;
  static constexpr int kStageBytes = stage_bytes(kRows), kWarpBytes = kSliceStages * kStageBytes;
  // At the end a warp's sums take the stages' place, as [token][feature], with a quad of padding.
  static constexpr int kSumStride = kRows + kQuad;
};

#ifdef ONNXQ_TENSOR_CORES

__device__ __forceinline__ uint32_t swizzled_chunk(uint32_t row, uint32_t chunk) {
  return row * kRowBytes + (chunk ^ row % 8) * kChunkBytes;
}

// Rows past N stay garbage, which reaches only outputs that are never written.
template <class S>
__device__ __forceinline__ void request_slice(const Weight& weight, int64_t feature, int slice,
                                              uint32_t stage) {
  const int rows =
      slice * kSliceLength < weight.k ? lesser<int64_t>(weight.n - feature, S::kRows) : 0;
  const int own_row = lane() / 8, chunk = lane() % 8;
  const uint8_t* codes = weight.codes + (feature + own_row) * weight.code_stride +
                         slice * kRowBytes + chunk * kChunkBytes;
#pragma unroll
  for (int row = 0; row < S::kRows; row += kWarpSize / 8) {
    const uint32_t destination =
        stage + row / 8 * 8 * kRowBytes + swizzled_chunk(row % 8 + own_row, chunk);
    ptx::copy_async_if(row + own_row < rows, shared_at(destination),
                       codes + row * weight.code_stride);
  }
  const uint8_t* scales = static_cast<const uint8_t*>(weight.scales) +
                          (feature + lane()) * weight.scale_stride + slice * S::kScaleBytes;
  uint8_t* own_scales = shared_at(stage + S::kScales + lane() * S::kScaleBytes);
  if constexpr (S::kScaleBytes == kChunkBytes) {
    ptx::copy_async_if(lane() < rows, own_scales, scales);
  } else {
    ptx::copy_word_async_if(lane() < rows, own_scales, scales);
  }
  const int64_t zeros = (feature + lane()) * weight.zero_stride + (slice * S::kZeroBytes & ~3);
  ptx::copy_word_async_if(weight.zeros && lane() < rows, shared_at(stage + S::kZeros + 4 * lane()),
                          weight.zeros + zeros);
  ptx::commit_copies();
}

// One row's scales and zeros for a slice.
template <class S>
class RowTable {
 public:
  __device__ __forceinline__ void load(const Weight& weight, uint32_t stage, int row, int slice) {
    scales_ = ptx::load<decltype(scales_)>(shared_at(stage + S::kScales + row * S::kScaleBytes));
    const uint32_t word = ptx::load<uint32_t>(shared_at(stage + S::kZeros + 4 * row));
    zeros_ = weight.zeros ? word >> 8 * (slice * S::kZeroBytes % 4) : 0x88888888;
  }

  // The weights 0 and 4 of a word of codes, then 1 and 5, and so on. A code OR-ed into 1024.0 is
  // added to it; so is one that stays four bits higher, under 64.0.
  __device__ __forceinline__ Vector<Pair, 4> dequantize(uint32_t codes, int step) const {
    constexpr Pair k1024 = 0x64006400, kMinus1024 = 0xE400E400, k64 = 0x54005400, k960 = 0x63806380;
    const int block = step * S::kBlocks / kSteps;
    const Pair scale = repeat(scales_.at[block / 2], block % 2);
    const Pair under_1024 = ptx::and_or(zeros_ >> block % 4 * 4, 0x000F000F, kMinus1024);
    const Pair under_64 = ptx::add<Float16>(under_1024, k960);
    Vector<Pair, 4> weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = codes >> i / 2 * 8;
      const Pair biased =
          i % 2 ? ptx::and_or(word, 0x00F000F0, k64) : ptx::and_or(word, 0x000F000F, k1024);
      const Pair offset = repeat(i % 2 ? under_64 : under_1024, block / 4);
      weights.at[i] = ptx::multiply_float16(ptx::add<Float16>(biased, offset), scale);
    }
    return weights;
  }

 private:
  __device__ __forceinline__ static Pair repeat(Pair pair, int half) {
    return half ? ptx::repeat_half<1>(pair) : ptx::repeat_half<0>(pair);
  }

  Vector<Pair, S::kBlocks / 2> scales_;
  uint32_t zeros_;
};

// `runs` are the lane's runs of its token. Each is replaced from `next` once it has been used.
template <class S>
__device__ __forceinline__ void multiply_slice(const Weight& weight, uint32_t stage, int slice,
                                               uint4 (&runs)[kSteps], const Float16* next,
                                               bool has_next,
                                               FragmentC (&sums)[S::kRows / kMmaRows]) {
  constexpr int kTiles = S::kRows / kMmaRows;
  RowTable<S> tables[2 * kTiles];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) tables[i].load(weight, stage, 8 * i + lane() / 4, slice);
#pragma unroll
  for (int first = 0; first < kSteps; first += 2) {
    uint4 codes[kTiles];  // of rows r and r + 8, for this step and the next
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t chunk = swizzled_chunk(lane() % kMmaRows, first + lane() / kMmaRows);
      codes[tile] = ptx::load_matrices(shared_at(stage + tile * kMmaRows * kRowBytes + chunk));
    }
#pragma unroll
    for (int step = first; step < first + 2; ++step) {
      const uint4 run = runs[step];
      const FragmentB tokens[2] = {
          {{ptx::permute(run.x, run.z, 0x5410), ptx::permute(run.x, run.z, 0x7632)}},
          {{ptx::permute(run.y, run.w, 0x5410), ptx::permute(run.y, run.w, 0x7632)}}};
      ptx::load_if(has_next, runs[step], next + step * kStep);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4& words = codes[tile];
        const auto upper = tables[2 * tile].dequantize(step == first ? words.x : words.z, step);
        const auto lower = tables[2 * tile + 1].dequantize(step == first ? words.y : words.w, step);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          ptx::mma<Float16>({{upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]}},
                            tokens[i / 2], sums[tile]);
        }
      }
    }
  }
}

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda
