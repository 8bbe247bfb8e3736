// The shapes that the Hopper GEMM can take, and where each keeps what in shared memory.
#pragma once

#include "product.cuh"
#include "ring.cuh"

namespace onnxq::cuda {

// Four warps issue a wgmma together, on 16 features each.
constexpr int kGroupWarps = 4, kFeaturesOfWarp = 16;
constexpr int kMostGroups = 3, kMostClusterBlocks = 4;

// Both operands come in boxes whose rows are as long as TMA's swizzle: a slice of the codes, or a
// panel of the activations.
constexpr int kBoxRowBytes = 128;
constexpr int kPanelLength = kBoxRowBytes / sizeof(Float16);

// Beside each row of a slice are the aligned words that hold its scales, and then its zeros.
constexpr int kTableRowBytes = 32, kTableScaleWords = 5;

// A chunk is left out after every fourth row, so that the eight rows that a warp reads together
// miss each other's banks.
ONNXQ_SHARED constexpr uint32_t table_row_offset(uint32_t row) {
  return row * kTableRowBytes + row / 4 * kChunkBytes;
}

// With this many tokens, registers allow only two groups.
constexpr int kMostTokens = 256;

ONNXQ_SHARED constexpr int length_of_slice(int bits) { return kBoxRowBytes * 8 / bits; }

// Two blocks of so few tokens fit a multiprocessor, so one kernel can start during another.
ONNXQ_SHARED constexpr bool is_narrow(int tokens) { return tokens <= 32; }

// A few tokens are too little work for a barrier of their own.
ONNXQ_SHARED constexpr int panels_per_stage(int tokens, int bits) {
  return is_narrow(tokens) ? length_of_slice(bits) / kPanelLength : 1;
}

// Wider tiles need the registers that the producers can spare, which only a whole group can give.
ONNXQ_SHARED constexpr int producer_warps(int tokens) {
  return is_narrow(tokens) ? 2 : kGroupWarps;
}

// A warp's sums pass through shared memory on their way out, so many tokens at a time.
ONNXQ_SHARED constexpr int scratch_tokens(int tokens) { return tokens < 32 ? tokens : 32; }
constexpr int kScratchRowBytes = kFeaturesOfWarp * sizeof(float);

// Offsets in shared memory. The stages of activations come first.
struct HopperLayout {
  uint32_t codes, tables, scratch, weight_barriers, token_barriers, end;

  HopperLayout(const Tiling& tiling, int bits) {
    const int panel_bytes = tiling.tokens * kBoxRowBytes;
    codes = tiling.token_stages * panels_per_stage(tiling.tokens, bits) * panel_bytes;
    tables = codes + tiling.stages * tiling.features * kBoxRowBytes;
    scratch = tables + table_row_offset(tiling.stages * tiling.features);
    // A block that shares K has one tile, and keeps all its sums where the stages were.
    const uint32_t sums = tiling.warps * tiling.tokens * kScratchRowBytes;
    weight_barriers = tiling.splits > 1 ? (sums > scratch ? sums : scratch)
                                        : scratch + tiling.warps * scratch_tokens(tiling.tokens) *
                                                        kScratchRowBytes;
    token_barriers = weight_barriers + tiling.stages * kStageBarrierBytes;
    end = token_barriers + tiling.token_stages * kStageBarrierBytes;
  }
};

Tiling plan_hopper_gemm(const OnnxqQuantMatMul& op, const Card& card);
std::vector<Tiling> hopper_tilings(const OnnxqQuantMatMul& op, const Card& card);

// How many such blocks a multiprocessor holds.
int resident_hopper_blocks(const Tiling& tiling, int bits, const Card& card);

}  // namespace onnxq::cuda
