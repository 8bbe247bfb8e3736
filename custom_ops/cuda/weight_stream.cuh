// How the tensor-core kernels bring in weights. Each warp streams 32 features of its own, in slices
// of 128 bytes a feature, through its own part of shared memory, so it needs no block barrier.
//
// Codes arrive by cp.async, into two buffers. Scales and zeros have no useful alignment, so they
// wait in registers for a slice, and then go into a table in the form that the inner loop wants.
#pragma once

#include "product.cuh"

namespace onnxq::cuda {

constexpr int kWarpFeatures = 32;
constexpr int kStep = 32;  // of K: a run for each of the four lanes that share a row of an mma
constexpr int kChunkBytes = 16;
constexpr int kSliceRowBytes = 128;
constexpr int kSliceBytes = kWarpFeatures * kSliceRowBytes;
constexpr int kTableEntryBytes = 2 * kWarpFeatures * 4;  // the features' scales, then their zeros

// kSpan is how much of K one entry of the table covers: 16 for blocks of 16, else a whole step.
// With kFolded, scales are multiplied into the float16 weights; otherwise into the float32 sums.
template <class Element, int kBitsOfCode, int kSpanOfEntry, bool kFoldsScales = false>
struct Format {
  using T = Element;
  static constexpr int kBits = kBitsOfCode, kSpan = kSpanOfEntry;
  static constexpr bool kFolded = kFoldsScales;
  static constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
  static constexpr int kSliceLength = kSliceRowBytes * 8 / kBits;
  static constexpr int kEntries = kSliceLength / kSpan;
};

constexpr int slice_length(const OnnxqWeight& weight) { return kSliceRowBytes * 8 / weight.bits; }
constexpr int entry_span(const OnnxqWeight& weight) { return weight.block_size == 16 ? 16 : kStep; }

// The shared memory of one warp.
constexpr int stream_bytes(const OnnxqWeight& weight) {
  return 2 * kSliceBytes + slice_length(weight) / entry_span(weight) * kTableEntryBytes;
}

// Calls `use` with the Format of the op.
template <class Use>
void with_format(const OnnxqMatMul& op, Use use) {
  with_half_type(op.type, [&](auto element) {
    with_either<4, 8>(op.weight.bits == 4, [&](auto bits) {
      with_either<16, kStep>(entry_span(op.weight) == 16, [&](auto span) {
        use(Format<decltype(element), decltype(bits)::value, decltype(span)::value>{});
      });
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
};

// One word for each of a lane's features. Lanes 4r to 4r + 3 have the features 4r to 4r + 3.
using FeatureWords = Vector<uint32_t, 4>;

template <class F>
class WeightStream {
 public:
  static constexpr int kBytes = 2 * kSliceBytes + F::kEntries * kTableEntryBytes;

  __device__ __forceinline__ WeightStream(const Weight& weight, int64_t feature, int k_end,
                                          uint8_t* shared)
      : weight_(weight),
        feature_(feature),
        features_(static_cast<int>(lesser<int64_t>(weight.n - feature, kWarpFeatures))),
        k_end_(k_end),
        lane_(threadIdx.x % kWarpSize),
        shared_(shared) {}

  // Starts to copy the slice at `k`. What lies past N or K stays garbage, which is harmless: any
  // code is finite, and it meets a zero activation or goes to an output that is never written.
  __device__ __forceinline__ void copy_codes(int k, int buffer) const {
    constexpr int kChunksPerRow = kSliceRowBytes / kChunkBytes, kChunkLength = 128 / F::kBits;
    const int row = lane_ / kChunksPerRow, chunk = lane_ % kChunksPerRow;
    const int own_k = k + chunk * kChunkLength;
    const int rows_left = own_k < k_end_ ? features_ - row : 0;
    const uint32_t stride = static_cast<uint32_t>(weight_.code_stride);
    const uint8_t* source = weight_.codes + (feature_ + row) * weight_.code_stride +
                            static_cast<uint32_t>(own_k) / (8 / F::kBits);
#pragma unroll
    for (int group = 0; group < kWarpFeatures / 4; ++group) {
      if (4 * group < rows_left) {
        ptx::copy_async(chunk_at(buffer, group, row, chunk), source + 4 * group * stride);
      }
    }
  }

  // Starts to load the scales and zeros of the slice at `k`. A lane takes one entry of several
  // features, so that neighbouring lanes read neighbouring addresses.
  __device__ __forceinline__ void fetch_table(int k) {
    const int row = lane_ / F::kEntries * F::kEntries, own_k = k + lane_ % F::kEntries * F::kSpan;
    const int rows_left = own_k < k_end_ ? features_ - row : 0;
    fetched_block_ = own_k >> weight_.block_shift;
    const uint8_t* scales =
        static_cast<const uint8_t*>(weight_.scales) + (feature_ + row) * weight_.scale_stride;
    if (F::kFolded || weight_.scale_type == ONNXQ_FLOAT16) {
      fetch<uint16_t>(scales_, scales + 2 * fetched_block_, weight_.scale_stride, rows_left, 0);
    } else {
      fetch<uint32_t>(scales_, scales + 4 * fetched_block_, weight_.scale_stride, rows_left, 0);
    }
    const uint8_t* zeros = weight_.zeros
                               ? weight_.zeros + (feature_ + row) * weight_.zero_stride +
                                     (F::kBits == 4 ? fetched_block_ >> 1 : fetched_block_)
                               : nullptr;
    fetch<uint8_t>(zeros_, zeros, weight_.zero_stride, zeros ? rows_left : 0,
                   default_zeros(F::kBits));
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
        offsets.at[i] =
            Unpacker<F>::offset_of(zero_of_block(zeros_[first + i], fetched_block_, F::kBits));
      }
      const int group = (lane_ / F::kEntries * F::kEntries + first) / 4;
      uint8_t* entry = entry_at(lane_ % F::kEntries, group);
      ptx::store(entry, scales);
      ptx::store(entry + kTableEntryBytes / 2, offsets);
    }
  }

  // Floats, or with kFolded, pairs of float16.
  __device__ __forceinline__ FeatureWords scales(int entry) const {
    return ptx::load<FeatureWords>(entry_at(entry, lane_ / 4));
  }

  __device__ __forceinline__ FeatureWords offsets(int entry) const {
    return ptx::load<FeatureWords>(entry_at(entry, lane_ / 4) + kTableEntryBytes / 2);
  }

  // Chunk `chunk` of feature 4 * group + row.
  __device__ __forceinline__ uint8_t* chunk_at(int buffer, int group, int row, int chunk) const {
    return shared_ + buffer * kSliceBytes + (4 * group + row) * kSliceRowBytes +
           (chunk ^ swizzle(group)) * kChunkBytes;
  }

  // The code buffers, for other uses once the last slice is done.
  __device__ __forceinline__ uint8_t* scratch() const { return shared_; }

 private:
  // Eight different values, of which the first four differ even without their lowest bit. XOR-ed
  // into a chunk's position, it spreads over the banks both 8 rows of one chunk and 4 rows of two.
  __device__ __forceinline__ static int swizzle(int index) {
    return (index & 3) << 1 | (index >> 2 & 1);
  }

  __device__ __forceinline__ uint8_t* entry_at(int entry, int group) const {
    return shared_ + 2 * kSliceBytes + entry * kTableEntryBytes +
           (group ^ swizzle(entry)) * kChunkBytes;
  }

  template <class Stored>
  __device__ __forceinline__ static void fetch(uint32_t (&words)[F::kEntries],
                                               const uint8_t* source, int64_t stride, int present,
                                               uint32_t otherwise) {
#pragma unroll
    for (int i = 0; i < F::kEntries; ++i) {
      words[i] = otherwise;
      if (i < present) words[i] = ptx::load<Stored>(source + i * static_cast<uint32_t>(stride));
    }
  }

  const Weight& weight_;
  const int64_t feature_;
  const int features_, k_end_, lane_;
  uint8_t* const shared_;
  uint32_t scales_[F::kEntries], zeros_[F::kEntries];
  int fetched_block_;
};

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda
