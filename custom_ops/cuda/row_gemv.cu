// One token, with its prologue, from sm_90 on. A step of a decoder is a chain of these.
//
// A block's rows of W are one run of memory, which plain bulk copies bring. Much or all of it is in
// shared memory before the previous kernel ends. Each activation then becomes two signed bytes with
// a scale for every 32, which is as exact as float16, so dp4a can multiply the codes as they are.
// A lane keeps one step of 32 activations for all rows.
#include <algorithm>

#include "epilogue.cuh"
#include "prologue.cuh"
#include "ring.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kMostWarps = 16, kMostStages = 16, kMostRows = 1024;
// One more warp fetches the bias and the residual, and another the weights.
constexpr int kHelperWarps = 2;
constexpr int kPlanes = 2;  // the activations' low bytes and their high ones

// The rows that a warp takes from each stage: 64 bytes for a lane.
ONNXQ_SHARED constexpr int rows_per_warp(int bits) { return 16 / bits; }

struct RowProduct {
  Product product;
  int steps;         // in a row
  int warps_across;  // that it takes to cover them
  int warps, stages, stage_rows, most_rows;
  uint32_t quads_per_block, longer_blocks;  // which come first, and take one more
  // Offsets in shared memory. A stage is codes, scales and zeros, and the stages come first.
  uint32_t scales, zeros, stage_bytes, planes, summaries, sums, scratch, barriers;
};

// What goes with a step's bytes.
struct alignas(8) StepSummary {
  float scale;
  int32_t total;
};

#ifdef ONNXQ_CLUSTERS

// Rows of scales and zeros have no useful alignment, so a copy takes the chunks that hold them.
__device__ __forceinline__ uint32_t offset_in_chunk(uint32_t row, uint32_t stride) {
  return row * stride % kChunkBytes;
}

__device__ __forceinline__ void copy_rows(const RowProduct& job, Ring ring, uint32_t first,
                                          uint32_t count) {
  const Weight& weight = job.product.weight;
  for (uint32_t row = first; row < first + count; row += job.stage_rows, ring.advance()) {
    const uint32_t rows = lesser<uint32_t>(job.stage_rows, first + count - row);
    const auto bytes_of = [&](uint32_t stride) {
      const uint32_t bytes = offset_in_chunk(row, stride) + rows * stride;
      return (bytes + kChunkBytes - 1) / kChunkBytes * kChunkBytes;
    };
    Barrier* filled = ring.wait_until_free();
    const auto copy = [&](uint32_t part, const void* start, int64_t stride) {
      const uint8_t* source = static_cast<const uint8_t*>(start) + (row * stride & -kChunkBytes);
      ptx::copy_bulk(shared_at(ring.stage() * job.stage_bytes + part), source, bytes_of(stride),
                     filled);
    };
    const uint32_t zero_bytes = weight.zeros ? bytes_of(weight.zero_stride) : 0;
    const uint32_t bytes =
        bytes_of(weight.code_stride) + bytes_of(weight.scale_stride) + zero_bytes;
    ptx::arrive_expecting(filled, bytes);
    copy(0, weight.codes, weight.code_stride);
    copy(job.scales, weight.scales, weight.scale_stride);
    if (weight.zeros) copy(job.zeros, weight.zeros, weight.zero_stride);
  }
}

// A plane is [half of a step][step][16 bytes], so that neighbouring lanes read neighbouring chunks.
__device__ __forceinline__ uint8_t* locate_half(const RowProduct& job, int plane, int half,
                                                int step) {
  return shared_at(job.planes + ((2 * plane + half) * job.steps + step) * kChunkBytes);
}

// Byte `plane` of the values first, first + stride and so on.
__device__ __forceinline__ uint32_t collect_bytes(const uint32_t (&values)[kRun], int first,
                                                  int stride, int plane) {
  const uint32_t selector = 0x40 + 0x11 * plane;
  const uint32_t low = ptx::permute(values[first], values[first + stride], selector);
  const uint32_t high =
      ptx::permute(values[first + 2 * stride], values[first + 3 * stride], selector);
  return ptx::permute(low, high, 0x5410);
}

// Four neighbouring lanes make a step. A NaN or an infinity goes into its scale.
template <int kBits>
__device__ __forceinline__ void store_as_bytes(const RowProduct& job, uint32_t column,
                                               const Floats<kRun>& run) {
  constexpr float kLargest = 127 * 256, kRoundingShift = 12582912.0f;  // 1.5 * 2^23
  constexpr int kLanes = kStep / kRun;
  float largest = 1e-33f;  // kLargest over it is finite
#pragma unroll
  for (int i = 0; i < kRun; ++i) largest = LargerMagnitude{}(largest, run.at[i]);
  largest = combine_lanes<kLanes>(largest, LargerMagnitude{});

  const float factor = kLargest / largest;
  uint32_t values[kRun], total = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint32_t value =
        bits_of_float(fmaf(run.at[i], factor, kRoundingShift)) - bits_of_float(kRoundingShift);
    total += value;
    values[i] = (value + 128) ^ 128;  // the high byte makes up for a negative low one
  }
  total = combine_lanes<kLanes>(total, Sum{});

  const int step = column / kStep, quarter = lane() % kLanes;
  if (step >= job.steps) return;
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane) {
    // At 4 bits, a word of codes is taken apart into its even ones and its odd ones.
    const uint2 words =
        kBits == 4 ? uint2{collect_bytes(values, 0, 2, plane), collect_bytes(values, 1, 2, plane)}
                   : uint2{collect_bytes(values, 0, 1, plane), collect_bytes(values, 4, 1, plane)};
    ptx::store(locate_half(job, plane, quarter / 2, step) + quarter % 2 * kRun, words);
  }
  if (quarter == 0) {
    const StepSummary summary = {largest * (1 / kLargest), static_cast<int32_t>(total)};
    ptx::store(shared_at(job.summaries + step * sizeof summary), summary);
  }
}

using Chunk = Vector<uint32_t, 4>;

// The sum of code times activation over a step.
template <int kBits>
__device__ __forceinline__ int32_t multiply_step(const uint8_t* step,
                                                 const Chunk (&planes)[kPlanes][2]) {
  Chunk codes[kBits / 4];
#pragma unroll
  for (int i = 0; i < kBits / 4; ++i) codes[i] = ptx::load<Chunk>(step + i * kChunkBytes);
  int32_t first = 0, second = 0;  // two chains, which need not wait for each other
#pragma unroll
  for (int plane = kPlanes - 1; plane >= 0; --plane) {
    first = 256 * (first + (kBits == 4 ? second >> 4 : second));
    second = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBits == 4) {
        const Chunk& half = planes[plane][i / 2];
        first = ptx::dot_bytes(codes[0].at[i] & 0x0F0F0F0F, half.at[i % 2 * 2], first);
        second = ptx::dot_bytes(codes[0].at[i] & 0xF0F0F0F0, half.at[i % 2 * 2 + 1], second);
      } else {
        first = ptx::dot_bytes(codes[0].at[i], planes[plane][0].at[i], first);
        second = ptx::dot_bytes(codes[1].at[i], planes[plane][1].at[i], second);
      }
    }
  }
  return first + (kBits == 4 ? second >> 4 : second);
}

// Leaves each lane with the warp's total of value lane / (32 / kCount). Lanes first trade the
// values that they will not keep, which takes fewer shuffles than a sum for each.
template <int kCount>
__device__ __forceinline__ float sum_each_across_warp(float (&values)[kCount]) {
#pragma unroll
  for (int kept = kCount / 2; kept > 0; kept /= 2) {
    const int distance = kWarpSize * kept / kCount;
    const bool upper = lane() & distance;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float given = upper ? values[i] : values[kept + i];
      values[i] =
          (upper ? values[kept + i] : values[i]) + __shfl_xor_sync(kWholeWarp, given, distance);
    }
  }
  return combine_lanes<kWarpSize / kCount>(values[0], Sum{});
}

// Each warp across a row leaves a part of its sum, and the last part is the bias and the residual.
__device__ __forceinline__ float* locate_sum(const RowProduct& job, int part, int row) {
  return reinterpret_cast<float*>(shared_at(job.sums)) + part * job.most_rows + row;
}

template <int kBits>
__device__ __forceinline__ void multiply_rows(const RowProduct& job, Ring ring, int warp,
                                              uint32_t first, int count) {
  constexpr int kRows = rows_per_warp(kBits);
  const Weight& weight = job.product.weight;
  const int part = warp % job.warps_across, own_row = warp / job.warps_across * kRows;
  const bool idle = part * kWarpSize + lane() >= job.steps;
  const int step = idle ? job.steps - 1 : part * kWarpSize + lane();
  const int block = step * kStep >> weight.block_shift;

  Chunk planes[kPlanes][2];
#pragma unroll
  for (int i = 0; i < 2 * kPlanes; ++i) {
    planes[i / 2][i % 2] = ptx::load<Chunk>(locate_half(job, i / 2, i % 2, step));
  }
  StepSummary summary = ptx::load<StepSummary>(shared_at(job.summaries + step * sizeof summary));
  if (idle) summary.scale = 0.0f;

  const uint32_t code_stride = weight.code_stride, scale_stride = weight.scale_stride;
  const uint32_t zero_stride = weight.zero_stride;
  const uint32_t own_codes = ptx::opaque(own_row * code_stride + step * kStep * kBits / 8);
  const uint32_t own_scale = ptx::opaque(job.scales + own_row * scale_stride + 2 * block);
  const uint32_t own_zero = ptx::opaque(job.zeros + own_row * zero_stride + block * kBits / 8);
#pragma unroll 1
  for (int row = 0; row < count; row += job.stage_rows, ring.advance()) {
    ring.wait_until_filled();
    // Rows past N hold garbage, and go to sums that are never written.
    if (row + own_row < count) {
      const uint8_t* stage = shared_at(ring.stage() * job.stage_bytes);
      const uint8_t* scales = stage + own_scale + offset_in_chunk(first + row, scale_stride);
      const uint8_t* zeros = stage + own_zero + offset_in_chunk(first + row, zero_stride);
      float sums[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const uint32_t byte =
            weight.zeros ? ptx::load<uint8_t>(zeros + i * zero_stride) : default_zeros(kBits);
        const int32_t sum = multiply_step<kBits>(stage + own_codes + i * code_stride, planes) -
                            static_cast<int32_t>(zero_of_block(byte, block, kBits) * summary.total);
        sums[i] = sum * summary.scale * widen(ptx::load<Float16>(scales + i * scale_stride));
      }
      const float total = sum_each_across_warp(sums);
      constexpr int kLanesPerRow = kWarpSize / kRows;
      if (lane() % kLanesPerRow == 0) {
        ptx::store(locate_sum(job, part, row + own_row + lane() / kLanesPerRow), total);
      }
    }
    __syncwarp();  // the slice is free; the lanes meet anyway
    ring.release(ring.stage());
  }
}

#endif  // ONNXQ_CLUSTERS

// Two blocks must fit, for the next kernel to fetch its weights while this one multiplies.
template <int kBits>
__global__ void __launch_bounds__((kMostWarps + kHelperWarps) * kWarpSize, 2)
    multiply_token([[maybe_unused]] const RowProduct job) {
#ifdef ONNXQ_CLUSTERS
  ptx::let_next_kernel_start();
  const Product& product = job.product;
  const OnnxqMatMul& op = product.op;
  const uint32_t first =
      kQuad * (blockIdx.x * job.quads_per_block + lesser(blockIdx.x, job.longer_blocks));
  const int count = lesser<uint32_t>(
      kQuad * (job.quads_per_block + (blockIdx.x < job.longer_blocks)), op.weight.n - first);
  const int warp = uniform_warp();
  const Ring ring(job.barriers, job.stages);
  ring.initialize(1, job.warps);
  ptx::publish_barriers();
  __syncthreads();  // the barriers are ready
  wait_unless_weight_is_constant(product);

  if (warp > job.warps) {
    if (lane() == 0) copy_rows(job, ring, first, count);
    return;
  }
  if (warp == job.warps) {
    ptx::wait_for_previous_kernel();
    for (int row = lane() * kQuad; row < count; row += kWarpSize * kQuad) {
      const Quad addend =
          load_addend(op, op.bias, 0, first + row) + load_addend(op, op.residual, 0, first + row);
      store_aligned(locate_sum(job, job.warps_across, row), addend);
    }
  } else {
    TokenRow<true> token(product, 0, job.warps);
    ptx::wait_for_previous_kernel();
    token.measure(reinterpret_cast<float*>(shared_at(job.scratch)));
    token.for_each_run(
        [&](uint32_t column, const Floats<kRun>& run) { store_as_bytes<kBits>(job, column, run); });
    ptx::sync_threads<1>(job.warps * kWarpSize);  // the planes are complete
    multiply_rows<kBits>(job, ring, warp, first, count);
  }

  const int threads = (job.warps + 1) * kWarpSize;
  ptx::sync_threads<2>(threads);  // every part of the sums is there
  for (int row = threadIdx.x * kQuad; row < count; row += threads * kQuad) {
    Quad values = {};
#pragma unroll 3
    for (int part = 0; part <= job.warps_across; ++part) {
      values = values + load_aligned<kQuad>(locate_sum(job, part, row));
    }
    if (product.aligned_quads) {
      store_aligned_quad(op, find_quad(op, first + row), 0, values);
    } else {
      store_ragged_quad(op, 0, first + row, values);
    }
  }
#endif
}

int warps_across(const OnnxqWeight& weight) {
  return static_cast<int>(ceil_div(weight.k, kStep * kWarpSize));
}

// A tiling's features are the most rows that a block takes.
RowProduct lay_out(const Product& product, const Tiling& tiling) {
  const Weight& weight = product.weight;
  const int steps = static_cast<int>(weight.k / kStep), across = warps_across(weight);
  const int stage_rows = tiling.warps / across * rows_per_warp(weight.bits);
  const int64_t quads = ceil_div(weight.n, kQuad), blocks = ceil_div(weight.n, tiling.features);
  const auto table_bytes = [&](int64_t stride) {
    return round_up(stage_rows * stride, kChunkBytes) + kChunkBytes;
  };
  const uint32_t scales = stage_rows * weight.code_stride;
  const uint32_t zeros = scales + table_bytes(weight.scale_stride);
  const uint32_t stage_bytes =
      round_up(zeros + (weight.zeros ? table_bytes(weight.zero_stride) : 0), 128);
  const uint32_t planes = tiling.stages * stage_bytes, summaries = planes + kPlanes * weight.k;
  const uint32_t sums = round_up(summaries + steps * sizeof(StepSummary), kChunkBytes);
  const uint32_t scratch = sums + (across + 1) * tiling.features * sizeof(float);
  return {product,
          steps,
          across,
          tiling.warps,
          tiling.stages,
          stage_rows,
          tiling.features,
          static_cast<uint32_t>(quads / blocks),
          static_cast<uint32_t>(quads % blocks),
          scales,
          zeros,
          stage_bytes,
          planes,
          summaries,
          sums,
          scratch,
          scratch + kNormScratchBytes};
}

// As many stages as hold a block's rows, or as fit in `bytes`. Too few bytes give none.
Tiling fit_tiling(const OnnxqMatMul& op, const Card& card, int most_warps, int bytes) {
  const int across = warps_across(op.weight);
  const int64_t turns = ceil_div(op.weight.n, int64_t{kMostRows} * card.multiprocessors);
  const int rows = round_up(ceil_div(op.weight.n, turns * card.multiprocessors), kQuad);
  const int down = std::min<int>(most_warps / across, rows / rows_per_warp(op.weight.bits));
  Tiling tiling = {rows, 1, 1, std::max(down, 1) * across};
  const RowProduct empty = lay_out({Weight(op.weight), op}, tiling);
  const int fitting = (bytes - static_cast<int>(empty.barriers)) /
                      static_cast<int>(empty.stage_bytes + kStageBarrierBytes);
  tiling.stages = std::min<int>({fitting, kMostStages, int(ceil_div(rows, empty.stage_rows))});
  return tiling;
}

Tiling plan_rows(const OnnxqMatMul& op, const Card& card) {
  return fit_tiling(op, card, kMostWarps, card.shared_bytes_per_block);
}

std::vector<Tiling> other_tilings(const OnnxqMatMul& op, const Card& card) {
  std::vector<Tiling> tilings;
  for (const int warps : {kMostWarps, kMostWarps / 2}) {
    for (const int blocks : {1, 2, 3}) {
      const int bytes = card.shared_bytes_per_multiprocessor / blocks - (1 << 10);
      const Tiling tiling = fit_tiling(op, card, warps, bytes);
      if (tiling.stages > 0) tilings.push_back(tiling);
    }
  }
  return tilings;
}

void launch_rows(const Product& product, const Tiling& tiling, void* stream) {
  const RowProduct job = lay_out(product, tiling);
  const Geometry geometry = {ceil_div(product.weight.n, tiling.features),
                             (tiling.warps + kHelperWarps) * kWarpSize,
                             static_cast<int>(job.barriers) + tiling.stages * kStageBarrierBytes, 1,
                             Start::kEarlyMakingRoom};
  with_code_width(product.weight.bits, [&](auto width) {
    launch("the GEMV for one token", multiply_token<decltype(width)::kBits>, geometry, stream, job);
  });
}

}  // namespace

bool suits_row_gemv(const OnnxqQuantMatMul& whole, const Card& card) {
  const OnnxqMatMul& op = whole.product;
  return card.has_clusters && op.m == 1 && op.weight.scale_type == ONNXQ_FLOAT16 &&
         op.weight.block_size >= kStep && warps_across(op.weight) <= kMostWarps &&
         Weight(op.weight).has_tables_in_units(kChunkBytes) &&
         has_aligned_rows(op, prologue_of(whole)) && plan_rows(op, card).stages > 0;
}

Method row_gemv() {
  return {"row-gemv", Reads::kAnyTypeWithPrologue, plan_rows, launch_rows, other_tilings};
}

}  // namespace onnxq::cuda
