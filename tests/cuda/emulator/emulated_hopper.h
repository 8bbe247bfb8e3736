// The host's version of the wrappers in custom_ops/cuda/ptx_hopper.cuh, which includes this.
#pragma once

#include "mbarriers.h"

namespace onnxq::cuda::ptx {

inline void initialize_barrier(Barrier* barrier, int arrivals) {
  simt::initialize_mbarrier(barrier, arrivals);
}

inline void fence_bulk_copies(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::fence_async_proxy();
}

inline void wait_for_phase(Barrier* barrier, int parity, simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::wait_for_phase(barrier, parity);
}

inline void arrive_if(bool wanted, Barrier* barrier, simt::Line line = {}) {
  if (wanted && !simt::is_omitted(line)) simt::arrive(barrier, 0);
}

inline void arrive_expecting(Barrier* barrier, int bytes, simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::arrive(barrier, bytes);
}

inline void arrive_after_copies(Barrier* barrier, simt::Line line = {}) {
  if (simt::is_omitted(line)) return;
  simt::arrive_later(barrier, simt::thread_state().copies.hand_over());
  simt::thread_state().handed_over_copies = true;
}

inline void wait_for_all_copies(simt::Line line = {}) {
  if (simt::is_omitted(line)) return;
  simt::thread_state().copies.hand_over()();
  simt::thread_state().handed_over_copies = false;
}

void copy_bulk(void* destination, const void* source, int bytes, Barrier* barrier);
void copy_box(void* destination, const CUtensorMap* map, int column, int row, Barrier* barrier);
inline void prefetch_map(const CUtensorMap*) {}

inline void sync_cluster(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::cluster_barrier();
}

inline float4 load_from_block(const void* own, int rank) {
  simt::access(own, sizeof(float4), simt::Access::kRead, nullptr);
  return *static_cast<const float4*>(simt::in_block(own, rank));
}

inline void store_to_block(void* own, int rank, float4 value) {
  simt::access(own, sizeof(float4), simt::Access::kWrite, nullptr);
  *static_cast<float4*>(simt::in_block(own, rank)) = value;
}

// Registers are not emulated.
template <int kCount>
void give_up_registers() {}
template <int kCount>
void take_registers() {}

// On a GPU this follows each ordinary write of a wgmma's operand.
template <class Register>
void pin(Register&) {
  simt::thread_state().unfenced_registers = true;
}

inline void begin_wgmmas(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().unfenced_registers = false;
}

void start_wgmma(const FragmentA& a, uint64_t b, FragmentC* c, int rows_of_b);

template <int kFragments>
void wgmma(const FragmentA& a, uint64_t b, FragmentC (&c)[kFragments]) {
  start_wgmma(a, b, c, 8 * kFragments);
}

inline void commit_wgmmas(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().wgmmas.commit();
}

template <int kPending>
void wait_for_wgmmas(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::thread_state().wgmmas.wait(kPending);
}

}  // namespace onnxq::cuda::ptx
