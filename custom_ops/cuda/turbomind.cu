// The TurboMind operations. All are one kernel, in which a thread makes one item of the output, and
// four of them are one permutation of nibbles with different index maps.
#include <stdexcept>
#include <string>

#include "../entry/checks.h"
#include "../entry/guard.h"
#include "elements.cuh"
#include "launch.cuh"
#include "onnxq_turbomind.h"

namespace onnxq::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kNibbles = 8;  // of a word
constexpr int kTileSide = 32;

template <class Maker>
struct Items {
  Maker make;
  int64_t count;
};

template <class Maker>
__global__ void __launch_bounds__(kThreads) make_items(const Items<Maker> items) {
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < items.count;
       i += int64_t{gridDim.x} * kThreads) {
    items.make(i);
  }
}

template <class Maker>
void launch_items(const Maker& maker, int64_t count, void* stream) {
  if (count == 0) return;
  launch("a TurboMind operation", make_items<Maker>, striding_geometry(count, kThreads, kThreads),
         stream, Items<Maker>{maker, count});
}

// In AWQ order, nibbles 0 to 7 hold the elements 0, 2, 4, 6, 1, 3, 5, 7.
__device__ __forceinline__ int element_in_nibble(int nibble) { return nibble % 4 * 2 + nibble / 4; }

__device__ __forceinline__ uint32_t element_of(const uint32_t* word, int64_t element) {
  return ptx::load<uint32_t>(word) >> 4 * (element % 2 * 4 + element / 2) & 15;
}

// Element `index` of words that are packed along their last axis, counted flat.
__device__ __forceinline__ uint32_t flat_code(const uint32_t* words, int64_t index) {
  return element_of(words + (index >> 3), index & 7);
}

// Source::operator() gives the code for one nibble of one word of the output.
template <class Source>
struct PermutedWords {
  uint32_t* output;
  Source source;

  __device__ __forceinline__ void operator()(int64_t word) const {
    uint32_t packed = 0;
#pragma unroll
    for (int nibble = 0; nibble < kNibbles; ++nibble) packed |= source(word, nibble) << 4 * nibble;
    ptx::store(output + word, packed);
  }
};

struct FragmentSource {
  const uint32_t* words;
  int64_t n;
  bool packed_along_k;

  __device__ __forceinline__ uint32_t operator()(int64_t word, int j) const {
    const int w = word & 3, lane = word >> 2 & 31;
    const int64_t tile = word >> 7, tiles_per_row = n / kTileSide;
    const int64_t row =
        tile / tiles_per_row * kTileSide + 16 * (w / 2) + 8 * (j / 2 % 2) + 2 * (lane % 4) + j / 4;
    const int64_t column = tile % tiles_per_row * kTileSide + 16 * (w % 2) + 8 * (j % 2) + lane / 4;
    return packed_along_k ? element_of(words + (row >> 3) * n + column, row & 7)
                          : flat_code(words, row * n + column);
  }
};

// Rows are whole heads, so the matrix is just a sequence of heads.
struct InterleavedHeadSource {
  const uint32_t* words;
  int64_t head_size;

  __device__ __forceinline__ uint32_t operator()(int64_t word, int nibble) const {
    const int64_t index = word * kNibbles + element_in_nibble(nibble), within = index % head_size;
    return flat_code(words, index - within + within / 2 + within % 2 * (head_size / 2));
  }
};

struct GateUpSource {
  const uint32_t *gate, *up;

  __device__ __forceinline__ uint32_t operator()(int64_t word, int nibble) const {
    const int element = element_in_nibble(nibble);
    return flat_code(element % 2 ? up : gate, word * (kNibbles / 2) + element / 2);
  }
};

__device__ __forceinline__ uint16_t half_bits(uint32_t integer, OnnxqType type) {
  const float value = static_cast<float>(integer);
  return type == ONNXQ_FLOAT16 ? narrow<Float16>(value).bits : narrow<BFloat16>(value).bits;
}

struct ZeroScalePairs {
  uint16_t* pairs;
  const uint16_t* scales;
  const uint32_t* zeros;
  OnnxqType type;

  __device__ __forceinline__ void operator()(int64_t i) const {
    const uint32_t bias = type == ONNXQ_FLOAT16 ? 64 : 128;
    ptx::store(pairs + 2 * i, half_bits(flat_code(zeros, i) + bias, type));
    ptx::store(pairs + 2 * i + 1, ptx::load<uint16_t>(scales + i));
  }
};

struct CodeValues {
  uint16_t* values;
  const uint32_t* words;
  OnnxqType type;

  __device__ __forceinline__ void operator()(int64_t i) const {
    ptx::store(values + i, half_bits(flat_code(words, i), type));
  }
};

constexpr int64_t kMostCodes = int64_t{1} << 56;

// Returns the number of words.
int64_t check_matrix(int64_t k, int64_t n) {
  require(k >= 0 && n >= 0, "a size is negative");
  require(n == 0 || k <= kMostCodes / n, "a matrix is too large");
  require(n % kNibbles == 0, "n must be a multiple of 8");
  return k * n / kNibbles;
}

void check_half_type(const OnnxqType& type) {
  require(is_one_of(type, {ONNXQ_FLOAT16, ONNXQ_BFLOAT16}), "the type must be float16 or bfloat16");
}

template <class Element>
void check_array(const Element* array, int64_t count) {
  require(array || count == 0, "a pointer is null");
  require(is_aligned(array, sizeof(Element)), "a pointer is not aligned to its element type");
}

template <class Output, class Input>
void check_arrays(const Output* output, int64_t outputs, const Input* input, int64_t inputs) {
  check_array(output, outputs);
  check_array(input, inputs);
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  require(address(output + outputs) <= address(input) || address(input + inputs) <= address(output),
          "an output overlaps another array");
}

void reformat(uint32_t* fragments, const uint32_t* words, int64_t k, int64_t n, bool packed_along_k,
              void* stream) {
  require(k % kTileSide == 0 && n % kTileSide == 0, "k and n must be multiples of 32");
  const int64_t count = check_matrix(k, n);
  check_arrays(fragments, count, words, count);
  launch_items(PermutedWords<FragmentSource>{fragments, {words, n, packed_along_k}}, count, stream);
}

}  // namespace
}  // namespace onnxq::cuda

using namespace onnxq;
using namespace onnxq::cuda;

const char* onnxq_reformat_s4_k_m8(uint32_t* fragments, const uint32_t* words, int64_t k, int64_t n,
                                   void* stream) {
  return guarded([&] { reformat(fragments, words, k, n, false, stream); });
}

const char* onnxq_reformat_s4_k8_m(uint32_t* fragments, const uint32_t* words, int64_t k, int64_t n,
                                   void* stream) {
  return guarded([&] { reformat(fragments, words, k, n, true, stream); });
}

const char* onnxq_convert_s4_k_m8(uint32_t* fragments, uint16_t* pairs, const uint32_t* qweight,
                                  const uint16_t* scales, const uint32_t* qzeros, int64_t k,
                                  int64_t n, int64_t groups, OnnxqType type, void* stream) {
  return guarded([&] {
    check_half_type(type);
    const int64_t zero_words = check_matrix(groups, n), count = zero_words * kNibbles;
    check_arrays(pairs, 2 * count, scales, count);
    check_arrays(pairs, 2 * count, qzeros, zero_words);
    const int64_t words = check_matrix(k, n);
    check_arrays(pairs, 2 * count, qweight, words);
    check_arrays(fragments, words, scales, count);
    check_arrays(fragments, words, qzeros, zero_words);
    check_arrays(fragments, words, pairs, 2 * count);
    reformat(fragments, qweight, k, n, false, stream);
    launch_items(ZeroScalePairs{pairs, scales, qzeros, type}, count, stream);
  });
}

const char* onnxq_transpose_qk_s4_k_m8_hf(uint32_t* moved, const uint32_t* words, int64_t k,
                                          int64_t n, int64_t head_size, void* stream) {
  return guarded([&] {
    const int64_t count = check_matrix(k, n);
    require(head_size > 0 && head_size % 2 == 0 && n % head_size == 0,
            "head_size must be positive and even, and divide n");
    check_arrays(moved, count, words, count);
    launch_items(PermutedWords<InterleavedHeadSource>{moved, {words, head_size}}, count, stream);
  });
}

const char* onnxq_fuse_w1_w3_s4_k_m8(uint32_t* fused, const uint32_t* gate, const uint32_t* up,
                                     int64_t k, int64_t n, void* stream) {
  return guarded([&] {
    const int64_t count = check_matrix(k, n);
    check_arrays(fused, 2 * count, gate, count);
    check_arrays(fused, 2 * count, up, count);
    launch_items(PermutedWords<GateUpSource>{fused, {gate, up}}, 2 * count, stream);
  });
}

const char* onnxq_dequantize_s4(uint16_t* values, const uint32_t* words, int64_t count,
                                OnnxqType type, void* stream) {
  return guarded([&] {
    check_half_type(type);
    check_arrays(values, check_matrix(count, kNibbles) * kNibbles, words, count);
    launch_items(CodeValues{values, words, type}, count * kNibbles, stream);
  });
}
