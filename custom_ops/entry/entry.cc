// The C functions of onnxq.h.
#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "checks.h"
#include "dispatch.h"
#include "guard.h"
#include "structs.h"

namespace onnxq {
namespace {

void run_on_new_threads(void* threads, size_t count, void (*task)(void*, size_t), void* argument) {
  std::atomic<size_t> next{0};
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) task(argument, i);
  };
  std::vector<std::future<void>> others;  // their destructors wait, even if this thread throws
  for (size_t i = 1; i < std::min(count, *static_cast<size_t*>(threads)); ++i) {
    others.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& other : others) other.get();
}

template <typename Op>
size_t cuda_workspace([[maybe_unused]] const Op& op) {
#ifdef ONNXQ_WITH_CUDA
  return check(op, ONNXQ_DEVICE_CUDA) ? workspace_for(op) : 0;
#else
  throw std::runtime_error(kNoCuda);
#endif
}

template <typename Op>
void run_on_cuda(const Op& op, const OnnxqContext& context) {
  const size_t needed = cuda_workspace(op);
  require(needed == 0 || (context.workspace && context.workspace_bytes >= needed),
          "the workspace is too small");
  require(reinterpret_cast<uintptr_t>(context.workspace) % 16 == 0,
          "the workspace is not aligned to 16 bytes");
#ifdef ONNXQ_WITH_CUDA
  if (check(op, ONNXQ_DEVICE_CUDA)) run_kernel(op, cuda::Launch{context.stream, context.workspace});
#endif
}

template <typename Op>
const char* run(const Op* given, const OnnxqContext* given_context) {
  return guarded([&] {
    const Op op = read_struct(given);
    const OnnxqContext context = read_struct(given_context);
    require(is_one_of(context.device, {ONNXQ_DEVICE_CPU, ONNXQ_DEVICE_CUDA}), "device is unknown");
    if (context.device == ONNXQ_DEVICE_CUDA) return run_on_cuda(op, context);
    require(context.threads >= 0, "threads is negative");
    size_t threads = context.threads;
    if (check(op, ONNXQ_DEVICE_CPU)) run_kernel(op, cpu::ThreadPool{run_on_new_threads, &threads});
  });
}

template <typename Result, typename Query>
const char* answer(Result* result, Query query) {
  return guarded([&] {
    require(result, "the place for the result is null");
    *result = query();
  });
}

template <typename Op>
const char* answer_workspace(const Op* op, size_t* bytes) {
  return answer(bytes, [&] { return cuda_workspace(read_struct(op)); });
}

}  // namespace
}  // namespace onnxq

const char* onnxq_gather(const OnnxqGather* op, const OnnxqContext* context) {
  return onnxq::run(op, context);
}

const char* onnxq_round(const OnnxqRound* op, const OnnxqContext* context) {
  return onnxq::run(op, context);
}

const char* onnxq_quant_matmul(const OnnxqQuantMatMul* op, const OnnxqContext* context) {
  return onnxq::run(op, context);
}

const char* onnxq_expert_matmul(const OnnxqExpertMatMul* op, const OnnxqContext* context) {
  return onnxq::run(op, context);
}

const char* onnxq_attention(const OnnxqAttention* op, const OnnxqContext* context) {
  return onnxq::run(op, context);
}

const char* onnxq_greedy(const OnnxqGreedy* op, const OnnxqContext* context) {
  return onnxq::run(op, context);
}

const char* onnxq_round_workspace(const OnnxqRound* op, size_t* bytes) {
  return onnxq::answer_workspace(op, bytes);
}

const char* onnxq_quant_matmul_workspace(const OnnxqQuantMatMul* op, size_t* bytes) {
  return onnxq::answer_workspace(op, bytes);
}

const char* onnxq_expert_matmul_workspace(const OnnxqExpertMatMul* op, size_t* bytes) {
  return onnxq::answer_workspace(op, bytes);
}

const char* onnxq_attention_workspace(const OnnxqAttention* op, size_t* bytes) {
  return onnxq::answer_workspace(op, bytes);
}

const char* onnxq_instruction_set(const char** name) {
  return onnxq::answer(name, onnxq::cpu::instruction_set);
}

const char* onnxq_cuda_architectures(const char** names) {
  return onnxq::answer(names, [] { return ONNXQ_CUDA_ARCHITECTURES; });
}
