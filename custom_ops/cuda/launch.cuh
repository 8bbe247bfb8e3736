// What the host knows about the card, and the one way in which kernels are launched.
#pragma once

#include <stdexcept>

#include "threads.cuh"

namespace onnxq::cuda {

struct Card {
  int capability;  // such as 86
  // What the kernels may use: those things that the code which runs here was compiled with, and
  // that the kernel set allows. Clusters come with bulk copies and overlapping kernels.
  bool has_tensor_cores, has_clusters, has_wgmma;
  int multiprocessors;
  int shared_bytes_per_block, shared_bytes_per_multiprocessor;

  // How many blocks of this size shared memory lets a multiprocessor hold.
  int resident_blocks(int shared_bytes) const {
    constexpr int kReservedPerBlock = 1024;
    return shared_bytes_per_multiprocessor / (shared_bytes + kReservedPerBlock);
  }
};

Card current_card();

// From sm_90 a kernel can be set up while the one ahead of it ends, which matters when both take
// microseconds. It must then call ptx::wait_for_previous_kernel() before it touches any memory that
// is not constant. A multiprocessor cannot divide L1 and shared memory anew while it is busy, so a
// kernel makes room for the next by running with all the shared memory that there is.
enum class Start { kAfterPrevious, kEarly, kEarlyMakingRoom };

struct Geometry {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int layers = 1;  // gridDim.y
  Start start = Start::kAfterPrevious;
  int cluster = 1;  // neighbouring blocks
};

// Enough blocks to fill the card, for a kernel that strides over `items`.
Geometry striding_geometry(int64_t items, int items_per_block, int threads);

void check(cudaError_t status, const char* what);

// `attributes` is storage that the result may point to.
cudaLaunchConfig_t configure(const char* name, const void* kernel, const Geometry& geometry,
                             void* stream, cudaLaunchAttribute (&attributes)[2]);

template <class Parameters>
void launch(const char* name, void (*kernel)(Parameters), const Geometry& geometry, void* stream,
            const Parameters& parameters) {
  cudaLaunchAttribute attributes[2] = {};
  const cudaLaunchConfig_t config =
      configure(name, reinterpret_cast<const void*>(kernel), geometry, stream, attributes);
  check(cudaLaunchKernelEx(&config, kernel, parameters), name);
}

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// These turn a run-time choice into a template argument: `use` is called with a value of the type.
template <class Use>
void with_half_type(OnnxqType type, Use use) {
  type == ONNXQ_FLOAT16 ? use(Float16{}) : use(BFloat16{});
}

template <class Use>
void with_type(OnnxqType type, Use use) {
  type == ONNXQ_FLOAT32 ? use(float{}) : with_half_type(type, use);
}

template <int... kChoices, class Use>
void with_one_of(int value, Use use) {
  const auto use_if_equal = [&](auto choice) {
    if (value == choice) use(choice);
    return value == choice;
  };
  if (!(use_if_equal(std::integral_constant<int, kChoices>{}) || ...)) {
    throw std::logic_error("no CUDA kernel was compiled for this case");
  }
}

}  // namespace onnxq::cuda
