// Batches and prefill on mma.m16n8k16, and the choice of tile.
#include <algorithm>

#include "gemm_pipeline.cuh"

namespace onnxq::cuda {
namespace {

// Tiles are wider than tall because a feature takes a quarter of a token's bytes from L2.
using SmallTile = TileShape<4, 64>;
using LargeTile = TileShape<8, 128>;

// How many blocks registers allow a multiprocessor. Blocks of 16 hold twice the scales.
template <class S, int kSpan>
constexpr int kResident = std::is_same_v<S, LargeTile> ? 1
                          : kSpan == kStep             ? 3
                                                       : 2;

template <class F, class S>
__global__ void __launch_bounds__(S::kThreads, kResident<S, F::kSpan>)
    mma_gemm([[maybe_unused]] const Product product) {
#ifdef ONNXQ_TENSOR_CORES
  const Tile tile = locate_tile(product, S::kFeatures, S::kTokens);
  if (tile.tokens < 1) return;
  GemmPipeline<F, S> pipeline(product, tile);
  WarpSums<S::kGroups> sums = {};
#pragma unroll 1
  while (pipeline.next_stage()) {
#pragma unroll 1  // a step has work enough to overlap, and more would spill registers
    for (int step = 0; step < kStageSteps; ++step) {
      const StepWeights<F> weights(pipeline.stream(), pipeline.buffer(), pipeline.slice_step(step));
      const uint8_t* runs = pipeline.activations(lane() / 4, 4 * step, lane() % 4);
#pragma unroll
      for (int group = 0; group < S::kGroups; ++group) {
        weights.multiply(ptx::load<uint4>(runs + group * kMmaTokens * kStageRowBytes), sums, group);
      }
    }
  }
  pipeline.write(sums);
#endif
}

// Folding spares four float32 operations for every two mma. With float16 scales it gives just the
// weights that Dequantize would in float16; float32 scales would lose their range.
bool folds_scales(const OnnxqWeight& weight) { return weight.scale_type == ONNXQ_FLOAT16; }

// Only folded scales leave the registers that it needs.
bool has_large_tile(const OnnxqWeight& weight, const Card& card) {
  return folds_scales(weight) && LargeTile::shared_bytes(weight) <= card.shared_bytes_per_block;
}

Tiling small_tiling(const OnnxqQuantMatMul& op, const Card& card) {
  constexpr int64_t kShortestSplit = 512;
  const int by_registers =
      entry_span(op.weight) == kStep ? kResident<SmallTile, kStep> : kResident<SmallTile, 16>;
  const int resident =
      std::min(by_registers, card.resident_blocks(SmallTile::shared_bytes(op.weight)));
  const int64_t tiles = count_tiles(op, SmallTile::kFeatures, SmallTile::kTokens);
  return {SmallTile::kFeatures, SmallTile::kTokens,
          count_splits(op.weight.k, tiles, resident * card.multiprocessors, kShortestSplit)};
}

constexpr Tiling kLargeTiling = {LargeTile::kFeatures, LargeTile::kTokens};

Tiling plan_gemm(const OnnxqQuantMatMul& op, const Card& card) {
  const int64_t small_tiles = count_tiles(op, SmallTile::kFeatures, SmallTile::kTokens);
  const int64_t large_tiles = count_tiles(op, LargeTile::kFeatures, LargeTile::kTokens);
  // A large tile does the work of four small ones in about the time of three.
  const bool large_is_faster = 3 * ceil_div(large_tiles, card.multiprocessors) <=
                               ceil_div(small_tiles, card.multiprocessors);
  return large_is_faster && has_large_tile(op.weight, card) ? kLargeTiling : small_tiling(op, card);
}

std::vector<Tiling> both_tilings(const OnnxqQuantMatMul& op, const Card& card) {
  if (!has_large_tile(op.weight, card)) return {};
  return {small_tiling(op, card), kLargeTiling};
}

template <class S, bool kFolded>
void launch_shape(const Product& product, const Tiling& tiling, void* stream) {
  const Geometry geometry =
      tile_geometry(product, tiling, S::kThreads, S::shared_bytes(product.weight));
  with_format<Float16, kFolded>(product.weight, [&](auto format) {
    launch("the tensor-core GEMM", mma_gemm<decltype(format), S>, geometry, stream, product);
  });
}

void launch_gemm(const Product& product, const Tiling& tiling, void* stream) {
  if (tiling.tokens == LargeTile::kTokens) {
    launch_shape<LargeTile, true>(product, tiling, stream);
  } else if (folds_scales(product.weight)) {
    launch_shape<SmallTile, true>(product, tiling, stream);
  } else {
    launch_shape<SmallTile, false>(product, tiling, stream);
  }
}

}  // namespace

Method tensor_gemm() {
  return {"tensor-gemm", Reads::kFloat16, plan_gemm, launch_gemm, both_tilings};
}

}  // namespace onnxq::cuda
