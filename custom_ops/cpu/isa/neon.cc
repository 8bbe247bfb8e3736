// The layer for Arm's NEON with dot products.
#include "arm.h"

namespace onnxq::cpu {
namespace {

constexpr bool kMatrixDots = false;

}  // namespace
}  // namespace onnxq::cpu

#include "../generic/all_kernels.h"

const onnxq::cpu::KernelSet onnxq::cpu::kNeonKernels = kAllKernels;
