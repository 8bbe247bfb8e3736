// The choice of the Hopper GEMM's tile and split, by a model of its time.
#include <algorithm>

#include "hopper_tiling.cuh"

namespace onnxq::cuda {
namespace {

// Short pipelines leave room for the next kernel. A group that has the multiprocessor to itself
// needs a long one.
Tiling with_stages(int tokens, int groups, int splits) {
  Tiling tiling = {groups * kGroupWarps * kFeaturesOfWarp, tokens, splits, groups * kGroupWarps};
  const auto stages = [&](int of_weights, int of_tokens) {
    tiling.stages = of_weights;
    tiling.token_stages = of_tokens;
    return tiling;
  };
  if (is_narrow(tokens)) return stages(2, 2);
  if (tokens == 64) return groups == kMostGroups ? stages(2, 4) : stages(5, 12);
  return tokens == 128 ? stages(3, 6) : stages(2, 5);
}

std::vector<Tiling> shapes(const OnnxqQuantMatMul& op) {
  const int64_t slices = ceil_div(op.weight.k, length_of_slice(op.weight.bits));
  std::vector<Tiling> tilings;
  for (int tokens = 16; tokens < kMostTokens; tokens *= 2) {
    for (int groups = 1; groups <= kMostGroups; ++groups) {
      for (int splits = 1; splits <= kMostClusterBlocks && splits <= slices; splits *= 2) {
        tilings.push_back(with_stages(tokens, groups, splits));
      }
    }
    if (tokens >= op.m) return tilings;
  }
  tilings.push_back(with_stages(kMostTokens, 2, 1));
  return tilings;
}

// In microseconds, on the busiest multiprocessor. The constants are fitted to the sweeps in
// tests/cuda/hopper_sweeps.txt.
double estimate(const OnnxqQuantMatMul& op, const Tiling& tiling, const Card& card) {
  // Clusters of four leave a few multiprocessors of each cluster of the chip unused.
  const int usable = tiling.splits == kMostClusterBlocks
                         ? std::max(card.multiprocessors * 9 / 10, 1)
                         : card.multiprocessors;
  const int64_t blocks =
      ceil_div(count_tiles(op, tiling.features, tiling.tokens) * tiling.splits, usable);
  const int64_t waves = ceil_div(blocks, resident_hopper_blocks(tiling, op.weight.bits, card));

  // For 256 of K: a group dequantizes and multiplies, or only multiplies if that takes longer; a
  // block fetches activations; and the blocks that run together wait for one latency.
  const double tokens = tiling.tokens;
  const double group = std::max(0.25 + 0.0025 * tokens, 0.004 * tokens);
  const double block = tiling.warps / kGroupWarps * group + 0.001 * tokens, latency = 0.3;
  const double slices = ceil_div(op.weight.k, 256 * tiling.splits);
  const double ending = 0.01 * tokens + (tiling.splits > 1 ? 1.0 : 0.0);
  return slices * (blocks * block + waves * latency) + waves * ending;
}

}  // namespace

int resident_hopper_blocks(const Tiling& tiling, int bits, const Card& card) {
  const int warps_by_registers = is_narrow(tiling.tokens) ? 28 : 16;
  return std::min(warps_by_registers / (tiling.warps + producer_warps(tiling.tokens)),
                  card.resident_blocks(HopperLayout(tiling, bits).end));
}

Tiling plan_hopper_gemm(const OnnxqQuantMatMul& op, const Card& card) {
  const std::vector<Tiling> tilings = shapes(op);
  return *std::min_element(tilings.begin(), tilings.end(), [&](const auto& a, const auto& b) {
    return estimate(op, a, card) < estimate(op, b, card);
  });
}

// The shapes that the model puts near its choice, each also with a pipeline of another depth.
std::vector<Tiling> hopper_tilings(const OnnxqQuantMatMul& op, const Card& card) {
  const double limit = 1.4 * estimate(op, plan_hopper_gemm(op, card), card);
  std::vector<Tiling> tilings;
  for (Tiling tiling : shapes(op)) {
    if (estimate(op, tiling, card) > limit) continue;
    tilings.push_back(tiling);
    tiling.stages = tiling.stages == 2 ? 3 : 2;
    tiling.token_stages = is_narrow(tiling.tokens) ? 3 : 4;
    tilings.push_back(tiling);
  }
  return tilings;
}

}  // namespace onnxq::cuda
