// The attributes and inputs that make a quantized weight, for products and tables alike.
#pragma once

#include "node.h"
#include "onnxq.h"

namespace onnxq::ort {

OnnxqWeight read_weight(const Attributes& attributes, int32_t bits);
// Codes, scales and zeros are the three inputs from `first`. Returns whether any of them varies.
bool bind_weight(OnnxqWeight& weight, const Run& run, size_t first);

}  // namespace onnxq::ort
