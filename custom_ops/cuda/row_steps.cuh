// The parts of the row GEMV: fetching rows, turning activations into bytes, and multiplying.
//
// Each activation becomes two signed bytes with a scale for every 32, which is as exact as float16,
// so dp4a can multiply the codes as they are. A lane keeps one step of 32 activations for all rows.
#pragma once

#include "product.cuh"
#include "ring.cuh"

namespace onnxq::cuda {

constexpr int kPlanes = 2;  // the activations' low bytes and their high ones

// The rows that a warp takes from each stage: about 64 bytes for a lane. At any width they are
// whole chunks.
ONNXQ_SHARED constexpr int rows_per_warp(int bits) { return bits == 8 ? 2 : 4; }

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

// The codes in the low 4 * kBits bits, one to a byte.
template <int kBits>
__device__ __forceinline__ uint32_t spread_codes(uint32_t codes) {
  constexpr uint32_t kEven = ((1 << kBits) - 1) * 0x00010001;
  const uint32_t pairs = ptx::permute(codes, codes << (16 - 2 * kBits), 0x7610);
  return ptx::and_or(pairs << (8 - kBits), kEven << 8, pairs & kEven);
}

// A step's codes as they lie at 4 bits, and otherwise one to a byte.
template <int kBits>
using StepCodes = Chunk[kBits == 4 ? 1 : 2];

template <int kBits>
__device__ __forceinline__ void load_step(const uint8_t* step, StepCodes<kBits>& codes) {
  if constexpr (fills_words(kBits)) {
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) codes[i] = ptx::load<Chunk>(step + i * kChunkBytes);
  } else {
    // The lanes' steps are an odd number of these apart, and so miss each other's banks.
    constexpr int kAtOnce = kBits % 2 ? 1 : 2;
    uint32_t words[kBits + 1] = {};
#pragma unroll
    for (int first = 0; first < kBits; first += kAtOnce) {
      const auto part = ptx::load<Vector<uint32_t, kAtOnce>>(step + 4 * first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) words[first + i] = part.at[i];
    }
#pragma unroll
    for (int i = 0; i < kStep / 4; ++i) {
      const int word = 4 * i * kBits / 32, bit = 4 * i * kBits % 32;
      const uint64_t four = as_one_number({words[word], words[word + 1]}) >> bit;
      codes[i / 4].at[i % 4] = spread_codes<kBits>(static_cast<uint32_t>(four));
    }
  }
}

// The sum of code times activation over a step.
template <int kBits>
__device__ __forceinline__ int32_t multiply_step(const uint8_t* step,
                                                 const Chunk (&planes)[kPlanes][2]) {
  StepCodes<kBits> codes;
  load_step<kBits>(step, codes);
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
        const uint8_t* own = zeros + i * zero_stride;
        const uint32_t byte = weight.zeros ? ptx::load<uint8_t>(own) : default_zeros(kBits);
        const uint32_t next = 8 % kBits && weight.zeros ? ptx::load<uint8_t>(own + 1) : 0;
        const uint32_t zero = zero_of_block<kBits>(weight, block, byte, next);
        const int32_t sum = multiply_step<kBits>(stage + own_codes + i * code_stride, planes) -
                            static_cast<int32_t>(zero * summary.total);
        sums[i] = sum * summary.scale * widen(ptx::load<Float16>(scales + i * scale_stride));
      }
      const float total = sum_each_across_warp(sums);
      constexpr int kLanesPerRow = kWarpSize / kRows;
      if (lane() % kLanesPerRow == 0) {
        ptx::store(locate_sum(job, part, row + own_row + lane() / kLanesPerRow), total);
      }
    }
    ring.release_after_loads();
  }
}

#endif  // ONNXQ_CLUSTERS

}  // namespace onnxq::cuda
