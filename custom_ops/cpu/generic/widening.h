// Codes of 2, 3, 5 and 6 bits. The kernels know two layouts, two codes to a byte and one, and the
// other widths are widened to those on their way from memory.
#pragma once

#include "vectors.h"

namespace onnxq::cpu {
namespace {

constexpr int kQuarterBytes = 16;

constexpr int widened_bits(int bits) { return bits <= 4 ? 4 : 8; }
constexpr bool is_widened(int bits) { return bits != widened_bits(bits); }

// Gives a byte to each of the 16 fields that a quarter starts with.
template <int kField>
ONNXQ_INLINE Words spread_fields(Words stream) {
  // Two neighbouring fields always lie within two bytes, and a product lifts them to the top.
  UnsignedShorts selector, lift;
  _Pragma("GCC unroll 32") for (int i = 0; i < 2 * kLanes; ++i) {
    const int first_bit = i % 8 * 2 * kField;
    selector[i] = first_bit / 8 * 0x0101 + 0x0100;
    lift[i] = 1 << (16 - 2 * kField - first_bit % 8);
  }
  const UnsignedShorts top = UnsignedShorts(shuffle_bytes(stream, Words(selector))) * lift;
  constexpr uint16_t kLow = (1 << kField) - 1, kHigh = kLow << 8;
  return Words((top >> (16 - 2 * kField) & kLow) | (top >> (8 - kField) & kHigh));
}

// A vector of codes, widened to kTo bits.
template <int kBits, int kTo>
struct CodeVector {
  static constexpr int kField = kBits * 8 / kTo;  // the bits that become a byte
  static constexpr int kBytes = sizeof(Words) * kField / 8;
  static constexpr int kReach = kBytes + kQuarterBytes - 2 * kField;  // what `read` touches

  static ONNXQ_INLINE Words read(const uint8_t* stream) {
    return widen(load_quarters(stream, 2 * kField));
  }

  // From the start of each quarter.
  static ONNXQ_INLINE Words widen(Words quarters) {
    if constexpr (kBits == kTo) {
      return quarters;
    } else {
      constexpr uint32_t kLow = 0x01010101 * ((1 << kBits) - 1);
      const Words fields = spread_fields<kField>(quarters);
      return kTo == 8 ? fields : (fields & kLow) | (fields << (kTo - kBits) & kLow << 4);
    }
  }
};

// Rows of codes or zeros in a buffer, which ends at `end`.
struct PackedRows {
  const uint8_t* first;
  int64_t stride;
  const uint8_t* end;
  int rows;
};

// Writes `bytes` of each row, and up to a vector more.
template <int kBits, int kTo>
void widen_rows(PackedRows from, int64_t bytes, uint8_t* to, int64_t stride) {
  using Vector = CodeVector<kBits, kTo>;
  for (; from.rows > 0; --from.rows, from.first += from.stride, to += stride) {
    const uint8_t* stream = from.first;
    ONNXQ_NO_UNROLL
    for (int64_t done = 0; done < bytes; done += sizeof(Words), stream += Vector::kBytes) {
      if (__builtin_expect(from.end - stream >= Vector::kReach, true)) {
        store(to + done, Vector::read(stream));
      } else {
        uint8_t rest[Vector::kReach] = {};
        memcpy(rest, stream, from.end - stream);
        store(to + done, Vector::read(rest));
      }
    }
  }
}

using Widen = void (*)(PackedRows from, int64_t bytes, uint8_t* to, int64_t stride);

// Null for the widths that the kernels read as they lie.
Widen code_widener(int bits) {
  return with_any_code_width(bits, [](auto width) -> Widen {
    constexpr int kBits = decltype(width)::kBits;
    if constexpr (is_widened(kBits)) return widen_rows<kBits, widened_bits(kBits)>;
    return nullptr;
  });
}

}  // namespace
}  // namespace onnxq::cpu
