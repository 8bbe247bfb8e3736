// A quantized weight as kernels see it, and its plain dequantization, eight codes at a time.
#pragma once

#include "elements.cuh"
#include "launch.cuh"

namespace onnxq::cuda {

// A run never straddles two blocks, and lies within its row's padding if it starts before K.
constexpr int kRun = 8;
constexpr int kStep = 32;  // of K: a run for each of the four lanes that share a row of an mma

// The strides are worked out on the host, where dividing is cheap.
struct Weight : OnnxqWeight {
  int64_t code_stride, scale_stride, zero_stride;  // from row to row, in bytes
  int block_shift;                                 // log2(block_size)
  bool aligned_runs;

  explicit Weight(const OnnxqWeight& weight)
      : OnnxqWeight(weight),
        code_stride(code_bytes_per_row(weight)),
        scale_stride(blocks_per_row(weight) * type_bytes(weight.scale_type)),
        zero_stride(zero_bytes_per_row(weight)),
        block_shift(0),
        aligned_runs(is_aligned(weight.codes, weight.bits * kRun / 8)) {
    while (block_size >> (block_shift + 1)) ++block_shift;
  }

  // Whether the scales and zeros can be read in aligned units of that size, with none overhanging.
  bool has_tables_in_units(int bytes) const {
    const auto is_whole = [&](const void* table, int64_t stride) {
      return is_aligned(table, bytes) && n * stride % bytes == 0;
    };
    return is_whole(scales, scale_stride) && (!zeros || is_whole(zeros, zero_stride));
  }
};

// The byte that stands in for absent zeros.
__device__ __forceinline__ uint32_t default_zeros(int bits) {
  return (middle_code(bits) | middle_code(bits) << bits) & 0xFF;
}

__device__ __forceinline__ uint32_t zero_of_block(uint32_t byte, int block, int bits) {
  return byte >> (block * bits & 7) & ((1 << bits) - 1);
}

__device__ __forceinline__ float scale_from_bits(uint32_t bits, OnnxqType type) {
  return type == ONNXQ_FLOAT16 ? ptx::widen_float16(static_cast<uint16_t>(bits))
                               : float_from_bits(bits);
}

// Just as loaded, so that a thread can have several runs in flight before it waits for any.
struct PackedRun {
  uint2 codes;
  uint32_t scale, zeros;
};

// `bits` and `aligned` repeat the weight's fields, so that a caller can pass constants.
__device__ __forceinline__ PackedRun fetch_run(const Weight& weight, int64_t row, int64_t column,
                                               int bits, bool aligned) {
  PackedRun run = {{0, 0}, 0, default_zeros(bits)};
  const uint8_t* codes = weight.codes + row * weight.code_stride + (column >> 3) * bits;
  if (!aligned) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      run.codes.x |= uint32_t{ptx::load<uint8_t>(codes + i)} << 8 * i;
      if (bits == 8) run.codes.y |= uint32_t{ptx::load<uint8_t>(codes + 4 + i)} << 8 * i;
    }
  } else if (bits == 4) {
    run.codes.x = ptx::load<uint32_t>(codes);
  } else {
    run.codes = ptx::load<uint2>(codes);
  }
  const int64_t block = column >> weight.block_shift;
  const uint8_t* scales = static_cast<const uint8_t*>(weight.scales) + row * weight.scale_stride;
  run.scale = weight.scale_type == ONNXQ_FLOAT16 ? ptx::load<uint16_t>(scales + 2 * block)
                                                 : ptx::load<uint32_t>(scales + 4 * block);
  if (weight.zeros) {
    const int64_t byte = block * bits >> 3;
    run.zeros = ptx::load<uint8_t>(weight.zeros + row * weight.zero_stride + byte);
  }
  return run;
}

// 2^23 + byte, exactly: the last place of that float is 1. Cheaper than converting an integer.
constexpr uint32_t kFloatWithUnitStep = 0x4B000000;

__device__ __forceinline__ float biased_byte(uint32_t word, int byte) {
  return float_from_bits(ptx::permute(word, kFloatWithUnitStep, 0x7440 + byte));
}

// code - zero for each element of the run.
__device__ __forceinline__ Floats<kRun> centre_run(const Weight& weight, const PackedRun& run,
                                                   int64_t column, int bits) {
  const int block = static_cast<int>(column >> weight.block_shift);
  const float zero = float_from_bits(kFloatWithUnitStep | zero_of_block(run.zeros, block, bits));
  const uint32_t even = run.codes.x & 0x0F0F0F0F, odd = run.codes.x >> 4 & 0x0F0F0F0F;
  Floats<kRun> values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const float code = bits == 4 ? biased_byte(i % 2 ? odd : even, i / 2)
                                 : biased_byte(i < 4 ? run.codes.x : run.codes.y, i % 4);
    values.at[i] = code - zero;
  }
  return values;
}

__device__ __forceinline__ Floats<kRun> dequantize_run(const Weight& weight, const PackedRun& run,
                                                       int64_t column) {
  Floats<kRun> values = centre_run(weight, run, column, weight.bits);
  const float scale = scale_from_bits(run.scale, weight.scale_type);
#pragma unroll
  for (int i = 0; i < kRun; ++i) values.at[i] *= scale;
  return values;
}

}  // namespace onnxq::cuda
