// Decode, and batches of up to 16 tokens at a time: bound by the bandwidth for the weights.
//
// A block takes 32 features, and its warps take turns at the slices of K, each with up to 8 KB in
// flight and no barrier until they add their sums. Tensor cores do the multiplying even for one
// token, because converting every weight to float32 would take longer than reading it. No two warps
// of a block use the same activations, so those go straight from L1 to registers.
#include <algorithm>

#include "warp_tile.cuh"

namespace onnxq::cuda {
namespace {

// Registers allow a multiprocessor this many warps. Blocks of 16 hold twice the scales.
template <int kSpan>
constexpr int kMostWarps = kSpan == kStep ? 12 : 8;

// Told that one block is enough, the assembler hoists loads until it must spill. Told nothing, it
// spills from the lightest kernels to fit more of them.
template <class F, int kGroups>
__global__ void __launch_bounds__(kMostWarps<F::kSpan>* kWarpSize, F::kBits == 8 && kGroups == 1)
    mma_gemv([[maybe_unused]] const Product product) {
#ifdef ONNXQ_TENSOR_CORES
  using T = typename F::T;
  constexpr int kSteps = F::kSliceLength / kStep;
  constexpr int kLookahead = kSteps < 8 / kGroups ? kSteps : 8 / kGroups;  // 32 registers at most
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const Tile tile = locate_tile(product, kWarpFeatures, kGroups * kMmaTokens);
  if (tile.tokens < 1) return;
  const int k_begin = static_cast<int>(tile.k_begin) + warp * F::kSliceLength;
  const int k_end = static_cast<int>(tile.k_end), stride = warps * F::kSliceLength;
  constexpr uint32_t kWarpBytes = WeightStream<F>::kBytes;
  WeightStream<F> stream(product.weight, tile, tile.feature, warp * kWarpBytes);

  ptx::let_next_kernel_start();
  wait_unless_weight_is_constant(product);
  stream.copy_codes(k_begin, 0);
  ptx::commit_copies();
  stream.fetch_table(k_begin);
  stream.copy_codes(k_begin + stride, 1);
  ptx::commit_copies();
  if (product.op.bias && threadIdx.x == 0) {
    ptx::prefetch(static_cast<const uint8_t*>(product.op.bias) +
                  tile.feature * type_bytes(product.op.type));
  }
  ptx::wait_for_previous_kernel();

  // A step past K keeps an earlier run, which meets a zero scale.
  const uint8_t* activations[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int64_t token = tile.row_for(group * kMmaTokens + lane() / 4);
    activations[group] = ptx::opaque(static_cast<const uint8_t*>(product.op.a) +
                                     (token * product.weight.k + lane() % 4 * kRun) * sizeof(T));
  }
  uint4 runs[kLookahead][kGroups] = {};
  const auto load_run = [&](int k, int step, int group) {
    const uint8_t* slice = ptx::opaque(activations[group] + k * sizeof(T));
    ptx::load_if(step * kStep < k_end - k, runs[step % kLookahead][group],
                 slice + step * kStep * sizeof(T));
  };
#pragma unroll
  for (int i = 0; i < kLookahead * kGroups; ++i) load_run(k_begin, i / kGroups, i % kGroups);

  WarpSums<kGroups> sums = {};
#pragma unroll 1
  for (int k = k_begin, buffer = 0; k < k_end; k += stride, buffer ^= 1) {
    stream.publish_table();
    ptx::wait_for_copies<1>();
    __syncwarp();  // the slice is complete
    stream.fetch_table(k + stride);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const StepWeights<F> weights(stream, buffer, step);
      const int ahead = step + kLookahead;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        weights.multiply(runs[step % kLookahead][group], sums, group);
        load_run(k + ahead / kSteps * stride, ahead % kSteps, group);
      }
    }
    __syncwarp();  // the slice is free; the lanes meet anyway
    stream.copy_codes(k + 2 * stride, buffer);
    ptx::commit_copies();
  }

  stash_sums(stream.scratch(), sums);
  __syncthreads();  // every warp's sums are stashed
  const int quad = threadIdx.x % kWarpQuads, first = threadIdx.x / kWarpQuads;
  const int step = blockDim.x / kWarpQuads;
  const TokenSeries tokens = {tile.token + first, step,
                              (kGroups * kMmaTokens - first + step - 1) / step};
  write_sums<1>(product, tile, tile.feature + quad * kQuad, tokens, [&](int i) {
    Quad total = {};
#pragma unroll 4
    for (int owner = 0; owner < warps; ++owner) {
      total = total + load_aligned<kQuad>(
                          scratch_quad(shared_at(owner * kWarpBytes), first + i * step, quad));
    }
    return total;
  });
#endif
}

Tiling plan_gemv(const OnnxqQuantMatMul& op, const Card& card) {
  const Weight weight(op.weight);
  const int by_registers = entry_span(weight) == kStep ? kMostWarps<kStep> : kMostWarps<16>;
  const int resident = std::min(by_registers, card.resident_blocks(stream_bytes(weight)));
  Tiling tiling = {kWarpFeatures, op.m <= kMmaTokens ? kMmaTokens : 2 * kMmaTokens};
  const int64_t tiles = count_tiles(op, tiling.features, tiling.tokens);
  // The warps of a block already split K, and take two slices each in the time of a second launch.
  if (weight.k > 2 * resident * slice_length(weight)) {
    tiling.splits = count_splits(weight.k, tiles, card.multiprocessors, 8 * slice_length(weight));
  }

  // As many warps as let all blocks run at once. Failing that, short blocks, for an even finish.
  constexpr int64_t kWarpsOfShortBlock = 4;
  const int64_t fitting = resident / ceil_div(tiles * tiling.splits, card.multiprocessors);
  const int64_t slices = ceil_div(weight.k, tiling.splits * slice_length(weight));
  const int64_t turns = ceil_div(slices, fitting >= 2 ? fitting : kWarpsOfShortBlock);
  tiling.warps = static_cast<int>(ceil_div(slices, turns));
  return tiling;
}

std::vector<Tiling> other_tilings(const OnnxqQuantMatMul& op, const Card& card) {
  std::vector<Tiling> tilings;
  Tiling tiling = plan_gemv(op, card);
  for (const int warps : {2, 3, 4, 6, 8}) {
    tiling.warps = warps;
    if (warps * stream_bytes(op.weight) <= card.shared_bytes_per_block) tilings.push_back(tiling);
  }
  return tilings;
}

void launch_gemv(const Product& product, const Tiling& tiling, void* stream) {
  const Geometry geometry = tile_geometry(product, tiling, tiling.warps * kWarpSize,
                                          tiling.warps * stream_bytes(product.weight));
  with_half_type(product.a_type, [&](auto element) {
    with_format<decltype(element)>(product.weight, [&](auto format) {
      using F = decltype(format);
      launch("the tensor-core GEMV", tiling.tokens == kMmaTokens ? mma_gemv<F, 1> : mma_gemv<F, 2>,
             geometry, stream, product);
    });
  });
}

}  // namespace

Method tensor_gemv() {
  return {"tensor-gemv", Reads::kHalves, plan_gemv, launch_gemv, other_tilings};
}

}  // namespace onnxq::cuda
