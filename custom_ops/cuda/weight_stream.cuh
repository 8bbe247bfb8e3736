// How the tensor-core kernels bring in weights. Each warp streams 32 features of its own, in slices
// of up to 128 bytes a feature, through its own part of shared memory, with no block barrier.
//
// Codes arrive by cp.async, into two buffers. Scales and zeros have no useful alignment, so they
// wait in registers for a slice, and then go into a table in the form that the inner loop wants.
#pragma once

#include "product.cuh"
#include "ptx_mma.cuh"

namespace onnxq::cuda {

constexpr int kWarpFeatures = 32;
constexpr int kSliceRowBytes = 128;
constexpr int kSliceBytes = kWarpFeatures * kSliceRowBytes;
constexpr int kTableEntryBytes = 2 * kWarpFeatures * 4;  // the features' scales, then their zeros

constexpr int slice_length(int bits) { return bits == 4 ? 2 * kSliceRowBytes : kSliceRowBytes; }

// kSpan is how much of K one entry of the table covers: 16 for blocks of 16, else a whole step.
// With kFolded, scales are multiplied into the float16 weights; otherwise into the float32 sums.
template <class Element, int kBitsOfCode, int kSpanOfEntry, bool kFoldsScales = false>
struct Format {
  using T = Element;
  static constexpr int kBits = kBitsOfCode, kSpan = kSpanOfEntry;
  static constexpr bool kFolded = kFoldsScales;
  static constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
  static constexpr int kSliceLength = slice_length(kBits);
  static constexpr int kEntries = kSliceLength / kSpan;
};

constexpr int slice_length(const OnnxqWeight& weight) { return slice_length(weight.bits); }
constexpr int entry_span(const OnnxqWeight& weight) { return weight.block_size == 16 ? 16 : kStep; }

// The shared memory of one warp.
constexpr int stream_bytes(const OnnxqWeight& weight) {
  return 2 * kSliceBytes + slice_length(weight) / entry_span(weight) * kTableEntryBytes;
}

// Calls `use` with the Format of the weight.
template <class T, bool kFolded = false, class Use>
void with_format(const OnnxqWeight& weight, Use use) {
  with_compiled_width(weight.bits, [&](auto width) {
    with_one_of<16, kStep>(entry_span(weight), [&](auto span) {
      use(Format<T, decltype(width)::value, decltype(span)::value, kFolded>{});
    });
  });
}

#ifdef ONNXQ_TENSOR_CORES

// A code OR-ed into the mantissa of a number whose last place is 1 is added to it exactly. Adding
// minus (that number + zero) then leaves code - zero, with no conversion from integers.
template <class F>
struct Unpacker {
  // In float16 the odd code of a byte stays where it is, under 64.0, whose last place is 1/16.
  // bfloat16 has room for neither that nor a whole byte, which goes through float32.
  static constexpr bool kOddInPlace = F::kIsFloat16 && F::kBits == 4;
  static constexpr bool kThroughFloat = !F::kIsFloat16 && F::kBits == 8;
  static constexpr uint32_t kBase = kThroughFloat   ? kFloatWithUnitStep
                                    : kOddInPlace   ? 0x54006400   // 64.0 and 1024.0
                                    : F::kIsFloat16 ? 0x64006400   // 1024.0
                                                    : 0x43004300;  // 128.0

  __device__ __forceinline__ static uint32_t offset_of(uint32_t zero) {
    if (kThroughFloat) return (kBase | 0x80000000) + zero;
    return (kBase | 0x80008000) + zero * (kOddInPlace ? 0x00100001 : 0x00010001);
  }

  // code - zero for the two codes in byte `byte` of `word`; at 8 bits, for that byte and the next.
  __device__ __forceinline__ static Pair centre(uint32_t word, int byte, uint32_t offset) {
    if constexpr (kThroughFloat) {
      const float low = biased_byte(word, byte) + float_from_bits(offset);
      const float high = biased_byte(word, byte + 1) + float_from_bits(offset);
      return ptx::permute(bits_of_float(low), bits_of_float(high), 0x7632);  // 8 bits lose nothing
    } else if constexpr (F::kBits == 8) {
      return ptx::add<Float16>(ptx::permute(word, kBase, 0x5150 + 0x0101 * byte), offset);
    } else {
      const uint32_t odd = kOddInPlace ? word : word >> 4;
      const uint32_t twice = ptx::permute(word, odd, 0x0400 + 0x0101 * byte);
      const uint32_t mask = kOddInPlace ? 0x00F0000F : 0x000F000F;
      return ptx::add<typename F::T>(ptx::and_or(twice, mask, kBase), offset);
    }
  }

  // Likewise at any width, for codes 2 * `pair` and the next of the run that load_run gave.
  __device__ __forceinline__ static Pair centre(uint2 words, int pair, int bits, uint32_t offset) {
    const int first_bit = 8 * byte_in_word(lane() % 4, bits) + 2 * pair * bits;
    const uint32_t codes = static_cast<uint32_t>(as_one_number(words) >> first_bit);
    // A product leaves the integer unit, which is the busiest here, free of that shift.
    const uint32_t apart = ptx::permute(codes, codes * ptx::opaque(0x10000u >> bits), 0x7610);
    const uint32_t mask = ((1 << bits) - 1) * 0x00010001;
    return ptx::add<typename F::T>(ptx::and_or(apart, mask, kBase), offset);
  }
};

// One word for each of a lane's features. Lanes 4r to 4r + 3 have the features 4r to 4r + 3.
using FeatureWords = Vector<uint32_t, 4>;

// Each warp's part of shared memory is aligned to a slice's row, so a swizzled offset is one XOR
// away from an offset that the lane keeps.
template <class F>
class WeightStream {
 public:
  static constexpr int kBytes = 2 * kSliceBytes + F::kEntries * kTableEntryBytes;

  __device__ __forceinline__ WeightStream(const Weight& weight, const Tile& tile, int64_t feature,
                                          uint32_t start)
      : weight_(weight), k_end_(static_cast<uint32_t>(tile.k_end)), start_(start) {
    const int64_t code_feature = feature + lane() / kChunksPerRow;
    const int64_t table_feature = feature + lane() / F::kEntries * F::kEntries;
    code_rows_ = ptx::opaque(rows_from(code_feature));
    table_rows_ = ptx::opaque(rows_from(table_feature));
    const int64_t table_row = tile.first_row + table_feature;
    int64_t first_byte = (tile.first_row + code_feature) * weight.code_stride;
    if constexpr (F::kBits == kAnyWidth) first_byte &= -kChunkBytes;
    codes_ = ptx::opaque(weight.codes + first_byte + lane() % kChunksPerRow * kChunkBytes);
    scale_row_ =
        ptx::opaque(static_cast<const uint8_t*>(weight.scales) + table_row * weight.scale_stride);
    zero_row_ = ptx::opaque(weight.zeros ? weight.zeros + table_row * weight.zero_stride : nullptr);
    if constexpr (fills_words(F::kBits)) {
#pragma unroll
      for (int i = 0; i < F::kEntries; ++i) zeros_[i] = default_zeros(F::kBits);
    }
  }

  // Starts to copy the slice at `k`. What lies past N or K stays garbage, which is harmless: any
  // code is finite, and it meets a zero scale or goes to an output that is never written.
  __device__ __forceinline__ void copy_codes(uint32_t k, int buffer) const {
    const int row = lane() / kChunksPerRow, chunk = lane() % kChunksPerRow;
    const uint32_t rows = ptx::opaque(is_in_slice(k, row, chunk) ? code_rows_ : 0);
    const uint32_t first =
        buffer * kSliceBytes + (F::kBits == kAnyWidth ? padded_row(0, row, chunk * kChunkBytes)
                                                      : lane_chunk(0, row, chunk));
    const uint8_t* source = codes_ + byte_of(k);
#pragma unroll
    for (uint32_t group = 0; group < kWarpFeatures / 4; ++group) {
      const uint32_t destination =
          F::kBits == kAnyWidth ? first + group * kPaddedRowBytes
                                : (first ^ swizzle(group) * kChunkBytes) + group * kGroupBytes;
      ptx::copy_async_if(4 * group < rows, shared_at(destination), source);
      source = ptx::opaque(source + 4 * weight_.code_stride);
    }
  }

  // Starts to load the scales and zeros of the slice at `k`. A lane takes one entry of several
  // features, so that neighbouring lanes read neighbouring addresses. Past K, scales are 0.
  __device__ __forceinline__ void fetch_table(uint32_t k) {
    const uint32_t own_k = k + lane() % F::kEntries * F::kSpan;
    const uint32_t rows = ptx::opaque(own_k < k_end_ ? table_rows_ : 0);
    block_ = own_k >> weight_.block_shift;
#pragma unroll
    for (int i = 0; i < F::kEntries; ++i) scales_[i] = 0;
    if (F::kFolded || weight_.scale_type == ONNXQ_FLOAT16) {
      fetch<uint16_t>(scales_, rows, scale_row_ + 2 * block_, weight_.scale_stride);
    } else {
      fetch<uint32_t>(scales_, rows, scale_row_ + 4 * block_, weight_.scale_stride);
    }
    if (!weight_.zeros) return;
    fetch<uint8_t>(zeros_, rows, zero_row_ + byte_of(block_), weight_.zero_stride);
    if constexpr (F::kBits == kAnyWidth) {
      const uint32_t last_bit = (block_ + 1) * weight_.bits - 1;
      fetch<uint8_t>(next_zeros_, rows, zero_row_ + last_bit / 8, weight_.zero_stride);
    }
  }

  // Replaces the table by what was last fetched. The warp must synchronize before and after.
  __device__ __forceinline__ void publish_table() const {
#pragma unroll
    for (int first = 0; first < F::kEntries; first += 4) {
      FeatureWords scales, offsets;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t scale = scales_[first + i];
        scales.at[i] = F::kFolded ? scale * 0x00010001
                                  : bits_of_float(scale_from_bits(scale, weight_.scale_type));
        offsets.at[i] = Unpacker<F>::offset_of(
            zero_of_block<F::kBits>(weight_, block_, zeros_[first + i], next_zeros_[first + i]));
      }
      const uint32_t own = lane_entry(lane() / F::kEntries * F::kEntries / 4, lane() % F::kEntries);
      uint8_t* entry = shared_at(own ^ first / 4 * kChunkBytes);
      ptx::store(entry, scales);
      ptx::store(entry + kTableEntryBytes / 2, offsets);
    }
  }

  // The lane's share of entry `common + own`, two numbers with no bit in common, of which only
  // `own` depends on the lane. Its scales are floats, or with kFolded pairs of float16.
  __device__ __forceinline__ FeatureWords scales(int common, int own = 0) const {
    return ptx::load<FeatureWords>(locate_entry(common, own));
  }

  __device__ __forceinline__ FeatureWords offsets(int common, int own = 0) const {
    return ptx::load<FeatureWords>(locate_entry(common, own) + kTableEntryBytes / 2);
  }

  // Chunk `common + own`, likewise, of feature 4 * group + row. Later rows of the group follow at
  // kSliceRowBytes.
  __device__ __forceinline__ const uint8_t* locate_chunk(int buffer, int group, int row, int common,
                                                         int own = 0) const {
    const uint32_t first = lane_chunk(group, row, own) + buffer * kSliceBytes;
    return shared_at(first ^ common * kChunkBytes);
  }

  // At any width, the two words that hold the lane's run of that step, for its feature `row`.
  __device__ __forceinline__ uint2 load_run(int buffer, int row, int step) const {
    const uint32_t bits = weight_.bits;
    const uint32_t own = padded_row(lane() / 4, 0, lane() % 4 * bits & ~3);
    const uint8_t* words =
        shared_at(own + buffer * kSliceBytes + step * kStep / 8 * bits +
                  row * kGroups * kPaddedRowBytes + offset_in_chunk(row, weight_.code_stride));
    return {ptx::load<uint32_t>(words), ptx::load<uint32_t>(words + 4)};
  }

  __device__ __forceinline__ int bits() const { return weight_.bits; }

  // The code buffers, for other uses once the last slice is done.
  __device__ __forceinline__ uint8_t* scratch() const { return shared_at(start_); }

 private:
  static constexpr int kChunksPerRow = kSliceRowBytes / kChunkBytes;
  static constexpr int kGroupBytes = 4 * kSliceRowBytes;

  // At any width a row's slice is at most six chunks long, but starts at any word of a chunk. Rows
  // of seven need no swizzle if they lie as [row of its group][group].
  static constexpr int kGroups = kWarpFeatures / 4, kPaddedRowBytes = 7 * kChunkBytes;

  __device__ __forceinline__ uint32_t padded_row(int group, int row, int byte) const {
    return ptx::opaque(start_ + (row * kGroups + group) * kPaddedRowBytes + byte);
  }

  // In which that code or zero of a row starts.
  __device__ __forceinline__ uint32_t byte_of(uint32_t index) const {
    if constexpr (F::kBits == kAnyWidth) {
      return index * weight_.bits / 8;
    } else {
      return index / (8 / F::kBits);
    }
  }

  // Every fourth row is aligned alike.
  __device__ __forceinline__ bool is_in_slice(uint32_t k, int row, uint32_t chunk) const {
    if constexpr (F::kBits == kAnyWidth) {
      const uint32_t bytes = byte_of(lesser<uint32_t>(k_end_ - k, F::kSliceLength));
      return k < k_end_ && chunk * kChunkBytes < offset_in_chunk(row, weight_.code_stride) + bytes;
    } else {
      return k + chunk * (8 * kChunkBytes / F::kBits) < k_end_;
    }
  }

  // Eight different values, of which the first four differ even without their lowest bit. XOR-ed
  // into a chunk's position, it spreads over the banks both 8 rows of one chunk and 4 rows of two.
  __device__ __forceinline__ static uint32_t swizzle(uint32_t index) {
    return (index & 3) << 1 | (index >> 2 & 1);
  }

  __device__ __forceinline__ uint32_t rows_from(int64_t row) const {
    return static_cast<uint32_t>(row < weight_.n ? weight_.n - row : 0);
  }

  __device__ __forceinline__ uint32_t lane_chunk(int group, int row, int chunk) const {
    return ptx::opaque(start_ + group * kGroupBytes + row * kSliceRowBytes +
                       (chunk ^ swizzle(group)) * kChunkBytes);
  }

  __device__ __forceinline__ uint32_t lane_entry(int group, int entry) const {
    return ptx::opaque(start_ + 2 * kSliceBytes + entry * kTableEntryBytes +
                       (group ^ swizzle(entry)) * kChunkBytes);
  }

  __device__ __forceinline__ const uint8_t* locate_entry(int common, int own) const {
    return shared_at((lane_entry(lane() / 4, own) ^ swizzle(common) * kChunkBytes) +
                     common * kTableEntryBytes);
  }

  template <class Stored>
  __device__ __forceinline__ static void fetch(uint32_t (&words)[F::kEntries], uint32_t rows,
                                               const uint8_t* source, int64_t stride) {
#pragma unroll
    for (uint32_t i = 0; i < F::kEntries; ++i) {
      ptx::load_if<Stored>(i < rows, words[i], source);
      source = ptx::opaque(source + stride);
    }
  }

  const Weight& weight_;
  const uint32_t k_end_, start_;
  const uint8_t *codes_, *scale_row_, *zero_row_;  // at the lane's first feature
  uint32_t code_rows_, table_rows_;                // from there to N
  // As fetched.
  uint32_t scales_[F::kEntries], zeros_[F::kEntries] = {}, next_zeros_[F::kEntries] = {};
  uint32_t block_;  // that they belong to
};

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda
