// The Hopper GEMM's work, and the two warps that fetch its operands.
#pragma once

#include "hopper_tiling.cuh"

namespace onnxq::cuda {

struct HopperProduct {
  CUtensorMap tokens, codes;
  Product product;
  Tiling tiling;
  HopperLayout layout;
  uint32_t tiles, token_tiles;
  int slices;
  // Blocks that run together share one operand and pass over the other, which L2 must hold.
  bool tokens_fastest;
};

#ifdef ONNXQ_WARP_GROUPS

// A cluster takes every so many tiles, and each of its blocks a share of the slices.
struct HopperShare {
  uint32_t first_tile, tile_step;
  int rank, first_slice, end_slice;

  __device__ __forceinline__ explicit HopperShare(const HopperProduct& job) {
    const int shift = job.tiling.splits / 2;  // of 1, 2 or 4
    first_tile = blockIdx.x >> shift;
    tile_step = gridDim.x >> shift;
    rank = blockIdx.x & (job.tiling.splits - 1);
    first_slice = job.slices * rank >> shift;
    end_slice = job.slices * (rank + 1) >> shift;
  }
};

struct Corner {
  uint32_t feature, token;
};

__device__ __forceinline__ Corner corner_of(const HopperProduct& job, uint32_t tile) {
  const uint32_t across = job.tokens_fastest ? job.token_tiles : job.product.feature_tiles;
  const uint32_t slow = tile / across, fast = tile - slow * across;
  return {(job.tokens_fastest ? slow : fast) * job.tiling.features,
          (job.tokens_fastest ? fast : slow) * job.tiling.tokens};
}

// Eight lanes take a row, a word each. Every fourth row is aligned alike, so a lane keeps to those.
template <int kBits>
__device__ __forceinline__ void copy_table(const HopperProduct& job, uint32_t feature, int slice,
                                           int stage) {
  constexpr int kRowWords = kTableRowBytes / 4, kRowsAtOnce = kWarpSize / kRowWords;
  const Weight& weight = job.product.weight;
  const int row = lane() / kRowWords, word = lane() % kRowWords;
  const bool of_scales = word < kTableScaleWords;
  const uint8_t* table = of_scales ? static_cast<const uint8_t*>(weight.scales) : weight.zeros;
  const uint32_t stride = of_scales ? weight.scale_stride : weight.zero_stride;
  const uint32_t entry_bits = of_scales ? 16 : kBits;

  const uint32_t first_k = slice * length_of_slice(kBits);
  const uint32_t last_k = lesser<uint32_t>(first_k + length_of_slice(kBits), weight.k) - 1;
  const uint32_t first_byte = row * stride + (first_k >> weight.block_shift) * entry_bits / 8;
  const uint32_t last_byte = row * stride + (last_k >> weight.block_shift) * entry_bits / 8;
  const uint32_t own_byte = (first_byte & ~3) + 4 * (of_scales ? word : word - kTableScaleWords);
  const int rows_left = lesser<uint32_t>(weight.n - feature, job.tiling.features) - row;
  int rows = table && own_byte <= last_byte ? rows_left : 0;

  const uint8_t* source = table + uint64_t{feature} * stride + own_byte;
  uint32_t own = job.layout.tables + table_row_offset(stage * job.tiling.features) + 4 * lane();
#pragma unroll 1
  for (int warp = 0; warp < job.tiling.warps; ++warp) {
#pragma unroll
    for (int i = 0; i < kFeaturesOfWarp; i += kRowsAtOnce) {
      ptx::copy_word_async_if(i < rows, shared_at(own + table_row_offset(i)), source);
      source = ptx::opaque(source + kRowsAtOnce * stride);
    }
    rows -= kFeaturesOfWarp;
    own += table_row_offset(kFeaturesOfWarp);
  }
}

// A stage of weights is filled once its box has come, and the words of every lane.
constexpr int kArrivalsOfWeights = 1 + kWarpSize;

template <int kBits>
__device__ __forceinline__ void produce_weights(const HopperProduct& job, Ring ring) {
  const HopperShare share(job);
  const int box_bytes = job.tiling.features * kBoxRowBytes;
  wait_unless_weight_is_constant(job.product);
  for (uint32_t tile = share.first_tile; tile < job.tiles; tile += share.tile_step) {
    const uint32_t feature = corner_of(job, tile).feature;
#pragma unroll 1
    for (int slice = share.first_slice; slice < share.end_slice; ++slice, ring.advance()) {
      Barrier* filled = ring.wait_until_free();
      if (lane() == 0) {
        ptx::arrive_expecting(filled, box_bytes);
        ptx::copy_box(shared_at(job.layout.codes + ring.stage() * box_bytes), &job.codes,
                      slice * kBoxRowBytes, feature, filled);
      }
      copy_table<kBits>(job, feature, slice, ring.stage());
      ptx::arrive_after_copies(filled);
    }
  }
  ptx::wait_for_all_copies();
}

// For one thread. Past K and M, TMA writes zeros.
template <int kTokens, int kBits>
__device__ __forceinline__ void produce_tokens(const HopperProduct& job, Ring ring) {
  constexpr int kPanels = panels_per_stage(kTokens, kBits), kPanelBytes = kTokens * kBoxRowBytes;
  const HopperShare share(job);
  ptx::prefetch_map(&job.tokens);
  ptx::wait_for_previous_kernel();
  for (uint32_t tile = share.first_tile; tile < job.tiles; tile += share.tile_step) {
    const uint32_t token = corner_of(job, tile).token;
#pragma unroll 1
    for (int k = share.first_slice * length_of_slice(kBits);
         k < share.end_slice * length_of_slice(kBits); k += kPanels * kPanelLength) {
      Barrier* filled = ring.wait_until_free();
      ptx::arrive_expecting(filled, kPanels * kPanelBytes);
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        ptx::copy_box(shared_at((ring.stage() * kPanels + i) * kPanelBytes), &job.tokens,
                      k + i * kPanelLength, token, filled);
      }
      ring.advance();
    }
  }
}

#endif  // ONNXQ_WARP_GROUPS

}  // namespace onnxq::cuda
