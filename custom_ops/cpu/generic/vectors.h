// Vector types and the helpers that need no particular instruction set.
//
// A file in isa/ defines ONNXQ_VECTOR_BYTES, includes this, defines the functions declared under
// "The layer", and then includes all_kernels.h.
//
// Everything in this folder has internal linkage and uses no template or inline function of the
// standard library. The linker keeps only one copy of such a function, and it might keep the one
// compiled for instructions that the processor lacks.
#pragma once

#include "../../common/layout.h"
#include "../kernel_set.h"

#define ONNXQ_INLINE inline __attribute__((always_inline))
#define ONNXQ_INLINE_LAMBDA __attribute__((always_inline))
// For a function that is not worth a copy for each constant argument.
#ifdef __clang__
#define ONNXQ_ONE_COPY __attribute__((noinline))
#else
#define ONNXQ_ONE_COPY __attribute__((noipa))
#endif
// For loops over arrays that must live in registers.
#define ONNXQ_UNROLL _Pragma("GCC unroll 16")
#define ONNXQ_NO_UNROLL _Pragma("GCC unroll 1")

namespace onnxq::cpu {
namespace {

constexpr int kLanes = ONNXQ_VECTOR_BYTES / 4;
constexpr int kCacheLine = 64;

typedef float Floats __attribute__((vector_size(ONNXQ_VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(ONNXQ_VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(ONNXQ_VECTOR_BYTES)));
typedef uint64_t Longs __attribute__((vector_size(ONNXQ_VECTOR_BYTES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(ONNXQ_VECTOR_BYTES)));
typedef uint16_t Halves __attribute__((vector_size(ONNXQ_VECTOR_BYTES / 2)));
typedef int8_t Bytes16 __attribute__((vector_size(16)));
typedef int32_t Ints4 __attribute__((vector_size(16)));
typedef float Floats4 __attribute__((vector_size(16)));

// The layer. It also defines these constants:
//   kTileRows, kTileVectors  the shape of the int8 sums that fit in registers
//   kRegisters               how many vectors the registers hold
//   kNarrowSums              `dot` sums in int16, and wraps around; codes must be below 128
//   kSignedCodes             `dot` reads codes as signed bytes
//   kMatrixDots              `dot_matrices` takes less time than two `dot`
//   kFastPairs               `dot_pairs` takes less time than two `multiply_add`

// A quarter is four lanes, or 16 bytes. Quarter i of the result is read from first + i * stride.
ONNXQ_INLINE Words load_quarters(const uint8_t* first, int64_t stride);
// Transposes the 4 x 4 words that the four vectors hold in each quarter.
ONNXQ_INLINE void transpose_quarters(Words (&words)[4]);
// Four activations in the form that `dot` takes. It may read 8 bytes.
ONNXQ_INLINE Ints load_quad(const int8_t* activations);
// In each lane, adds the products of its four codes with its four activations.
ONNXQ_INLINE Ints dot(Ints sums, Words codes, Ints quad);
// The sums of `dot` as int32, times a small factor.
ONNXQ_INLINE Ints widen_sums(Ints sums, int16_t factor);
// In each lane, adds the products of its two pairs of int16. A template, so that a layer
// without kFastPairs may leave it out.
template <class Sums>
ONNXQ_INLINE Sums dot_pairs(Sums sums, Ints a, Ints b);
// In each 16 bits, the sum of two unsigned bytes times two signed ones. Only for kFastPairs.
template <class Vector>
ONNXQ_INLINE Vector weigh_bytes(Vector bytes, Vector factors);
// These two are only for kMatrixDots. The first swaps the upper half of `first` with the lower half
// of `second`. The second adds the products of two rows of eight activations with two columns of
// eight codes, to sums that are [row][column].
template <class Vector>
ONNXQ_INLINE void transpose_halves(Vector& first, Vector& second);
template <class Sums>
ONNXQ_INLINE Sums dot_matrices(Sums sums, Words codes, const int8_t* first_row,
                               const int8_t* second_row);
// a * b + c, fused or not.
ONNXQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c);
// The full product of the low half of each lane with `factor`.
ONNXQ_INLINE Longs multiply_low_halves(Longs lanes, uint32_t factor);
// Byte `index` of each lane.
ONNXQ_INLINE Words byte_of_lanes(Words words, int index);
// In each quarter, the bytes that the selector's number, from 0 to 15.
ONNXQ_INLINE Words shuffle_bytes(Words words, Words selector);
// Sixteen values in order, saturated to int8.
ONNXQ_INLINE Bytes16 narrow_to_bytes(const Ints (&values)[16 / kLanes]);
// kLanes signed bytes, from any address.
ONNXQ_INLINE Ints load_widened(const uint8_t* bytes);
ONNXQ_INLINE Floats floats_from_halves(Halves halves);
ONNXQ_INLINE Halves halves_from_floats(Floats values);

template <class T>
ONNXQ_INLINE T load(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

// Reads only the first kBytes, and leaves the rest zero.
template <class T, int kBytes>
ONNXQ_INLINE T load_start(const void* address) {
  if constexpr (sizeof(T) > 8 && kBytes < sizeof(T)) {
    // Word by word. A copy would go through memory, and stall the load of the whole vector.
    typedef uint64_t Parts __attribute__((vector_size(sizeof(T))));
    const auto part = [address](int i) {
      const auto* start = static_cast<const uint8_t*>(address);
      return 8 * i < kBytes ? load_start<uint64_t, (kBytes < 8 ? kBytes : 8)>(start + 8 * i) : 0;
    };
    static_assert(kBytes <= 32);
    if constexpr (sizeof(T) == 16) {
      return T(Parts{part(0)});
    } else {
      return T(Parts{part(0), part(1), part(2), part(3)});
    }
  } else {
    T value{};
    memcpy(&value, address, kBytes);
    return value;
  }
}

template <class T>
ONNXQ_INLINE void store(void* address, T value) {
  memcpy(address, &value, sizeof value);
}

template <class To, class From>
ONNXQ_INLINE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

// These two work on scalars and, lane by lane, on vectors.
template <class T>
ONNXQ_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
ONNXQ_INLINE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

ONNXQ_INLINE Floats splat(float value) { return value - Floats{}; }

ONNXQ_INLINE Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Lanes of `a` and `b`, which are numbered as if they stood side by side.
template <int... kLane>
ONNXQ_INLINE Ints pick_lanes(Ints a, Ints b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  // As floats, since x86 has more shuffles of two vectors for them.
  return Ints(__builtin_shuffle(Floats(a), Floats(b), Ints{kLane...}));
#endif
}

ONNXQ_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
ONNXQ_INLINE Floats to_floats(Words small) { return to_floats(reinterpret<Ints>(small)); }

// `combine` takes and returns Quarter, a vector of four lanes.
template <class Quarter, class Vector, class Combine>
ONNXQ_INLINE Quarter reduce_quarters(Vector lanes, Combine combine) {
  struct Quarters {
    Quarter part[kLanes / 4];
  };
  const Quarters quarters = reinterpret<Quarters>(lanes);
  Quarter all = quarters.part[0];
  ONNXQ_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) all = combine(all, quarters.part[i]);
  return all;
}

// Leaves the result in every lane.
template <class Quarter, class Combine>
ONNXQ_INLINE Quarter fold_four(Quarter all, Combine combine) {
  all = combine(all, Quarter{all[2], all[3], all[0], all[1]});
  return combine(all, Quarter{all[1], all[0], all[3], all[2]});
}

template <class Quarter, class Vector, class Combine>
ONNXQ_INLINE auto reduce_lanes(Vector lanes, Combine combine) {
  return fold_four(reduce_quarters<Quarter>(lanes, combine), combine)[0];
}

ONNXQ_INLINE float sum_of_lanes(Floats lanes) {
  return reduce_lanes<Floats4>(lanes, [](Floats4 a, Floats4 b) { return a + b; });
}

ONNXQ_INLINE float largest_lane(Floats lanes) {
  return reduce_lanes<Floats4>(lanes, [](Floats4 a, Floats4 b) { return larger(a, b); });
}

ONNXQ_INLINE int32_t largest_lane(Ints lanes) {
  return reduce_lanes<Ints4>(lanes, [](Ints4 a, Ints4 b) { return larger(a, b); });
}

ONNXQ_INLINE uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

// Which cache to prefetch into. The second level can wait for more lines at once, so a long run of
// memory arrives faster there. The values are those of __builtin_prefetch.
enum CacheLevel { kFirstLevel = 3, kSecondLevel = 2 };

// The address is an integer because it may lie past the buffer; a prefetch never faults.
template <CacheLevel kLevel = kFirstLevel>
ONNXQ_INLINE void prefetch(uintptr_t address, int64_t bytes = 1) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, kLevel);
  }
}

// Emits nothing, but stops the compiler from keeping what it read from memory in registers that
// it would then have to spill.
ONNXQ_INLINE void reread_memory() { asm("" ::: "memory"); }

// Runs task(i) for each i below count.
template <class Task>
void parallel_for(const ThreadPool& pool, int64_t count, Task task) {
  if (count == 1) {
    task(0);
  } else if (count > 1) {
    const auto run = [](void* argument, size_t i) { (*static_cast<Task*>(argument))(i); };
    pool.run(pool.context, count, run, &task);
  }
}

}  // namespace
}  // namespace onnxq::cpu
