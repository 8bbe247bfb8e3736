// Chooses the instruction set. This file is compiled for the baseline processor.
#include "kernels.h"

#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernel_set.h"

#if defined(ONNXQ_X86_KERNELS)
#include <cpuid.h>
#elif defined(ONNXQ_ARM_KERNELS) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace onnxq::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const KernelSet* kernels;
};

#if defined(ONNXQ_X86_KERNELS)
bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

// The tests build sets that their processor lacks from AVX2's instructions.
#ifdef ONNXQ_EMULATED_AVX_VNNI
bool has_avx_vnni() { return true; }
#elif defined(ONNXQ_AVX_VNNI_KERNELS)
bool has_avx_vnni() {
  constexpr unsigned kAvxVnni = 1 << 4;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnni);
}
#endif

#ifdef ONNXQ_EMULATED_AVX512
bool has_avx512() { return true; }
bool has_avx512_vnni() { return true; }
#else
bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
#endif
#elif defined(ONNXQ_ARM_KERNELS)
bool has_neon_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;  // every Apple-silicon Mac
#else
  return false;
#endif
}

#ifdef ONNXQ_I8MM_KERNELS
bool has_i8mm() {
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older C libraries lack
  return getauxval(AT_HWCAP2) & kI8mm;
}
#endif
#endif

// What this processor runs, best first.
std::vector<InstructionSet> usable_sets() {
  std::vector<InstructionSet> sets;
#if defined(ONNXQ_X86_KERNELS)
  if (has_avx2()) {
    if (has_avx512_vnni()) sets.push_back({"avx512vnni", &kAvx512VnniKernels});
#ifdef ONNXQ_AVX512_BW_KERNELS
    if (has_avx512()) sets.push_back({"avx512bw", &kAvx512BwKernels});
#endif
#ifdef ONNXQ_AVX_VNNI_KERNELS
    if (has_avx_vnni()) sets.push_back({"avxvnni", &kAvxVnniKernels});
#endif
    sets.push_back({"avx2", &kAvx2Kernels});
  }
#elif defined(ONNXQ_ARM_KERNELS)
#ifdef ONNXQ_I8MM_KERNELS
  if (has_neon_dot_product() && has_i8mm()) sets.push_back({"i8mm", &kI8mmKernels});
#endif
  if (has_neon_dot_product()) sets.push_back({"neon", &kNeonKernels});
#endif
  sets.push_back({"portable", &kPortableKernels});
  return sets;
}

InstructionSet choose_set() {
  const char* variable = std::getenv("ONNXQ_ISA");
  const std::string wanted = variable ? variable : "";
  std::string names;
  for (const InstructionSet& set : usable_sets()) {
    if (wanted.empty() || wanted == set.name) return set;
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::runtime_error("ONNXQ_ISA is '" + wanted + "', but this processor runs only: " + names);
}

const InstructionSet& chosen_set() {
  static const InstructionSet set = choose_set();
  return set;
}

constexpr size_t kScratchAlignment = 64;

}  // namespace

// Aligned by hand: the aligned allocators bypass malloc's fast per-thread cache.
Scratch::Scratch(size_t bytes) : data(local_), allocation_(nullptr) {
  if (bytes <= sizeof local_) return;
  allocation_ = new unsigned char[bytes + kScratchAlignment];
  data = allocation_ + -reinterpret_cast<uintptr_t>(allocation_) % kScratchAlignment;
}

Scratch::~Scratch() { delete[] allocation_; }

const char* instruction_set() { return chosen_set().name; }

void matmul(const OnnxqQuantMatMul& op, const ThreadPool& pool) {
  chosen_set().kernels->matmul(op, pool);
}

bool prefetch_share(const OnnxqWeight& weight, int64_t rows, int share, int shares, int piece) {
  return chosen_set().kernels->prefetch_share(weight, rows, share, shares, piece);
}

void expert_matmul(const OnnxqExpertMatMul& op, const ThreadPool& pool) {
  chosen_set().kernels->expert_matmul(op, pool);
}

void gather(const OnnxqGather& op, const ThreadPool& pool) {
  chosen_set().kernels->gather(op, pool);
}

void quantize_dequantize(const OnnxqRound& op, const ThreadPool& pool) {
  chosen_set().kernels->quantize_dequantize(op, pool);
}

void attention(const OnnxqAttention& op, const ThreadPool& pool) {
  chosen_set().kernels->attention(op, pool);
}

void greedy(const OnnxqGreedy& op, const ThreadPool& pool) {
  chosen_set().kernels->greedy(op, pool);
}

}  // namespace onnxq::cpu
