// The host's version of the wrappers in custom_ops/cuda/ptx.cuh, which includes this.
#pragma once

#include <cstring>

#include "simt.h"

#define ONNXQ_TENSOR_CORES

namespace onnxq::cuda::ptx {

using simt::commit_copies;
using simt::shared_memory;

// Not inlined, so that its return address tells one instruction from another.
void check_access(const void* address, size_t bytes);

template <class V>
[[gnu::always_inline]] inline V load(const void* source) {
  check_access(source, sizeof(V));
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
[[gnu::always_inline]] inline void store(void* destination, V value) {
  check_access(destination, sizeof(V));
  std::memcpy(destination, &value, sizeof value);
}

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector);
inline uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  return (value & mask) | bits;
}

float widen_float16(uint16_t bits);
uint16_t narrow_to_float16(float value);

inline void wait_for_previous_kernel() { simt::await_previous_grid(); }

// Reads the byte, so that AddressSanitizer checks the address.
inline void prefetch(const void* source) { (void)*static_cast<const volatile uint8_t*>(source); }

template <class T>
Pair add(Pair a, Pair b);
Pair multiply_float16(Pair a, Pair b);

void copy_async(void* destination, const void* source, bool present = true);

template <int kPending>
void wait_for_copies() {
  simt::wait_for_copies(kPending);
}

uint4 load_matrices(const void* row);

template <class T>
void mma(const FragmentA& a, const FragmentB& b, FragmentC& c);

}  // namespace onnxq::cuda::ptx
