// Batches and prefill on mma.m16n8k16, and the choice of tile.
#include <algorithm>

#include "gemm_pipeline.cuh"

namespace onnxq::cuda {
namespace {

template <int kWarps, int kTokens>
struct MmaTile : TileShape<kWarps, kTokens, 2> {
  // Eight lanes read four chunks each of two tokens at once, so odd tokens swap halves of the
  // banks.
  __device__ __forceinline__ static int swizzle(int token) { return token % 2 * 4; }
};

// Tiles are wider than tall because a feature takes a quarter of a token's bytes from L2.
using SmallTile = MmaTile<4, 64>;
using LargeTile = MmaTile<8, 128>;

// How many blocks registers allow a multiprocessor. Blocks of 16 hold twice the scales.
template <class S, int kSpan>
constexpr int kResident = std::is_same_v<S, LargeTile> ? 1
                          : kSpan == kStep             ? 3
                                                       : 2;

template <class F, class S>
__global__ void __launch_bounds__(S::kThreads, kResident<S, F::kSpan>)
    mma_gemm([[maybe_unused]] const Product product) {
#ifdef ONNXQ_TENSOR_CORES
  GemmPipeline<F, S> pipeline(product);
  WarpSums<S::kGroups> sums = {};
#pragma unroll 1
  while (pipeline.next_stage()) {
#pragma unroll 1  // a step has work enough to overlap, and more would spill registers
    for (int step = 0; step < kStageSteps; ++step) {
      const StepWeights<F> weights(pipeline.stream(), pipeline.buffer(), pipeline.slice_step(step));
      const uint8_t* runs = pipeline.activations(lane() / 4, 4 * step, lane() % 4);
#pragma unroll
      for (int group = 0; group < S::kGroups; ++group) {
        weights.multiply(ptx::load<uint4>(runs + group * kMmaTokens * kPanelRowBytes), sums, group);
      }
    }
  }
  pipeline.write(sums);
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
  const int by_registers =
      entry_span(op.weight) == kStep ? kResident<SmallTile, kStep> : kResident<SmallTile, 16>;
  const int resident =
      std::min(by_registers, card.resident_blocks(SmallTile::shared_bytes(op.weight)));
  return {SmallTile::kFeatures, SmallTile::kTokens,
          count_splits(op.weight.k, small_tiles, resident * card.multiprocessors, kShortestSplit)};
}

template <class F>
void launch_format(const Product& product, const Tiling& tiling, void* stream) {
  if constexpr (F::kIsFloat16 && !F::kFolded) {
    using Folded = Format<Float16, F::kBits, F::kSpan, true>;
    if (folds_scales(product.op)) return launch_format<Folded>(product, tiling, stream);
  }
  if constexpr (kHasLargeTile<F>) {
    if (tiling.tokens == LargeTile::kTokens) {
      return launch_gemm<LargeTile>(mma_gemm<F, LargeTile>, product, tiling, stream);
    }
  }
  launch_gemm<SmallTile>(mma_gemm<F, SmallTile>, product, tiling, stream);
}

void launch_tiles(const Product& product, const Tiling& tiling, void* stream) {
  if (tiling.tokens == LargeTile::kTokens && folds_scales(product.op) && current_card().has_wgmma) {
    return launch_wgmma_gemm(product, tiling, stream);
  }
  with_format(product.op,
              [&](auto format) { launch_format<decltype(format)>(product, tiling, stream); });
}

}  // namespace

Method tensor_gemm() { return {plan_gemm, launch_tiles}; }

}  // namespace onnxq::cuda
