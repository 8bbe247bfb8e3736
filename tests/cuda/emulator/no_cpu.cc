// Takes the place of the CPU kernels in a build that only tests the emulated ones.
#include <stdexcept>

#include "../cpu/kernels.h"

namespace onnxq::cpu {

const char* instruction_set() { throw std::runtime_error("this build has no CPU kernels"); }
void matmul(const OnnxqQuantMatMul&, const ThreadPool&) { instruction_set(); }
void expert_matmul(const OnnxqExpertMatMul&, const ThreadPool&) { instruction_set(); }
void gather(const OnnxqGather&, const ThreadPool&) { instruction_set(); }
void quantize_dequantize(const OnnxqRound&, const ThreadPool&) { instruction_set(); }
void attention(const OnnxqAttention&, const ThreadPool&) { instruction_set(); }
void greedy(const OnnxqGreedy&, const ThreadPool&) { instruction_set(); }

}  // namespace onnxq::cpu
