// The host's version of the wrappers in custom_ops/cuda/ptx.cuh, which includes this.
#pragma once

#include <cstring>

#include "simt.h"

#define ONNXQ_TENSOR_CORES
#define ONNXQ_WARP_GROUPS

namespace onnxq::cuda::ptx {

using simt::shared_memory;

inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const uint8_t*>(pointer) - shared_memory());
}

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

template <class Value>
Value opaque(Value value) {
  return value;
}

template <class Stored>
void load_if(bool wanted, uint32_t& value, const void* source) {
  if (wanted) value = load<Stored>(source);
}

inline void load_if(bool wanted, uint4& value, const void* source) {
  if (wanted) value = load<uint4>(source);
}

inline void wait_for_previous_kernel(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().awaited_previous_grid = true;
}

// Reads the byte, so that AddressSanitizer checks the address.
inline void prefetch(const void* source) { (void)*static_cast<const volatile uint8_t*>(source); }

template <class T>
Pair add(Pair a, Pair b);
Pair multiply_float16(Pair a, Pair b);

void copy_async_if(bool wanted, void* destination, const void* source, bool blank = false);
inline void commit_copies(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().copies.commit();
}

template <int kPending>
void wait_for_copies(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().copies.wait(kPending);
}

uint4 load_matrices(const void* row);

template <class T>
void mma(const FragmentA& a, const FragmentB& b, FragmentC& c);

inline void publish_to_wgmma(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().unpublished_copies = false;
}

// On a GPU this follows each ordinary write of a wgmma's operand.
template <class Register>
void pin(Register&) {
  simt::thread_state().unfenced_registers = true;
}

inline void begin_wgmmas(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().unfenced_registers = false;
}
void wgmma(const FragmentA& a, uint64_t b, FragmentC (&c)[16]);
inline void commit_wgmmas(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().wgmmas.commit();
}

template <int kPending>
void wait_for_wgmmas(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().wgmmas.wait(kPending);
}

}  // namespace onnxq::cuda::ptx
