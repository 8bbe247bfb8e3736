// Included by each file in isa/, after its layer.
#pragma once

#include "gather.h"
#include "matmul.h"
#include "rounding.h"

namespace onnxq::cpu {
namespace {

constexpr KernelSet kAllKernels = {run_matmul, run_gather, run_quantize_dequantize};

}  // namespace
}  // namespace onnxq::cpu
