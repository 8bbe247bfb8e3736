// What sm_90 added: mbarriers, bulk copies, clusters and wgmma. See ptx.cuh.
#pragma once

#include <cuda.h>

#include "ptx.cuh"

namespace onnxq::cuda {

// An mbarrier, in shared memory. A phase ends once a set number of arrivals have come, and all the
// bytes that were expected.
using Barrier = uint64_t;

}  // namespace onnxq::cuda

#ifdef ONNXQ_EMULATED
#include "emulated_hopper.h"
#else

namespace onnxq::cuda::ptx {

#ifdef ONNXQ_CLUSTERS

__device__ __forceinline__ void initialize_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals));
}

// Bulk copies reach shared memory by another path than loads and stores. This puts the thread's
// earlier accesses ahead of them: the barriers that it initialized, and its reads of a stage.
__device__ __forceinline__ void fence_bulk_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits for the end of the phase with that parity. A new barrier has just ended an odd one.
__device__ __forceinline__ void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
      "@!p bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// There is no branch, at which the assembler would wait for the wgmmas in flight.
__device__ __forceinline__ void arrive_if(bool wanted, Barrier* barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          shared_address(barrier)),
      "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Arrives later, when the copies that this thread has started have landed.
__device__ __forceinline__ void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

__device__ __forceinline__ void wait_for_all_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// On sm_120, a copy to shared::cluster is a call into the driver, which then reserves gigabytes for
// stacks. Older toolkits have no other spelling, so launch.cu keeps their code from running there.
#if CUDART_VERSION >= ONNXQ_BLACKWELL_TOOLKIT
#define ONNXQ_OWN_SHARED "shared::cta"
#else
#define ONNXQ_OWN_SHARED "shared::cluster"
#endif

// From global to shared memory. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void copy_bulk(void* destination, const void* source, int bytes,
                                          Barrier* barrier) {
  asm volatile("cp.async.bulk." ONNXQ_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(destination)),
               "l"(source), "r"(bytes), "r"(shared_address(barrier))
               : "memory");
}

// The map's box at that corner, with zeros where it overhangs the matrix. Those bytes count too.
__device__ __forceinline__ void copy_box(void* destination, const CUtensorMap* map, int column,
                                         int row, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(destination)),
      "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier))
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// For every thread of the cluster.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ uint32_t address_in_block(const void* own, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// These reach the same place in the shared memory of another block of the cluster, which must have
// started and not ended.
__device__ __forceinline__ float4 load_from_block(const void* own, int rank) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address_in_block(own, rank)));
  return value;
}

__device__ __forceinline__ void store_to_block(void* own, int rank, float4 value) {
  asm volatile(
      "st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address_in_block(own, rank)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

#endif  // ONNXQ_CLUSTERS

#ifdef ONNXQ_WARP_GROUPS

// These move registers between the warp groups of a block, until each thread has kCount.
template <int kCount>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// These stop the compiler from moving a register's ordinary uses across a wgmma's fence or wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(Pair& value) { asm volatile("" : "+r"(value)); }

// Must come between ordinary writes of registers and a wgmma that uses them.
__device__ __forceinline__ void begin_wgmmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// The first operands of the instruction are its sums, four for every eight tokens.
// clang-format off
#define ONNXQ_TEXT_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define ONNXQ_TEXT_32 ONNXQ_TEXT_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define ONNXQ_TEXT_64 ONNXQ_TEXT_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ONNXQ_TEXT_128 ONNXQ_TEXT_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ONNXQ_TEXT_256 ONNXQ_TEXT_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// clang-format on
#define ONNXQ_SUMS_8(i) \
  "+f"(c[i].values[0]), "+f"(c[i].values[1]), "+f"(c[i].values[2]), "+f"(c[i].values[3])
#define ONNXQ_SUMS_16(i) ONNXQ_SUMS_8(i), ONNXQ_SUMS_8(i + 1)
#define ONNXQ_SUMS_32(i) ONNXQ_SUMS_16(i), ONNXQ_SUMS_16(i + 2)
#define ONNXQ_SUMS_64(i) ONNXQ_SUMS_32(i), ONNXQ_SUMS_32(i + 4)
#define ONNXQ_SUMS_128(i) ONNXQ_SUMS_64(i), ONNXQ_SUMS_64(i + 8)
#define ONNXQ_SUMS_256(i) ONNXQ_SUMS_128(i), ONNXQ_SUMS_128(i + 16)

// Starts c [64 x tokens] += a [64 x 16] times the transpose of b [tokens x 16] in float16, across
// four warps. Each holds 16 rows, as for mma. No operand may be touched until wait_for_wgmmas.
#define ONNXQ_WGMMA(tokens, others)                                                               \
  __device__ __forceinline__ void wgmma(const FragmentA& a, uint64_t b,                           \
                                        FragmentC(&c)[tokens / 8]) {                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, 1, 0; wgmma.mma_async.sync.aligned.m64n" #tokens \
                 "k16.f32.f16.f16 {" ONNXQ_TEXT_##tokens "}, " others ", p, 1, 1, 0; }"           \
                 : ONNXQ_SUMS_##tokens(0)                                                         \
                 : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b));   \
  }

ONNXQ_WGMMA(16, "{%8, %9, %10, %11}, %12")
ONNXQ_WGMMA(32, "{%16, %17, %18, %19}, %20")
ONNXQ_WGMMA(64, "{%32, %33, %34, %35}, %36")
ONNXQ_WGMMA(128, "{%64, %65, %66, %67}, %68")
ONNXQ_WGMMA(256, "{%128, %129, %130, %131}, %132")

__device__ __forceinline__ void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#endif  // ONNXQ_WARP_GROUPS

}  // namespace onnxq::cuda::ptx

#endif  // ONNXQ_EMULATED
