// Int4MatMul and Int8MatMul: the choice of kernel, and the sum over splits of K.
#include <algorithm>

#include "epilogue.cuh"
#include "kernels.h"
#include "weight_stream.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kSumThreads = 128;

// Adds the splits in a fixed order, so that results do not depend on which block ended first.
template <class T>
__global__ void __launch_bounds__(kSumThreads) add_splits(const Product product) {
  ptx::wait_for_previous_kernel();
  const Tile tile = locate_tile(product, kSumThreads * kQuad, 1);
  const int64_t feature = tile.feature + threadIdx.x * kQuad;
  write_outputs<T, 1>(product, feature, {tile.token, 1, 1}, [&](int) {
    const float* partial = product.partials + tile.token * product.partial_stride + feature;
    Quad sums = {};
#pragma unroll 4
    for (int split = 0; split < product.splits; ++split) {
      sums = sums + load_aligned<kQuad>(partial + split * product.op.m * product.partial_stride);
    }
    return sums;
  });
}

void launch_add_splits(Product product, void* stream) {
  const Tiling tiling = {kSumThreads * kQuad, 1};
  product.feature_tiles = static_cast<uint32_t>(ceil_div(product.weight.n, tiling.features));
  with_type(product.op.type, [&](auto element) {
    launch("the sum over K", add_splits<decltype(element)>,
           tile_geometry(product, tiling, kSumThreads, 0), stream, product);
  });
}

bool has_aligned_tokens(const OnnxqMatMul& op) {
  return op.weight.k % kRun == 0 && is_aligned(op.a, 16);
}

bool has_aligned_quads(const OnnxqMatMul& op) {
  const int quad_bytes = kQuad * type_bytes(op.type);
  for (int i = 0; i < ONNXQ_MAX_OUTPUTS && op.widths[i] != 0; ++i) {
    if (op.widths[i] % kQuad != 0 || !is_aligned(op.outputs[i], quad_bytes)) return false;
  }
  return is_aligned(op.residual, quad_bytes);
}

bool suits_tensor_cores(const OnnxqMatMul& op, const Card& card) {
  constexpr int64_t kLongestRow = 1 << 23;  // offsets within a tile are 32-bit
  return card.architecture >= 80 && op.type != ONNXQ_FLOAT32 && op.weight.k <= kLongestRow &&
         op.weight.k % kStep == 0 && is_aligned(op.a, 16) && is_aligned(op.weight.codes, 16);
}

Method choose_method(const OnnxqMatMul& op, const Card& card) {
  // A GEMV takes a few tokens at a time, and dequantizes again for the next few. That still wins
  // for a product so small that a GEMM's tiles would leave most of the card idle.
  const int64_t work_per_multiprocessor = op.weight.n * op.weight.k / card.multiprocessors;
  if (suits_tensor_cores(op, card)) {
    const bool small = op.m <= 256 && op.m * work_per_multiprocessor <= 1 << 22;
    return op.m <= 32 || small ? tensor_gemv() : tensor_gemm();
  }
  return op.m <= 16 && Weight(op.weight).aligned_runs ? general_gemv() : general_gemm();
}

int64_t split_length(int64_t k, int64_t splits) {
  return round_up(ceil_div(k, splits), kSplitGrain);
}

int64_t partial_stride(const OnnxqMatMul& op) { return round_up(op.weight.n, kQuad); }

}  // namespace

int count_splits(int64_t k, int64_t tiles, int64_t wanted, int64_t shortest) {
  constexpr int64_t kMostSplits = 16;
  const int64_t splits =
      std::clamp<int64_t>(std::min(wanted / tiles, k / shortest), 1, kMostSplits);
  return static_cast<int>(ceil_div(k, split_length(k, splits)));  // so that none is empty
}

Geometry tile_geometry(const Product& product, const Tiling& tiling, int threads,
                       int shared_bytes) {
  return {count_tiles(product.op, tiling.features, tiling.tokens), threads, shared_bytes,
          tiling.splits, Start::kEarly};
}

size_t workspace_bytes(const OnnxqMatMul& op) {
  if (op.m == 0) return 0;
  const Card card = current_card();
  const int splits = choose_method(op, card).plan(op, card).splits;
  return splits == 1 ? 0 : splits * op.m * partial_stride(op) * sizeof(float);
}

void matmul(const OnnxqMatMul& op, const Launch& on) {
  if (op.m == 0) return;
  const Card card = current_card();
  const Method method = choose_method(op, card);
  const Tiling tiling = method.plan(op, card);
  const Product product = {Weight(op.weight),
                           op,
                           static_cast<uint32_t>(ceil_div(op.weight.n, tiling.features)),
                           split_length(op.weight.k, tiling.splits),
                           tiling.splits > 1 ? static_cast<float*>(on.workspace) : nullptr,
                           partial_stride(op),
                           tiling.splits,
                           has_aligned_tokens(op),
                           has_aligned_quads(op)};
  method.launch(product, tiling, on.stream);
  if (tiling.splits > 1) launch_add_splits(product, on.stream);
}

}  // namespace onnxq::cuda
