// The host's version of the wrappers in ptx.cuh, which includes this, and in ptx_mma.cuh.
#pragma once

#include <cstring>

#include "simt.h"

#define ONNXQ_TENSOR_CORES
#define ONNXQ_CLUSTERS
#define ONNXQ_WARP_GROUPS

namespace onnxq::cuda::ptx {

using simt::shared_memory;

inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const uint8_t*>(pointer) - shared_memory());
}

inline const uint8_t* in_global_memory(const uint8_t* pointer) {
  if (simt::is_shared(pointer)) simt::fail("shared memory is taken for global memory");
  return pointer;
}

// Not inlined, so that its return address tells one instruction from another.
void check_access(const void* address, size_t bytes, simt::Access kind);

template <class V>
[[gnu::always_inline]] inline V load(const void* source) {
  check_access(source, sizeof(V), simt::Access::kRead);
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
[[gnu::always_inline]] inline void store(void* destination, V value) {
  check_access(destination, sizeof(V), simt::Access::kWrite);
  std::memcpy(destination, &value, sizeof value);
}

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector);
inline uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  return (value & mask) | bits;
}

float widen_float16(uint16_t bits);
uint16_t narrow_to_float16(float value);

template <class T>
Pair narrow_pair(float low, float high);

template <int kHalf>
Pair repeat_half(Pair pair) {
  return (pair >> 16 * kHalf & 0xFFFF) * 0x00010001;
}

int32_t dot_bytes(uint32_t codes, uint32_t values, int32_t sum);
inline float power_of_two(float exponent) { return exponent < -126 ? 0.0f : exp2f(exponent); }

template <class Value>
Value opaque(Value value) {
  return value;
}

template <class Stored>
void load_if(bool wanted, uint32_t& value, const void* source) {
  using Bits = std::conditional_t<sizeof(Stored) == 1, uint8_t,
                                  std::conditional_t<sizeof(Stored) == 2, uint16_t, uint32_t>>;
  if (wanted) value = load<Bits>(source);
}

inline void load_if(bool wanted, uint4& value, const void* source) {
  if (wanted) value = load<uint4>(source);
}

inline void wait_for_previous_kernel(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().awaited_previous_grid = true;
}

// Every kernel is emulated as if the one before it had called this at once.
inline void let_next_kernel_start() {}

// The worst that an unfinished kernel could have left there, for every other warp.
inline int32_t peek(const int32_t* source) {
  return threadIdx.x / simt::kWarpSize % 2 ? INT32_MAX - (*source & 1) : *source;
}

template <int kNumber>
void sync_threads(int count, simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::block_barrier(kNumber, count);
}

// Reads the byte, so that AddressSanitizer checks the address.
inline void prefetch(const void* source) { (void)*static_cast<const volatile uint8_t*>(source); }

template <class T>
Pair add(Pair a, Pair b);
Pair multiply_float16(Pair a, Pair b);

void start_copy(void* destination, const void* source, size_t bytes, bool blank);

[[gnu::always_inline]] inline void copy_async_if(bool wanted, void* destination, const void* source,
                                                 bool blank = false) {
  if (wanted) start_copy(destination, source, 16, blank);
}

inline void copy_word_async_if(bool wanted, void* destination, const void* source) {
  if (wanted) start_copy(destination, source, 4, false);
}

inline void commit_copies(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().copies.commit();
}

template <int kPending>
void wait_for_copies(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().copies.wait(kPending);
}

uint4 load_matrices(const void* row);
uint4 load_transposed_matrices(const void* row);

template <class T>
void mma(const FragmentA& a, const FragmentB& b, FragmentC& c);

}  // namespace onnxq::cuda::ptx
