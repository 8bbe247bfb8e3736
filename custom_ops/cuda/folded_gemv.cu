// Up to eight tokens, for the usual weight: 4 bits, float16 scales and rows of whole slices. It is
// tensor_gemv.cu with less to do for each code.
#include <algorithm>

#include "epilogue.cuh"
#include "folded_slices.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kTokens = 8, kMostWarps = 8;

template <class S>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
    multiply_folded([[maybe_unused]] const Product product) {
#ifdef ONNXQ_TENSOR_CORES
  ptx::let_next_kernel_start();
  const Weight& weight = product.weight;
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int slices = weight.k / kSliceLength;
  const int64_t feature = int64_t{blockIdx.x} * S::kRows;
  const auto stage_at = [&](int turn) {
    return warp * S::kWarpBytes + turn % kSliceStages * S::kStageBytes;
  };
  wait_unless_weight_is_constant(product);
#pragma unroll
  for (int turn = 0; turn < kSliceStages; ++turn) {
    request_slice<S>(weight, feature, warp + turn * warps, stage_at(turn));
  }
  ptx::wait_for_previous_kernel();

  // Tokens past M repeat the last.
  const Float16* own_runs = static_cast<const Float16*>(product.op.a) +
                            lesser<int64_t>(lane() / 4, product.op.m - 1) * weight.k +
                            lane() % 4 * kRun;
  uint4 runs[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::load_if(warp < slices, runs[step], own_runs + warp * kSliceLength + step * kStep);
  }
  FragmentC sums[S::kRows / kMmaRows] = {};
#pragma unroll 1
  for (int slice = warp, turn = 0; slice < slices; slice += warps, ++turn) {
    ptx::wait_for_copies<kSliceStages - 1>();
    __syncwarp();  // the slice is complete
    multiply_slice<S>(weight, stage_at(turn), slice, runs,
                      own_runs + (slice + warps) * kSliceLength, slice + warps < slices, sums);
    __syncwarp();  // the slice is free; the lanes meet anyway
    request_slice<S>(weight, feature, slice + kSliceStages * warps, stage_at(turn));
  }

  const auto sums_of = [](int owner) {
    return reinterpret_cast<float*>(shared_at(owner * S::kWarpBytes));
  };
#pragma unroll
  for (int i = 0; i < S::kRows / kMmaRows * 4; ++i) {
    const int token = 2 * (lane() % 4) + i % 2, row = i / 2 * 8 + lane() / 4;
    ptx::store(sums_of(warp) + token * S::kSumStride + row, sums[i / 4].values[i % 4]);
  }
  __syncthreads();  // every warp's sums are stashed
  const int token = threadIdx.x % kTokens;
#pragma unroll 1
  for (int quad = threadIdx.x / kTokens; quad < S::kRows / kQuad; quad += blockDim.x / kTokens) {
    write_outputs<1>(product, feature + quad * kQuad, {token, 1, 1}, [&](int) {
      Quad total = {};
#pragma unroll 4
      for (int owner = 0; owner < warps; ++owner) {
        total = total + load_aligned<kQuad>(sums_of(owner) + token * S::kSumStride + quad * kQuad);
      }
      return total;
    });
  }
#endif
}

Tiling with_warps(const OnnxqQuantMatMul& op, int rows, int warps) {
  return {rows, kTokens, 1, static_cast<int>(std::min<int64_t>(warps, op.weight.k / kSliceLength))};
}

// Tall tiles read the activations half as often, if there are enough of them to fill the card.
Tiling plan_gemv(const OnnxqQuantMatMul& op, const Card& card) {
  const bool tall = op.weight.n >= 4 * kMmaRows * int64_t{card.multiprocessors};
  return tall ? with_warps(op, 2 * kMmaRows, kMostWarps / 2) : with_warps(op, kMmaRows, kMostWarps);
}

std::vector<Tiling> other_tilings(const OnnxqQuantMatMul& op, const Card&) {
  std::vector<Tiling> tilings;
  for (const int rows : {kMmaRows, 2 * kMmaRows}) {
    for (int warps = 2; warps <= kMostWarps; warps *= 2)
      tilings.push_back(with_warps(op, rows, warps));
  }
  return tilings;
}

void launch_gemv(const Product& product, const Tiling& tiling, void* stream) {
  const Geometry geometry =
      tile_geometry(product, tiling, tiling.warps * kWarpSize,
                    tiling.warps * kSliceStages * stage_bytes(tiling.features));
  with_one_of<kMmaRows, 2 * kMmaRows>(tiling.features, [&](auto rows) {
    with_one_of<32, 128>(product.weight.block_size, [&](auto block_size) {
      using S = Slices<decltype(rows)::value, decltype(block_size)::value>;
      launch("the folded GEMV", multiply_folded<S>, geometry, stream, product);
    });
  });
}

}  // namespace

bool suits_folded_gemv(const OnnxqQuantMatMul& op) {
  const Weight weight(op.weight);
  const bool has_aligned_zeros =
      !weight.zeros || (is_aligned(weight.zeros, 4) && weight.zero_stride % 4 == 0);
  return op.m <= kTokens && weight.bits == 4 && weight.scale_type == ONNXQ_FLOAT16 &&
         (weight.block_size == 32 || weight.block_size == 128) && weight.k % kSliceLength == 0 &&
         is_aligned(weight.scales, kChunkBytes) && has_aligned_zeros;
}

Method folded_gemv() {
  return {"folded-gemv", Reads::kFloat16, plan_gemv, launch_gemv, other_tilings};
}

}  // namespace onnxq::cuda
