// QuantizeDequantize. A team of threads finds a group's range, then reads it again (from cache) to
// round it. The team is part of a warp for a short group, and a block for a long one. A few very
// long groups are cut into parts, with one launch to measure the parts and one to round them.
#include <algorithm>

#include "../common/grids.h"
#include "../common/philox.h"
#include "elements.cuh"
#include "kernels.h"
#include "launch.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kQuad = 4;  // Philox makes the noise of four elements at once
constexpr int64_t kLongestForWarp = 512;
constexpr int64_t kShortestPart = 8192;

enum class Pass { kWholeGroups, kMeasureParts, kRoundParts };

struct Rounding {
  OnnxqRound op;
  int64_t groups, groups_per_row;
  int64_t part_size;
  int parts;       // of each group; gridDim.y
  int team_shift;  // log2 of the threads that share a part
  bool by_quads;
  Pass pass;
  float2* part_ranges;  // [groups, parts]
};

Rounding plan_rounding(const OnnxqRound& op) {
  Rounding plan = {};
  plan.op = op;
  plan.groups_per_row = ceil_div(op.columns, op.group_size);
  plan.groups = op.rows * plan.groups_per_row;
  const int quad_bytes = kQuad * type_bytes(op.type);
  plan.by_quads = op.columns % kQuad == 0 && op.group_size % kQuad == 0 &&
                  is_aligned(op.input, quad_bytes) && is_aligned(op.output, quad_bytes);

  constexpr int64_t kBlocksPerMultiprocessor = 8;
  const int64_t wanted = kBlocksPerMultiprocessor * current_card().multiprocessors / plan.groups;
  const int64_t parts = std::max<int64_t>(1, std::min(wanted, op.group_size / kShortestPart));
  plan.part_size = round_up(ceil_div(op.group_size, parts), kQuad);
  plan.parts = static_cast<int>(ceil_div(op.group_size, plan.part_size));

  const int64_t team = op.group_size > kLongestForWarp
                           ? kThreads
                           : std::min<int64_t>(kWarpSize, ceil_div(op.group_size, kQuad));
  while (1 << plan.team_shift < team) ++plan.team_shift;
  return plan;
}

struct Span {
  int64_t begin, end;  // flat indices
};

__device__ __forceinline__ Span part_of_group(const Rounding& plan, int64_t group) {
  if (group >= plan.groups) return {0, 0};
  const OnnxqRound& op = plan.op;
  int64_t begin = group * op.group_size, size = op.group_size;
  if (plan.groups_per_row * op.group_size != op.columns) {
    const int64_t row = group / plan.groups_per_row;
    const int64_t column = (group - row * plan.groups_per_row) * op.group_size;
    begin = row * op.columns + column;
    size = lesser(size, op.columns - column);
  }
  const int64_t offset = blockIdx.y * plan.part_size;
  return {begin + offset, begin + lesser(size, offset + plan.part_size)};
}

// A range is (minimum, maximum). NaNs are left out of it.
__device__ __forceinline__ float2 join(float2 a, float2 b) {
  return {fminf(a.x, b.x), fmaxf(a.y, b.y)};
}

__device__ __forceinline__ float2 join_across_team(float2 range, int team) {
  for (int distance = lesser(team, kWarpSize) / 2; distance > 0; distance /= 2) {
    range = join(range, {__shfl_xor_sync(kWholeWarp, range.x, distance),
                         __shfl_xor_sync(kWholeWarp, range.y, distance)});
  }
  if (team <= kWarpSize) return range;
  float2* of_warps = reinterpret_cast<float2*>(ptx::shared_memory());
  if (threadIdx.x % kWarpSize == 0) ptx::store(of_warps + threadIdx.x / kWarpSize, range);
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) range = join(range, ptx::load<float2>(of_warps + warp));
  __syncthreads();  // before the next group overwrites them
  return range;
}

template <int kWidth>
__device__ __forceinline__ Floats<kWidth> noise_from(const OnnxqRound& op, int64_t index) {
  if constexpr (kWidth == 1) {
    return {{noise_at(op.seed, op.site, index)}};
  } else {
    const PhiloxWords words = noise_words(op.seed, op.site, index >> 2);
    return {{uniform_from_word(words.word[0]), uniform_from_word(words.word[1]),
             uniform_from_word(words.word[2]), uniform_from_word(words.word[3])}};
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads) round_groups(const Rounding plan) {
  const OnnxqRound& op = plan.op;
  const T* input = static_cast<const T*>(op.input);
  const GridKind kind = grid_kind(op);
  const int team = 1 << plan.team_shift, teams = kThreads >> plan.team_shift;
  const int member = threadIdx.x & (team - 1), stride = team * kWidth;

  // The whole block takes every turn, even past the last group, so that its barriers are met.
  for (int64_t first = int64_t{blockIdx.x} * teams; first < plan.groups;
       first += int64_t{gridDim.x} * teams) {
    const int64_t group = first + (threadIdx.x >> plan.team_shift);
    const Span span = part_of_group(plan, group);
    const int64_t own = span.begin + member * kWidth;

    float2 range = {INFINITY, -INFINITY};
    if (plan.pass == Pass::kRoundParts) {
      for (int part = member; part < plan.parts; part += team) {
        range = join(range, ptx::load<float2>(plan.part_ranges + group * plan.parts + part));
      }
    } else {
#pragma unroll 4
      for (int64_t index = own; index < span.end; index += stride) {
        const Floats<kWidth> values = load_aligned<kWidth>(input + index);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) range = join(range, {values.at[i], values.at[i]});
      }
    }
    range = join_across_team(range, team);
    if (plan.pass == Pass::kMeasureParts) {
      if (member == 0) ptx::store(plan.part_ranges + group * plan.parts + blockIdx.y, range);
      continue;
    }

    const Grid grid = fit_grid(kind, op.bits, range.x, range.y);
#pragma unroll 1
    for (int64_t index = own; index < span.end; index += stride) {
      Floats<kWidth> values = load_aligned<kWidth>(input + index), noise = {};
      if (op.stochastic) noise = noise_from<kWidth>(op, index);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        values.at[i] = round_to_grid(kind, grid, values.at[i], op.stochastic, noise.at[i]);
      }
      store_aligned(static_cast<T*>(op.output) + index, values);
    }
  }
}

void launch_pass(Rounding plan, Pass pass, void* stream) {
  plan.pass = pass;
  Geometry geometry = striding_geometry(plan.groups, kThreads >> plan.team_shift, kThreads);
  geometry.shared_bytes = kWarps * sizeof(float2);
  geometry.layers = plan.parts;
  with_type(plan.op.type, [&](auto element) {
    using T = decltype(element);
    launch("QuantizeDequantize", plan.by_quads ? round_groups<T, kQuad> : round_groups<T, 1>,
           geometry, stream, plan);
  });
}

bool is_empty(const OnnxqRound& op) { return op.rows == 0 || op.columns == 0; }

}  // namespace

size_t workspace_bytes(const OnnxqRound& op) {
  if (is_empty(op)) return 0;
  const Rounding plan = plan_rounding(op);
  return plan.parts == 1 ? 0 : plan.groups * plan.parts * sizeof(float2);
}

void quantize_dequantize(const OnnxqRound& op, const Launch& on) {
  if (is_empty(op)) return;
  Rounding plan = plan_rounding(op);
  if (plan.parts == 1) return launch_pass(plan, Pass::kWholeGroups, on.stream);
  plan.part_ranges = static_cast<float2*>(on.workspace);
  launch_pass(plan, Pass::kMeasureParts, on.stream);
  launch_pass(plan, Pass::kRoundParts, on.stream);
}

}  // namespace onnxq::cuda
