// A warp's tensor-core arithmetic: 32 features by some groups of eight tokens.
//
// The weights are the mma's 16-row operand, so that a few tokens waste little of it. An mma does
// not care which features or which of K fill its slots, as long as its operands agree. So lane 4r +
// q takes the features 4r to 4r + 3, and of each step the run from 8q: its codes are one word of
// the file's layout, and its activations one 16-byte load.
#pragma once

#include "epilogue.cuh"
#include "weight_stream.cuh"

namespace onnxq::cuda {

constexpr int kMmaTokens = 8;

#ifdef ONNXQ_TENSOR_CORES

// Of a lane's four features, 0 and 1 are rows r and r + 8 of the first mma, 2 and 3 of the second.
template <int kGroups>
using WarpSums = FragmentC[2][kGroups];

// The weights of one step, ready to multiply.
template <class F>
class StepWeights {
 public:
  __device__ __forceinline__ StepWeights(const WeightStream<F>& stream, int buffer, int step) {
    const FeatureWords offsets = stream.offsets(step * kBlocks, own_block());
    if constexpr (F::kFolded) {
      scales_[0] = stream.scales(step * kBlocks, own_block());
    } else {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) scales_[i] = stream.scales(step * kBlocks + i);
    }

    if constexpr (F::kBits == 4) {
      const uint4 words =
          ptx::load_matrices(stream.locate_chunk(buffer, lane() % 8, lane() / 8, step));
      unpack(0, {words.x, 0}, offsets);
      unpack(1, {words.y, 0}, offsets);
      unpack(2, {words.z, 0}, offsets);
      unpack(3, {words.w, 0}, offsets);
    } else if constexpr (F::kBits == kAnyWidth) {
#pragma unroll
      for (int feature = 0; feature < 4; ++feature) {
        const uint2 words = stream.load_run(buffer, feature, step);
#pragma unroll
        for (int i = 0; i < kRun / 2; ++i) {
          keep(feature, i, Unpacker<F>::centre(words, i, stream.bits(), offsets.at[feature]));
        }
      }
    } else {
      const uint8_t* run =
          stream.locate_chunk(buffer, lane() / 4, 0, 2 * step, lane() % 4 / 2) + lane() % 2 * kRun;
#pragma unroll
      for (int feature = 0; feature < 4; ++feature) {
        unpack(feature, ptx::load<uint2>(run + feature * kSliceRowBytes), offsets);
      }
    }
  }

  // `run` is the lane's run of the activations of token lane / 4.
  template <int kGroups>
  __device__ __forceinline__ void multiply(uint4 run, WarpSums<kGroups>& sums, int group) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (F::kFolded) {
        add_step(half, run, sums[half][group]);
      } else {
        // Blocks of 16 differ in scale within a step, so each takes a turn with the other zeroed.
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          FragmentC unscaled = {};
          add_step(half, block == own_block() ? run : uint4{}, unscaled);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float scale = float_from_bits(scales_[block].at[2 * half + i / 2]);
            sums[half][group].values[i] += scale * unscaled.values[i];
          }
        }
      }
    }
  }

 private:
  static constexpr int kBlocks = kStep / F::kSpan;

  __device__ __forceinline__ static int own_block() { return threadIdx.x % 4 * kRun / F::kSpan; }

  __device__ __forceinline__ void unpack(int feature, uint2 codes, const FeatureWords& offsets) {
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const int byte = i * F::kBits / 4;
      const uint32_t word = byte < 4 ? codes.x : codes.y;
      keep(feature, i, Unpacker<F>::centre(word, byte % 4, offsets.at[feature]));
    }
  }

  // Pair `i` of that feature's run, less its zero.
  __device__ __forceinline__ void keep(int feature, int i, Pair pair) {
    if constexpr (F::kFolded) pair = ptx::multiply_float16(pair, scales_[0].at[feature]);
    fragments_[feature / 2][i / 2].pairs[2 * (i % 2) + feature % 2] = pair;
  }

  __device__ __forceinline__ void add_step(int half, uint4 run, FragmentC& sums) const {
    ptx::mma<typename F::T>(fragments_[half][0], {{run.x, run.y}}, sums);
    ptx::mma<typename F::T>(fragments_[half][1], {{run.z, run.w}}, sums);
  }

  FragmentA fragments_[2][2];  // by half of the features, then by half of the run
  FeatureWords scales_[F::kFolded ? 1 : kBlocks];
};

// Sums pass through shared memory as [token][feature], so that they can be added across warps and
// indexed at run time. Quads move by the token, so that four tokens' stores miss each other's
// banks.
constexpr int kWarpQuads = kWarpFeatures / kQuad;
constexpr int kScratchTokens = 2 * kSliceBytes / (kWarpFeatures * sizeof(float));

__device__ __forceinline__ float* scratch_quad(uint8_t* scratch, int token, int quad) {
  return reinterpret_cast<float*>(scratch) + token * kWarpFeatures + (quad ^ (token & 6)) * kQuad;
}

// Stashes as many tokens as fit, from group `first`.
template <int kGroups>
__device__ __forceinline__ void stash_sums(uint8_t* scratch, const WarpSums<kGroups>& sums,
                                           int first = 0) {
#pragma unroll
  for (int group = 0; group < kGroups && group < kScratchTokens / kMmaTokens; ++group) {
    const FragmentC &low = sums[0][first + group], &high = sums[1][first + group];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = group * kMmaTokens + 2 * (lane() % 4) + i;
      store_aligned(scratch_quad(scratch, token, lane() / 4),
                    Quad{{low.values[i], low.values[2 + i], high.values[i], high.values[2 + i]}});
    }
  }
}

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda
