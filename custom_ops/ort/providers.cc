#include "providers.h"

#include "../entry/checks.h"
#include "../entry/dispatch.h"

namespace onnxq::ort {
namespace {

void run_on_session_threads(void* context, size_t count, void (*task)(void*, size_t),
                            void* argument) {
  const Run& run = *static_cast<const Run*>(context);
  throw_if_failed(run.api,
                  run.api.KernelContext_ParallelFor(run.context, task, count, 0, argument));
}

[[maybe_unused]] void execute_on_cpu(const Description& description, const Run& run) {
  const cpu::ThreadPool pool = threads_of(run);
  std::visit(
      [&](const auto& op) {
        if (check(op, ONNXQ_DEVICE_CPU)) run_kernel(op, pool);
      },
      description);
}

#ifdef ONNXQ_WITH_CUDA

// Memory from the session's arena. The arena knows which stream a chunk was taken on, so it can go
// back as soon as the kernel is queued, and after the first run no call reaches cudaMalloc.
class Workspace {
 public:
  Workspace(const Run& run, size_t bytes)
      : api_(run.api), allocator_(nullptr, api_.ReleaseAllocator) {
    if (bytes == 0) return;
    OrtAllocator* allocator;
    throw_if_failed(api_, api_.KernelContext_GetAllocator(run.context, run.memory(), &allocator));
    allocator_.reset(allocator);
    throw_if_failed(api_,
                    api_.KernelContext_GetScratchBuffer(run.context, run.memory(), bytes, &data_));
    if (!data_) throw std::bad_alloc();
  }

  ~Workspace() {
    if (data_) Owned<OrtStatus>(api_.AllocatorFree(allocator_.get(), data_), api_.ReleaseStatus);
  }

  void* data() const { return data_; }

 private:
  const Api& api_;
  Owned<OrtAllocator> allocator_;
  void* data_ = nullptr;
};

void execute_on_cuda(const Description& description, const Run& run) {
  void* stream = nullptr;
  throw_if_failed(run.api, run.api.KernelContext_GetGPUComputeStream(run.context, &stream));
  std::visit(
      [&](const auto& op) {
        if (!check(op, ONNXQ_DEVICE_CUDA)) return;
        const Workspace workspace(run, workspace_for(op));
        run_kernel(op, cuda::Launch{stream, workspace.data()});
      },
      description);
}

#endif

}  // namespace

cpu::ThreadPool threads_of(const Run& run) {
  return run.team ? *run.team : cpu::ThreadPool{run_on_session_threads, const_cast<Run*>(&run)};
}

const std::vector<Provider>& providers() {
  static const std::vector<Provider> all = {
#ifdef ONNXQ_EMULATED_CUDA
      // Emulated kernels work on host memory, so the CPU provider can drive the CUDA path.
      {"CPUExecutionProvider", execute_on_cuda},
#else
      {"CPUExecutionProvider", execute_on_cpu},
#endif
#ifdef ONNXQ_WITH_CUDA
      {"CUDAExecutionProvider", execute_on_cuda},
#endif
  };
  return all;
}

}  // namespace onnxq::ort
