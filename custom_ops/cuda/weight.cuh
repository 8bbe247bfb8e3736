// A quantized weight as kernels see it, and its plain dequantization, eight codes at a time.
#pragma once

#include "elements.cuh"
#include "launch.cuh"

namespace onnxq::cuda {

// A run never straddles two blocks, and lies within its row's padding if it starts before K.
constexpr int kRun = 8;
constexpr int kStep = 32;  // of K: a run for each of the four lanes that share a row of an mma

// Codes of 4 and 8 bits have kernels of their own. The other widths share kernels that take the
// width at run time, since one for each would triple the time that nvcc takes.
constexpr int kAnyWidth = 0;

ONNXQ_SHARED constexpr bool fills_words(int bits) { return bits == 4 || bits == 8; }
constexpr int compiled_width(int bits) { return fills_words(bits) ? bits : kAnyWidth; }

template <class Use>
void with_compiled_width(int bits, Use use) {
  with_one_of<4, 8, kAnyWidth>(compiled_width(bits), use);
}

// The strides are worked out on the host, where dividing is cheap.
struct Weight : OnnxqWeight {
  int64_t code_stride, scale_stride, zero_stride;  // from row to row, in bytes
  int block_shift;                                 // log2(block_size)
  bool aligned_runs;                               // so each is in whole words of its row

  explicit Weight(const OnnxqWeight& weight)
      : OnnxqWeight(weight),
        code_stride(code_bytes_per_row(weight)),
        scale_stride(blocks_per_row(weight) * type_bytes(weight.scale_type)),
        zero_stride(zero_bytes_per_row(weight)),
        block_shift(0),
        aligned_runs(is_aligned(weight.codes, round_up(weight.bits, 4)) && code_stride % 4 == 0) {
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

template <int kBits>
__device__ __forceinline__ int width_of(const Weight& weight) {
  return kBits == kAnyWidth ? weight.bits : kBits;
}

// The byte that stands in for absent zeros, at a width that fills words.
__device__ __forceinline__ uint32_t default_zeros(int bits) {
  return (middle_code(bits) | middle_code(bits) << bits) & 0xFF;
}

// From the byte in which that zero starts. At the other widths it may end in the `next`.
template <int kBits>
__device__ __forceinline__ uint32_t zero_of_block(const Weight& weight, int block, uint32_t byte,
                                                  uint32_t next) {
  const int bits = width_of<kBits>(weight);
  if constexpr (!fills_words(kBits)) {
    if (!weight.zeros) return middle_code(bits);
    byte |= next << 8;
  }
  return byte >> (block * bits & 7) & ((1 << bits) - 1);
}

__device__ __forceinline__ float scale_from_bits(uint32_t bits, OnnxqType type) {
  return type == ONNXQ_FLOAT16 ? ptx::widen_float16(static_cast<uint16_t>(bits))
                               : float_from_bits(bits);
}

// Where rows have no useful alignment, a copy takes the chunks that hold them.
__device__ __forceinline__ uint32_t offset_in_chunk(uint32_t row, uint32_t stride) {
  return row * stride % kChunkBytes;
}

// Just as loaded, so that a thread can have several runs in flight before it waits for any.
struct PackedRun {
  uint2 codes;
  uint32_t scale, zeros, next_zeros;
};

// Where a run starts in the word that holds its first code. It always ends in that or the next.
__device__ __forceinline__ uint32_t byte_in_word(uint32_t run, int bits) { return run * bits % 4; }

__device__ __forceinline__ uint64_t as_one_number(uint2 words) {
  return uint64_t{words.y} << 32 | words.x;
}

// A caller that names the width must have aligned_runs.
template <int kBits>
__device__ __forceinline__ uint2 fetch_codes(const Weight& weight, int64_t row, int64_t run) {
  const int bits = width_of<kBits>(weight);
  const uint8_t* codes = weight.codes + row * weight.code_stride + run * bits;
  if constexpr (kBits == 4) {
    return {ptx::load<uint32_t>(codes), 0};
  } else if constexpr (kBits == 8) {
    return ptx::load<uint2>(codes);
  } else {
    const int skipped = byte_in_word(run, bits);
    if (weight.aligned_runs) {
      const uint8_t* first = codes - skipped;
      return {ptx::load<uint32_t>(first), skipped + bits > 4 ? ptx::load<uint32_t>(first + 4) : 0};
    }
    uint64_t bytes = 0;
#pragma unroll 1
    for (int i = 0; i < bits; ++i) {
      bytes |= uint64_t{ptx::load<uint8_t>(codes + i)} << 8 * (skipped + i);
    }
    return {static_cast<uint32_t>(bytes), static_cast<uint32_t>(bytes >> 32)};
  }
}

template <int kBits = kAnyWidth>
__device__ __forceinline__ PackedRun fetch_run(const Weight& weight, int64_t row, int64_t column) {
  PackedRun run = {fetch_codes<kBits>(weight, row, column >> 3), 0, 0, 0};
  if constexpr (fills_words(kBits)) run.zeros = default_zeros(kBits);
  const int64_t block = column >> weight.block_shift;
  const uint8_t* scales = static_cast<const uint8_t*>(weight.scales) + row * weight.scale_stride;
  run.scale = weight.scale_type == ONNXQ_FLOAT16 ? ptx::load<uint16_t>(scales + 2 * block)
                                                 : ptx::load<uint32_t>(scales + 4 * block);
  if (weight.zeros) {
    const int bits = width_of<kBits>(weight);
    const uint8_t* zeros = weight.zeros + row * weight.zero_stride;
    run.zeros = ptx::load<uint8_t>(zeros + (block * bits >> 3));
    if constexpr (!fills_words(kBits)) {
      run.next_zeros = ptx::load<uint8_t>(zeros + ((block * bits + bits - 1) >> 3));
    }
  }
  return run;
}

// 2^23 + byte, exactly: the last place of that float is 1. Cheaper than converting an integer.
constexpr uint32_t kFloatWithUnitStep = 0x4B000000;

__device__ __forceinline__ float biased_byte(uint32_t word, int byte) {
  return float_from_bits(ptx::permute(word, kFloatWithUnitStep, 0x7440 + byte));
}

// 2^23 + code `i` of the run.
template <int kBits>
__device__ __forceinline__ float biased_code(const Weight& weight, uint2 codes, int64_t column,
                                             int i) {
  if constexpr (kBits == 4) {
    return biased_byte(codes.x >> i % 2 * 4 & 0x0F0F0F0F, i / 2);
  } else if constexpr (kBits == 8) {
    return biased_byte(i < 4 ? codes.x : codes.y, i % 4);
  } else {
    const int bits = weight.bits, first_bit = 8 * byte_in_word(column >> 3, bits) + i * bits;
    const uint32_t code = static_cast<uint32_t>(as_one_number(codes) >> first_bit);
    return float_from_bits(ptx::and_or(code, (1 << bits) - 1, kFloatWithUnitStep));
  }
}

// code - zero for each element of the run.
template <int kBits>
__device__ __forceinline__ Floats<kRun> centre_run(const Weight& weight, const PackedRun& run,
                                                   int64_t column) {
  const int block = static_cast<int>(column >> weight.block_shift);
  const uint32_t zero = zero_of_block<kBits>(weight, block, run.zeros, run.next_zeros);
  Floats<kRun> values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    values.at[i] = biased_code<kBits>(weight, run.codes, column, i) -
                   float_from_bits(kFloatWithUnitStep | zero);
  }
  return values;
}

__device__ __forceinline__ Floats<kRun> dequantize_run(const Weight& weight, const PackedRun& run,
                                                       int64_t column) {
  Floats<kRun> values = centre_run<kAnyWidth>(weight, run, column);
  const float scale = scale_from_bits(run.scale, weight.scale_type);
#pragma unroll
  for (int i = 0; i < kRun; ++i) values.at[i] *= scale;
  return values;
}

}  // namespace onnxq::cuda
