#include "weights.h"

#include "../common/layout.h"
#include "../entry/checks.h"

namespace onnxq::ort {

OnnxqWeight read_weight(const Attributes& attributes, int32_t bits) {
  OnnxqWeight weight{};
  weight.k = attributes.integer("K");
  weight.n = attributes.integer("N");
  weight.block_size = attributes.small_integer("block_size");
  weight.bits = bits;
  check_settings(weight);
  return weight;
}

bool bind_weight(OnnxqWeight& weight, const Run& run, size_t first) {
  const Tensor codes = run.input(first, "codes");
  const Tensor scales = run.input(first + 1, "scales");
  const Tensor zeros = run.optional_input(first + 2, "zeros");
  codes.require_shape({weight.n, blocks_per_row(weight), code_bytes_per_block(weight)});
  scales.require_shape({weight.n, blocks_per_row(weight)});
  zeros.require_shape({weight.n, zero_bytes_per_row(weight)});
  require(scales.type == ONNXQ_FLOAT16 || scales.type == ONNXQ_FLOAT32,
          "scales must be float16 or float32");
  weight.codes = static_cast<const uint8_t*>(codes.data);
  weight.scales = scales.data;
  weight.scale_type = static_cast<OnnxqType>(scales.type);
  weight.zeros = static_cast<const uint8_t*>(zeros.data);
  return codes.varies || scales.varies || zeros.varies;
}

}  // namespace onnxq::ort
