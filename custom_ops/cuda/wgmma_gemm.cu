// The large tile on Hopper, where mma.m16n8k16 cannot keep the tensor cores busy. Weights are still
// dequantized in registers, while the products of the step before run in the background.
#include "gemm_pipeline.cuh"
#include "wgmma_descriptor.h"

namespace onnxq::cuda {

// With a third stage, the last products of one stage may still run during the next one's barrier.
struct WgmmaTile : TileShape<8, 128, 3> {
  // The one that wgmma expects.
  __device__ __forceinline__ static int swizzle(int token) { return token % 8; }
};

namespace {

#ifdef ONNXQ_WARP_GROUPS

constexpr int kMmaLength = 16;

// What a descriptor gains from the start of a stage to column `k`: it counts in chunks.
__device__ __forceinline__ int descriptor_step(int k) {
  const int byte = k * sizeof(Float16);
  return (byte / kPanelRowBytes * WgmmaTile::kPanelBytes + byte % kPanelRowBytes) / kChunkBytes;
}

// wgmma reads the activations itself, so K must keep its order: lane 4r + q takes codes 2q and
// 2q + 1 of every eight. `fragments` are by half of the features, then by half of the step.
template <class F>
__device__ __forceinline__ void dequantize_in_order(const WeightStream<F>& stream, int buffer,
                                                    int step, FragmentA (&fragments)[2][2]) {
  constexpr int kBlocks = kStep / F::kSpan, kRuns = kStep / kRun;
  FeatureWords scales[kBlocks], offsets[kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    scales[i] = stream.scales(step * kBlocks + i);
    offsets[i] = stream.offsets(step * kBlocks + i);
  }
  const int own_byte = lane() % 4 * F::kBits / 4;  // of a run
#pragma unroll
  for (int feature = 0; feature < 4; ++feature) {
    const int row = feature * kSliceRowBytes;
    Vector<uint32_t, kRuns> words;  // of each run, the one with the lane's codes
    if constexpr (F::kBits == 4) {
      words = ptx::load<decltype(words)>(stream.locate_chunk(buffer, lane() / 4, 0, step) + row);
    } else {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const uint8_t* chunk = stream.locate_chunk(buffer, lane() / 4, 0, 2 * step + run / 2) + row;
        words.at[run] = ptx::load<uint32_t>(chunk + run % 2 * kRun + own_byte / 4 * 4);
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int block = run * kRun / F::kSpan;
      Pair& pair = fragments[feature / 2][run / 2].pairs[2 * (run % 2) + feature % 2];
      pair = Unpacker<F>::centre(words.at[run], own_byte % 4, offsets[block].at[feature]);
      pair = ptx::multiply_float16(pair, scales[block].at[feature]);
      ptx::pin(pair);
    }
  }
}

__device__ __forceinline__ void pin_sums(WarpSums<WgmmaTile::kGroups>& sums) {
#pragma unroll
  for (int i = 0; i < 2 * WgmmaTile::kGroups * 4; ++i)
    ptx::pin(sums[i % 2][i / 8].values[i / 2 % 4]);
}

#endif  // ONNXQ_WARP_GROUPS

template <class F>
__global__ void __launch_bounds__(WgmmaTile::kThreads, 1)
    wgmma_gemm([[maybe_unused]] const Product product) {
#ifdef ONNXQ_WARP_GROUPS
  GemmPipeline<F, WgmmaTile> pipeline(product);
  WarpSums<WgmmaTile::kGroups> sums = {};
  FragmentA fragments[2][2][2];  // one step's are written while the last step's are in use
  pin_sums(sums);
#pragma unroll 1
  while (pipeline.next_stage([] { ptx::publish_to_wgmma(); })) {
    const uint64_t first = swizzled_matrix_descriptor(pipeline.stage_address());
#pragma unroll
    for (int step = 0; step < kStageSteps; ++step) {
      dequantize_in_order(pipeline.stream(), pipeline.buffer(), pipeline.slice_step(step),
                          fragments[step % 2]);
      ptx::begin_wgmmas();
#pragma unroll
      for (int part = 0; part < kStep / kMmaLength; ++part) {
        const uint64_t activations = first + descriptor_step(step * kStep + part * kMmaLength);
        ptx::wgmma(fragments[step % 2][0][part], activations, sums[0]);
        ptx::wgmma(fragments[step % 2][1][part], activations, sums[1]);
      }
      ptx::commit_wgmmas();
      ptx::wait_for_wgmmas<1>();
    }
  }
  ptx::wait_for_wgmmas<0>();
  pin_sums(sums);
  pipeline.write(sums);
#endif
}

}  // namespace

void launch_wgmma_gemm(const Product& product, const Tiling& tiling, void* stream) {
  with_format(product.op, [&](auto format) {
    using F = Format<Float16, decltype(format)::kBits, decltype(format)::kSpan, true>;
    launch_gemm<WgmmaTile>(wgmma_gemm<F>, product, tiling, stream);
  });
}

}  // namespace onnxq::cuda
