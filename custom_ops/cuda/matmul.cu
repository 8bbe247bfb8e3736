// The products: the choice of kernel, the workspace, and the sum over splits of K.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "../entry/guard.h"
#include "epilogue.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kSumThreads = 128;

__global__ void __launch_bounds__(kSumThreads) add_splits(const Product product) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Tile tile = locate_tile(product, kSumThreads * kQuad, 1);
  const int64_t feature = tile.feature + threadIdx.x * kQuad;
  write_outputs<1>(product, feature, {tile.token, 1, 1},
                   [&](int) { return add_partials(product, tile.token, feature); });
}

void launch_add_splits(Product product, void* stream) {
  const Tiling tiling = {kSumThreads * kQuad, 1};
  product.feature_tiles = static_cast<uint32_t>(ceil_div(product.weight.n, tiling.features));
  launch("the sum over K", add_splits, tile_geometry(product, tiling, kSumThreads, 0), stream,
         product);
}

bool has_aligned_quads(const OnnxqQuantMatMul& op) {
  const int outputs = op.gate == ONNXQ_GATE_NONE ? kQuad : kQuad / 2;  // from a quad
  const int bytes = outputs * type_bytes(op.type);
  for (int i = 0; i < ONNXQ_MAX_OUTPUTS && op.widths[i] != 0; ++i) {
    if (op.widths[i] % outputs != 0 || !is_aligned(op.outputs[i], bytes)) return false;
  }
  return is_aligned(op.residual, bytes);
}

bool has_prologue(const OnnxqQuantMatMul& op) {
  return op.norm != ONNXQ_NORM_NONE || op.gain || op.shift;
}

Method choose_method(const OnnxqQuantMatMul& op, const Card& card) {
  if (!suits_tensor_cores(op, card)) return general_method(op);
  const int64_t work_per_multiprocessor = op.weight.n * op.weight.k / card.multiprocessors;
  // The folded GEMV cannot split K between blocks, and would have bfloat16 staged.
  const bool folds = suits_folded_gemv(op) && op.weight.n >= 8 * int64_t{card.multiprocessors} &&
                     (op.type != ONNXQ_BFLOAT16 || has_prologue(op));
  // On the largest matrices it gains more than a launch for the prologue costs.
  const bool vast = work_per_multiprocessor >= 3 << 18;
  if (suits_row_gemv(op, card) && !(folds && vast)) return row_gemv();
  if (folds) return folded_gemv();
  if (suits_hopper_gemm(op, card)) {
    const bool large = work_per_multiprocessor >= 1 << 18;
    return op.m > (large ? 8 : 16) ? hopper_gemm() : tensor_gemv();
  }
  // A GEMV takes a few tokens at a time, and dequantizes again for the next few. That still wins
  // for a product so small that a GEMM's tiles would leave most of the card idle.
  const bool small = op.m <= 256 && op.m * work_per_multiprocessor <= 1 << 22;
  return op.m <= 32 || small ? tensor_gemv() : tensor_gemm();
}

struct Plan {
  Method method;
  Tiling tiling;

  std::string describe() const {
    std::string text = method.name;
    for (const int number : {tiling.tokens, tiling.features, tiling.splits, tiling.warps,
                             tiling.stages, tiling.token_stages}) {
      text += " " + std::to_string(number);
    }
    return text;
  }
};

Plan best_plan(const OnnxqQuantMatMul& op, const Card& card) {
  const Method method = choose_method(op, card);
  return {method, method.plan(op, card)};
}

// Every method that can compute the op, with whether its M makes that one worth timing.
std::vector<std::pair<Method, bool>> able_methods(const OnnxqQuantMatMul& op, const Card& card) {
  if (!suits_tensor_cores(op, card)) return {{general_method(op), true}};
  std::vector<std::pair<Method, bool>> methods;
  if (suits_row_gemv(op, card)) methods.push_back({row_gemv(), true});
  if (suits_folded_gemv(op)) methods.push_back({folded_gemv(), true});
  methods.push_back({tensor_gemv(), op.m <= 64});
  if (suits_hopper_gemm(op, card)) methods.push_back({hopper_gemm(), op.m >= 4});
  methods.push_back({tensor_gemm(), op.m >= 32});
  return methods;
}

// The best plan, and then the others that are worth timing beside it.
std::vector<std::string> list_plans(const OnnxqQuantMatMul& op, const Card& card) {
  std::vector<std::string> plans = {best_plan(op, card).describe()};
  for (const auto& [method, worth_timing] : able_methods(op, card)) {
    if (!worth_timing) continue;
    std::vector<Tiling> tilings;
    if (method.alternatives) tilings = method.alternatives(op, card);
    tilings.insert(tilings.begin(), method.plan(op, card));
    for (const Tiling& tiling : tilings) {
      const std::string plan = Plan{method, tiling}.describe();
      if (std::find(plans.begin(), plans.end(), plan) == plans.end()) plans.push_back(plan);
    }
  }
  return plans;
}

// ONNXQ_CUDA_PLAN is for checks and sweeps: a line of onnxq_cuda_plans, for an op of the same K and
// format. M and N may be smaller, so that a large layer's plan is quick to check.
Plan choose_plan(const OnnxqQuantMatMul& op) {
  const Card card = current_card();
  const char* forced = std::getenv("ONNXQ_CUDA_PLAN");
  if (!forced) return best_plan(op, card);
  char name[32] = "";
  Tiling tiling = {};
  const int fields =
      std::sscanf(forced, "%31s %d %d %d %d %d %d", name, &tiling.tokens, &tiling.features,
                  &tiling.splits, &tiling.warps, &tiling.stages, &tiling.token_stages);
  for (const auto& able : able_methods(op, card)) {
    if (fields == 7 && std::string(name) == able.first.name) return {able.first, tiling};
  }
  throw std::runtime_error("ONNXQ_CUDA_PLAN names no plan for this op");
}

// The type of the copy of A' that the method needs, if it needs one.
std::optional<OnnxqType> staged_type(const OnnxqQuantMatMul& op, Reads reads) {
  if (reads == Reads::kAnyTypeWithPrologue) return {};
  if (!has_prologue(op) && reads_in_place(op, reads)) return {};
  return copy_type(reads);
}

int64_t split_length(int64_t k, int64_t splits) {
  return round_up(ceil_div(k, splits), kSplitGrain);
}

int64_t partial_stride(const OnnxqQuantMatMul& op) { return round_up(op.weight.n, kQuad); }

Workspace lay_out(const OnnxqQuantMatMul& op, const Plan& plan) {
  const bool leaves_sums = plan.tiling.splits > 1 && !plan.method.adds_own_splits;
  return {op, staged_type(op, plan.method.reads), leaves_sums ? plan.tiling.splits : 0};
}

}  // namespace

bool suits_tensor_cores(const OnnxqQuantMatMul& op, const Card& card) {
  constexpr int64_t kLongestRow = 1 << 23;  // offsets within a tile are 32-bit
  // Codes are copied in aligned chunks, of which none may overhang.
  return card.has_tensor_cores && op.weight.k <= kLongestRow && op.weight.k % kStep == 0 &&
         is_aligned(op.weight.codes, kChunkBytes) &&
         op.weight.n * code_bytes_per_row(op.weight) % kChunkBytes == 0;
}

Method general_method(const OnnxqQuantMatMul& op) {
  return op.m <= 16 && Weight(op.weight).aligned_runs ? general_gemv() : general_gemm();
}

bool reads_in_place(const OnnxqQuantMatMul& op, Reads reads) {
  if (reads == Reads::kAnyType) return true;
  const bool readable =
      reads == Reads::kHalves ? op.type != ONNXQ_FLOAT32 : op.type == ONNXQ_FLOAT16;
  return readable && is_aligned(op.a, kChunkBytes);
}

Workspace::Workspace(const OnnxqQuantMatMul& op, std::optional<OnnxqType> staged, int sums)
    : staged(staged) {
  token_scales = staged ? round_up(op.m * op.weight.k * type_bytes(*staged), kChunkBytes) : 0;
  partials = token_scales + (staged == ONNXQ_FLOAT16 ? round_up(op.m, kQuad) * sizeof(float) : 0);
  end = partials + sums * op.m * partial_stride(op) * sizeof(float);
}

Product prepare_product(const OnnxqQuantMatMul& op, const Tiling& tiling, const Workspace& layout,
                        void* workspace) {
  Product product = {Weight(op.weight), op};
  product.feature_tiles = static_cast<uint32_t>(ceil_div(op.weight.n, tiling.features));
  product.split_length = split_length(op.weight.k, tiling.splits);
  if (layout.partials < layout.end) {
    product.partials = static_cast<float*>(workspace) + layout.partials / sizeof(float);
  }
  product.partial_stride = partial_stride(op);
  product.splits = tiling.splits;
  product.aligned_tokens = has_aligned_rows(op);
  product.aligned_quads = has_aligned_quads(op);
  return product;
}

int count_splits(int64_t k, int64_t tiles, int64_t wanted, int64_t shortest) {
  constexpr int64_t kMostSplits = 16;
  const int64_t splits =
      std::clamp<int64_t>(std::min(wanted / tiles, k / shortest), 1, kMostSplits);
  return static_cast<int>(ceil_div(k, split_length(k, splits)));  // so that none is empty
}

Geometry tile_geometry(const Product& product, const Tiling& tiling, int threads,
                       int shared_bytes) {
  const Routing& routing = product.routing;
  const int64_t token_tiles =
      routing.chosen ? routing.token_tiles : ceil_div(product.op.m, tiling.tokens);
  return {ceil_div(product.weight.n, tiling.features) * token_tiles, threads, shared_bytes,
          tiling.splits, Start::kEarly};
}

size_t workspace_bytes(const OnnxqQuantMatMul& op) {
  return op.m == 0 ? 0 : lay_out(op, choose_plan(op)).end;
}

void matmul(const OnnxqQuantMatMul& op, const Launch& on) {
  if (op.m == 0) return;
  const Plan plan = choose_plan(op);
  const Workspace layout = lay_out(op, plan);
  Product product = prepare_product(op, plan.tiling, layout, on.workspace);
  stage_tokens(product, layout, {op.normed, nullptr}, on);
  plan.method.launch(product, plan.tiling, on.stream);
  if (product.partials) launch_add_splits(product, on.stream);
}

}  // namespace onnxq::cuda

// For checks and sweeps, and no part of the C interface. Gives a line for each plan of a valid op:
// its kernel, tokens, features, splits, warps, stages, and stages of tokens.
extern "C" [[gnu::visibility("default")]] const char* onnxq_cuda_plans(const OnnxqQuantMatMul* op,
                                                                       const char** lines) {
  using namespace onnxq::cuda;
  thread_local std::string text;
  return onnxq::guarded([&] {
    text.clear();
    for (const std::string& plan : list_plans(*op, current_card())) text += plan + "\n";
    *lines = text.c_str();
  });
}
