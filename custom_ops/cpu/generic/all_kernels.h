// Included by each file in isa/, after its layer.
#pragma once

#include "attention.h"
#include "gather.h"
#include "greedy.h"
#include "matmul.h"
#include "rounding.h"

namespace onnxq::cpu {
namespace {

constexpr KernelSet kAllKernels = {run_matmul, prefetch_matmul_share,   run_expert_matmul,
                                   run_gather, run_quantize_dequantize, run_attention,
                                   run_greedy};

}  // namespace
}  // namespace onnxq::cpu
