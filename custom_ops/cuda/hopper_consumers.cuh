// The Hopper GEMM's arithmetic. Weights are dequantized in registers, a batch at a time, while the
// products of the batch before run in the background.
//
// wgmma reads the activations itself, so K must keep its order: lane 4r + q takes codes 2q and
// 2q + 1 of every eight, of its warp's features 2r and 2r + 1.
#pragma once

#include "epilogue.cuh"
#include "hopper_producers.cuh"
#include "wgmma_descriptor.h"

namespace onnxq::cuda {

#ifdef ONNXQ_WARP_GROUPS

constexpr int kWgmmaLength = 16;
constexpr int kFragmentTokens = 8;

// One feature's part of a slice. Its four lanes each read every fourth step's scale and zero.
template <int kBits>
class SliceRow {
 public:
  __device__ __forceinline__ SliceRow(const HopperProduct& job, uint32_t row, int slice,
                                      int stage) {
    const Weight& weight = job.product.weight;
    const uint32_t stage_rows = stage * job.tiling.features;
    codes_ =
        ptx::opaque(job.layout.codes + (stage_rows + row) * kBoxRowBytes + row % 8 * kChunkBytes);
    const uint32_t table =
        job.layout.tables + stage * table_row_offset(job.tiling.features) + table_row_offset(row);

    // At 4 bits a slice starts on an even block, so its scales are aligned as the row's are.
    const uint32_t shift = weight.block_shift, first_k = slice * length_of_slice(kBits);
    const uint32_t first = first_k >> shift;
    const auto misalignment = [&](uint32_t stride, uint32_t byte) {
      return (row * stride + byte) % 4;
    };
    const uint32_t scales = table + misalignment(weight.scale_stride, kBits == 4 ? 0 : 2 * first);
    const uint32_t zeros =
        table + 4 * kTableScaleWords + misalignment(weight.zero_stride, first / kZerosInByte);
    const uint32_t zero_mask = weight.zeros ? (1 << kBits) - 1 : 0;
    const uint32_t base = kMinus1024 + (weight.zeros ? 0 : middle_code(kBits));
    const uint32_t k_left = weight.k - first_k;
#pragma unroll
    for (int i = 0; i < kSteps / 4; ++i) {
      const uint32_t k = (4 * i + threadIdx.x % 4) * kStep, block = k >> shift;
      const uint32_t scale = ptx::load<uint16_t>(shared_at(scales + 2 * block));
      const uint32_t byte = ptx::load<uint8_t>(shared_at(zeros + block / kZerosInByte));
      const uint32_t offset = ptx::and_or(byte >> block % kZerosInByte * kBits, zero_mask, base);
      entries_[i] = k < k_left ? ptx::permute(scale, offset, 0x5410) : 0;  // else it is garbage
    }
  }

  // Into the registers of row `half` of two fragments.
  __device__ __forceinline__ void dequantize(int step, int half, FragmentA* fragments) const {
    const Pair entry = __shfl_sync(kWholeWarp, entries_[step / 4], step % 4, 4);
    // A code OR-ed into 1024.0 is added to it. At 4 bits the odd code stays where it is in its
    // byte, under 64.0, whose last place is 1/16.
    constexpr Pair kBase = kBits == 4 ? 0x54006400 : 0x64006400, kZeroAnd960 = 0x63800000;
    constexpr uint32_t kMask = kBits == 4 ? 0x00F0000F : 0x00FF00FF;
    Pair offset = ptx::repeat_half<1>(entry);
    if (kBits == 4) offset = ptx::add<Float16>(offset, kZeroAnd960);
    const uint32_t selector = kBits == 4 ? 0x0101 * (lane() % 4) : 0x0100 + 0x0202 * (lane() % 4);

    Vector<uint32_t, 4> chunks[kBits / 4];
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) {
      const uint32_t chunk = codes_ ^ (step * kBits / 4 + i) * kChunkBytes;
      chunks[i] = ptx::load<Vector<uint32_t, 4>>(shared_at(chunk));
    }
#pragma unroll
    for (int run = 0; run < kStep / kRun; ++run) {
      const uint32_t* words = chunks[run * kBits / 16].at + run * kBits / 4 % 4;
      const uint32_t codes = ptx::permute(words[0], words[kBits / 8], selector);
      const Pair centred = ptx::add<Float16>(ptx::and_or(codes, kMask, kBase), offset);
      Pair& pair = fragments[run / 2].pairs[2 * (run % 2) + half];
      pair = ptx::multiply_float16(centred, ptx::repeat_half<0>(entry));
      ptx::pin(pair);
    }
  }

 private:
  static constexpr int kSteps = length_of_slice(kBits) / kStep, kZerosInByte = 8 / kBits;
  static constexpr uint32_t kMinus1024 = 0xE400;

  uint32_t codes_;            // chunk c is at this XOR 16c
  Pair entries_[kSteps / 4];  // the scale, and -(1024 + zero)
};

template <int kTokens>
using TileSums = FragmentC[kTokens / kFragmentTokens];

template <int kTokens>
__device__ __forceinline__ void pin_sums(TileSums<kTokens>& sums) {
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) ptx::pin(sums[i / 4].values[i % 4]);
}

template <int kTokens, int kBits>
__device__ __forceinline__ void multiply_tile(const HopperProduct& job, const HopperShare& share,
                                              int warp, Ring& weights, Ring& tokens,
                                              TileSums<kTokens>& sums) {
  constexpr int kSliceLength = length_of_slice(kBits);
  constexpr int kStagePanels = panels_per_stage(kTokens, kBits);
  constexpr int kBatchLength = is_narrow(kTokens) ? kStep : kPanelLength;  // as registers allow
  const uint32_t row = warp * kFeaturesOfWarp + lane() / 4 * 2;
  // One batch's are written while the last's are in use.
  FragmentA fragments[2][kBatchLength / kWgmmaLength];
  int stage_in_use = -1;
#pragma unroll 1
  for (int slice = share.first_slice; slice < share.end_slice; ++slice, weights.advance()) {
    weights.wait_until_filled();
    const SliceRow<kBits> rows[2] = {{job, row, slice, weights.stage()},
                                     {job, row + 1, slice, weights.stage()}};
#pragma unroll
    for (int k = 0; k < kSliceLength; k += kBatchLength) {
      FragmentA* batch = fragments[k / kBatchLength % 2];
#pragma unroll
      for (int i = 0; i < 2 * kBatchLength / kStep; ++i) {
        rows[i % 2].dequantize(k / kStep + i / 2, i % 2, batch + i / 2 * 2);
      }
      if (k + kBatchLength == kSliceLength) weights.release_after_loads();
      const int in_stage = k % (kStagePanels * kPanelLength);
      if (in_stage == 0) tokens.wait_until_filled();
      const int panel = tokens.stage() * kStagePanels + in_stage / kPanelLength;
      const uint64_t descriptor = swizzled_matrix_descriptor(
          ptx::shared_address(shared_at(panel * kTokens * kBoxRowBytes)));
      ptx::begin_wgmmas();
#pragma unroll
      for (int done = 0; done < kBatchLength; done += kWgmmaLength) {
        const int chunks = (k + done) % kPanelLength * sizeof(Float16) / kChunkBytes;
        ptx::wgmma(batch[done / kWgmmaLength], descriptor + chunks, sums);
      }
      ptx::commit_wgmmas();
      ptx::wait_for_wgmmas<1>();
      if (in_stage == 0) {
        tokens.release(stage_in_use);
        stage_in_use = tokens.stage();
      }
      if (in_stage + kBatchLength == kStagePanels * kPanelLength) tokens.advance();
    }
  }
  ptx::wait_for_wgmmas<0>();
  pin_sums<kTokens>(sums);
  tokens.release(stage_in_use);
}

// A warp's sums in shared memory, as [token][feature]. Quads move by the token, so that the stores
// of four tokens miss each other's banks.
constexpr int kScratchQuads = kFeaturesOfWarp / kQuad;

__device__ __forceinline__ float* locate_quad(uint32_t scratch, int token, int quad) {
  const uint32_t chunk = (token * kScratchQuads + quad) ^ (token & 6);
  return reinterpret_cast<float*>(shared_at(scratch + chunk * kChunkBytes));
}

template <int kTokens>
__device__ __forceinline__ void stash(uint32_t scratch, const FragmentC* sums) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float* own = locate_quad(scratch, 2 * (lane() % 4) + i, lane() / 8) + lane() / 4 % 2 * 2;
#pragma unroll
    for (int group = 0; group < kTokens / kFragmentTokens; ++group) {
      store_aligned(own + group * kFragmentTokens * kFeaturesOfWarp,
                    Floats<2>{{sums[group].values[i], sums[group].values[2 + i]}});
    }
  }
}

// On the way out, lane 4t + q takes quad q of token t of each fragment.
template <int kTokens>
constexpr int kQuadsInFlight = kTokens == kMostTokens ? 4 : 2;

template <int kTokens>
__device__ __forceinline__ void write_tile(const HopperProduct& job, Corner corner, int warp,
                                           const TileSums<kTokens>& sums) {
  constexpr int kAtOnce = scratch_tokens(kTokens);
  const uint32_t scratch = job.layout.scratch + warp * kAtOnce * kScratchRowBytes;
  const uint32_t feature = corner.feature + warp * kFeaturesOfWarp + lane() % 4 * kQuad;
  const float* own = locate_quad(scratch, lane() / 4, lane() % 4);
#pragma unroll 1
  for (int done = 0; done < kTokens; done += kAtOnce) {
    __syncwarp();  // the scratch is free
#pragma unroll
    for (int first = 0; first < kTokens; first += kAtOnce) {
      if (first == done) stash<kAtOnce>(scratch, sums + first / kFragmentTokens);
    }
    __syncwarp();  // the sums are stashed
    const TokenSeries tokens = {int64_t{corner.token} + done + lane() / 4, kFragmentTokens,
                                kAtOnce / kFragmentTokens};
    write_outputs<kQuadsInFlight<kTokens>>(job.product, feature, tokens, [&](int i) {
      return load_aligned<kQuad>(own + i * kFragmentTokens * kFeaturesOfWarp);
    });
  }
}

// Each block of the cluster adds up some of the fragments, always in the order of the ranks.
template <int kTokens>
__device__ __forceinline__ void write_shared_tile(const HopperProduct& job, Corner corner, int warp,
                                                  int rank, const TileSums<kTokens>& sums) {
  const int splits = job.tiling.splits;
  const uint32_t scratch = warp * kTokens * kScratchRowBytes;
  ptx::sync_threads<1>(job.tiling.warps * kWarpSize);  // no warp still reads the stages
  stash<kTokens>(scratch, sums);
  ptx::sync_cluster();  // every block's sums are stashed
  const int first = ((rank + warp) & (splits - 1)) * kFragmentTokens,
            step = splits * kFragmentTokens;
  const uint32_t feature = corner.feature + warp * kFeaturesOfWarp + lane() % 4 * kQuad;
  const float* own = locate_quad(scratch, first + lane() / 4, lane() % 4);
  const TokenSeries tokens = {int64_t{corner.token} + first + lane() / 4, step,
                              (kTokens - first + step - 1) / step};
  write_outputs<2>(job.product, feature, tokens, [&](int i) {
    const auto from = [&](int block) {
      const float4 part = ptx::load_from_block(own + i * step * kFeaturesOfWarp, block);
      return Quad{{part.x, part.y, part.z, part.w}};
    };
    return splits == 2 ? from(0) + from(1) : (from(0) + from(1)) + (from(2) + from(3));
  });
  ptx::sync_cluster();  // no block ends while another reads it
}

#endif  // ONNXQ_WARP_GROUPS

}  // namespace onnxq::cuda
