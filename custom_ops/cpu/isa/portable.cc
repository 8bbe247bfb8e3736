// The layer for any little-endian processor, in the compiler's own 16-byte vectors.
// generic/vectors.h says what each part means.
#define ONNXQ_VECTOR_BYTES 16
#include "../generic/vectors.h"

namespace onnxq::cpu {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

typedef int16_t Shorts __attribute__((vector_size(16)));

constexpr int kTileRows = 4, kTileVectors = 2, kRegisters = 16;
constexpr bool kNarrowSums = true, kSignedCodes = false, kMatrixDots = false, kFastPairs = false;

Words load_quarters(const uint8_t* first, int64_t) { return load<Words>(first); }

void transpose_quarters(Words (&words)[4]) {
  const auto zip_low = [](Words a, Words b) { return Words{a[0], b[0], a[1], b[1]}; };
  const auto zip_high = [](Words a, Words b) { return Words{a[2], b[2], a[3], b[3]}; };
  const Words even[2] = {zip_low(words[0], words[2]), zip_high(words[0], words[2])};
  const Words odd[2] = {zip_low(words[1], words[3]), zip_high(words[1], words[3])};
  ONNXQ_UNROLL
  for (int half = 0; half < 2; ++half) {
    words[2 * half] = zip_low(even[half], odd[half]);
    words[2 * half + 1] = zip_high(even[half], odd[half]);
  }
}

Ints load_quad(const int8_t* activations) { return Ints{} + load<int32_t>(activations); }

Ints dot(Ints sums, Words codes, Ints quad) {
  const Shorts even = Shorts(UnsignedShorts(quad) << 8) >> 8, odd = Shorts(quad) >> 8;
  const Shorts pairs = (Shorts(codes) & 0xFF) * even + (Shorts(codes) >> 8) * odd;
  // Unsigned, since a sum may wrap on its way to a total that fits.
  return Ints(UnsignedShorts(sums) + UnsignedShorts(pairs));
}

Ints widen_sums(Ints sums, int16_t factor) {
  return ((Ints(Words(sums) << 16) >> 16) + (sums >> 16)) * factor;
}

Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

Longs multiply_low_halves(Longs lanes, uint32_t factor) { return (lanes & 0xFFFFFFFF) * factor; }

Words shuffle_bytes(Words words, Words selector) {
  Bytes16 bytes{};
  ONNXQ_UNROLL
  for (int i = 0; i < 16; ++i) bytes[i] = Bytes16(words)[Bytes16(selector)[i]];
  return Words(bytes);
}

Words byte_of_lanes(Words words, int index) { return (words >> (8 * index)) & 0xFF; }

Bytes16 narrow_to_bytes(const Ints (&values)[4]) {
  Bytes16 bytes{};
  ONNXQ_UNROLL
  for (int i = 0; i < 16; ++i)
    bytes[i] = smaller(larger(values[i / 4], Ints{} - 128), Ints{} + 127)[i % 4];
  return bytes;
}

Ints load_widened(const uint8_t* bytes) {
  const Words all = Words{} + load<uint32_t>(bytes);
  return Ints(all * Words{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
}

// Shifted left by 13, a float16's fields line up with a float32's; the exponent biases differ.
constexpr int32_t kExponentGap = (127 - 15) << 23;

Floats floats_from_halves(Halves halves) {
  const Ints bits = __builtin_convertvector(halves, Ints), magnitude = bits & 0x7FFF;
  const Ints normal = (magnitude << 13) + kExponentGap;
  const Ints subnormal = Ints(to_floats(magnitude) * 0x1p-24f);
  const Ints finite = magnitude < 0x400 ? subnormal : normal;
  const Ints unsigned_bits = magnitude >= 0x7C00 ? normal + kExponentGap : finite;
  return Floats(Words(unsigned_bits) | Words(bits & 0x8000) << 16);
}

Halves halves_from_floats(Floats values) {
  const Words magnitude = Words(values) & 0x7FFFFFFF;
  const Floats size = Floats(magnitude);
  const Words normal = (magnitude - kExponentGap + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // The last place of 0.5 is 2^-24, the step of subnormal halves, so the addition rounds.
  const Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));
  const Words finite = size < 0x1p-14f ? subnormal : normal;
  const Words infinite_or_nan = size == size ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words bits = size < 65520.0f ? finite : infinite_or_nan;
  return __builtin_convertvector(bits | (Words(values) >> 16 & 0x8000), Halves);
}

}  // namespace
}  // namespace onnxq::cpu

#include "../generic/all_kernels.h"

const onnxq::cpu::KernelSet onnxq::cpu::kPortableKernels = kAllKernels;
