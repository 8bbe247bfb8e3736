// The CPU kernels. Callers have checked the arguments, indices and positions included.
#pragma once

#include <cstddef>

#include "onnxq.h"

namespace onnxq::cpu {

// Runs task(argument, i) for each i below count, on any threads, and returns when all are done.
struct ThreadPool {
  void (*run)(void* context, size_t count, void (*task)(void* argument, size_t i), void* argument);
  void* context;
};

// The instruction set in use: the best that this processor has, or the one that ONNXQ_ISA names.
// This and the kernels throw std::runtime_error if ONNXQ_ISA names one that cannot be used.
const char* instruction_set();

void matmul(const OnnxqQuantMatMul& op, const ThreadPool& pool);
// For a thread that waits for a matmul of `rows` rows, and will take one of `shares` equal runs of
// its tasks: prefetches piece `piece` of what it will read. False once no more is worth fetching.
bool prefetch_share(const OnnxqWeight& weight, int64_t rows, int share, int shares, int piece);
void expert_matmul(const OnnxqExpertMatMul& op, const ThreadPool& pool);
void gather(const OnnxqGather& op, const ThreadPool& pool);
void quantize_dequantize(const OnnxqRound& op, const ThreadPool& pool);
void attention(const OnnxqAttention& op, const ThreadPool& pool);
void greedy(const OnnxqGreedy& op, const ThreadPool& pool);

}  // namespace onnxq::cpu
