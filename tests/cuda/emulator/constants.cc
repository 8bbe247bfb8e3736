// Tells the emulator what a product's caller has promised to be constant. The kernels have no say.
#include "../common/layout.h"
#include "kernels.h"
#include "simt.h"

namespace onnxq::cuda {

void launch_matmul(const OnnxqQuantMatMul& op, const Launch& on);

void matmul(const OnnxqQuantMatMul& op, const Launch& on) {
  struct Forget {
    ~Forget() { simt::constants.clear(); }
  } forget;
  const OnnxqWeight& weight = op.weight;
  const auto promise = [&](const void* start, size_t bytes) {
    if (op.constant_weight && start) simt::constants.push_back({start, bytes});
  };
  promise(weight.codes, weight.n * code_bytes_per_row(weight));
  promise(weight.scales, weight.n * blocks_per_row(weight) * type_bytes(weight.scale_type));
  promise(weight.zeros, weight.n * zero_bytes_per_row(weight));
  promise(op.bias, weight.n * type_bytes(op.type));
  promise(op.gain, weight.k * sizeof(float));
  promise(op.shift, weight.k * sizeof(float));
  launch_matmul(op, on);
}

}  // namespace onnxq::cuda
