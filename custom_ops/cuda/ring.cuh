// Stages of shared memory that a producer fills and consumers free, in turn, with a pair of
// mbarriers for each.
#pragma once

#include "elements.cuh"
#include "ptx_hopper.cuh"

namespace onnxq::cuda {

constexpr int kStageBarrierBytes = 2 * sizeof(Barrier);

#ifdef ONNXQ_CLUSTERS

// Each thread keeps its own place in the ring.
class Ring {
 public:
  // The barriers are at that offset in shared memory.
  __device__ __forceinline__ Ring(uint32_t barriers, int stages)
      : barriers_(barriers), stages_(stages) {}

  // For the whole block, which must then fence bulk copies and synchronize.
  __device__ __forceinline__ void initialize(int arrivals_to_fill, int consuming_warps) const {
    if (static_cast<int>(threadIdx.x) >= stages_) return;
    ptx::initialize_barrier(filled(threadIdx.x), arrivals_to_fill);
    ptx::initialize_barrier(freed(threadIdx.x), consuming_warps);
  }

  __device__ __forceinline__ int stage() const { return stage_; }

  __device__ __forceinline__ void advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  // For the producer, which gets the barrier that its copies are to complete.
  __device__ __forceinline__ Barrier* wait_until_free() const {
    ptx::wait_for_phase(freed(stage_), parity_ ^ 1);
    return filled(stage_);
  }

  __device__ __forceinline__ void wait_until_filled() const {
    ptx::wait_for_phase(filled(stage_), parity_);
  }

  // For a whole warp that has read the current stage with ordinary loads. Without the fence, the
  // next copy could overtake a load that is still in flight.
  __device__ __forceinline__ void release_after_loads() const {
    ptx::fence_bulk_copies();
    __syncwarp();  // the lanes meet anyway
    release(stage_);
  }

  // For a whole warp, all of which is done with that stage. -1 is no stage.
  __device__ __forceinline__ void release(int stage) const {
    ptx::arrive_if(lane() == 0 && stage >= 0, freed(stage));
  }

 private:
  __device__ __forceinline__ Barrier* filled(int stage) const {
    return reinterpret_cast<Barrier*>(shared_at(barriers_ + stage * kStageBarrierBytes));
  }

  __device__ __forceinline__ Barrier* freed(int stage) const { return filled(stage) + 1; }

  const uint32_t barriers_;
  const int stages_;
  int stage_ = 0, parity_ = 0;
};

#endif  // ONNXQ_CLUSTERS

}  // namespace onnxq::cuda
