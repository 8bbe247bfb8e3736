// ExpertMatMul, on the kernels of a plain product. Each choice of an expert is a token to them.
//
// A few choices get a tile each. Many are sorted by expert and staged in that order, so that a tile
// takes a group of them. Either way the grid depends on shapes alone, and the product leaves its
// sums in the workspace for a last kernel, which puts them in their places.
#include <algorithm>

#include "epilogue.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kMostSortWarps = 32, kMostChoiceWarps = 8, kWarpFeatures = kWarpSize * kQuad;

struct Sorting {
  Routing routing;
  Group* groups;
  int32_t* places;
  int count, group_size;
};

// Block e finds the choices of expert e, which go after all those of earlier experts. The last
// block has the choices that name no expert.
__global__ void __launch_bounds__(kMostSortWarps* kWarpSize) sort_choices(const Sorting job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Routing& routing = job.routing;
  const int own = blockIdx.x, warp = uniform_warp(), warps = blockDim.x / kWarpSize;
  const uint32_t count = job.count, share = (count + blockDim.x - 1) / blockDim.x * kWarpSize;
  const uint32_t begin = warp * share + lane(), end = begin + share;
  const auto expert_of = [&](uint32_t choice) {
    if (choice >= count) return INT64_MAX;
    const int64_t expert = ptx::load<int64_t>(routing.chosen + choice);
    return is_expert(routing, expert) ? expert : routing.experts;
  };

  int earlier = 0, same = 0;
#pragma unroll 4
  for (uint32_t choice = begin; choice < end; choice += kWarpSize) {
    const int64_t expert = expert_of(choice);
    earlier += expert < own;
    same += expert == own;
  }
  const Vector<int, 2> counted = {{combine_lanes(earlier, Sum{}), combine_lanes(same, Sum{})}};
  auto* of_warps = reinterpret_cast<Vector<int, 2>*>(shared_at(0));
  if (lane() == 0) ptx::store(of_warps + warp, counted);
  __syncthreads();  // every warp has counted
  const auto other =
      lane() < warps ? ptx::load<Vector<int, 2>>(of_warps + lane()) : Vector<int, 2>{};
  const int first = combine_lanes(other.at[0], Sum{}), total = combine_lanes(other.at[1], Sum{});

  int place = first + combine_lanes(lane() < warp ? other.at[1] : 0, Sum{});
  for (uint32_t choice = begin; choice < end; choice += kWarpSize) {
    const bool is_own = expert_of(choice) == own;
    const uint32_t lanes = __ballot_sync(kWholeWarp, is_own);
    if (is_own) ptx::store(job.places + choice, place + __popc(lanes & ((1u << lane()) - 1)));
    place += __popc(lanes);
  }

  // One spare group for each expert lets a block place its own without knowing the others'.
  const int skipped = first / job.group_size;
  const int groups = (first + total) / job.group_size - skipped + 1;
  for (int i = threadIdx.x; i < groups; i += blockDim.x) {
    const int left = own < routing.experts ? total - i * job.group_size : 0;
    const Group group = {own, first + i * job.group_size, greater(lesser(left, job.group_size), 0)};
    ptx::store(job.groups + own + skipped + i, group);
  }
}

struct Finish {
  Product product;
  const int32_t* places;  // of each choice's sums; null if they are in order
  const void *bias, *weights;
  int64_t choices;  // of a token
  uint32_t feature_tiles;
};

// Four features of a choice's product.
__device__ __forceinline__ Quad product_of(const Finish& job, int64_t choice, int64_t feature) {
  const Product& product = job.product;
  const int64_t expert = ptx::load<int64_t>(product.routing.chosen + choice);
  const int64_t place = job.places ? ptx::load<int32_t>(job.places + choice) : choice;
  if (!is_expert(product.routing, expert)) return {{NAN, NAN, NAN, NAN}};
  return add_partials(product, place, feature) * token_scale(product, place) +
         load_addend(product.op, job.bias, expert, feature);
}

__global__ void __launch_bounds__(kMostChoiceWarps* kWarpSize) write_choices(const Finish job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int64_t choice = blockIdx.x / job.feature_tiles;
  const int64_t feature = (blockIdx.x % job.feature_tiles * blockDim.x + threadIdx.x) * kQuad;
  if (feature >= job.product.weight.n) return;
  store_quad(job.product, choice, feature, product_of(job, choice, feature));
}

// The warps of a block take turns at a token's choices, so that their loads are all in flight.
__global__ void __launch_bounds__(kMostChoiceWarps* kWarpSize) add_choices(const Finish job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const OnnxqQuantMatMul& op = job.product.op;
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int64_t token = blockIdx.x / job.feature_tiles, end = (token + 1) * job.choices;
  const int64_t feature = blockIdx.x % job.feature_tiles * kWarpFeatures + lane() * kQuad;
  const bool exists = feature < op.weight.n;
  Quad sum = {};
#pragma unroll 1
  for (int64_t choice = token * job.choices + warp; exists && choice < end; choice += warps) {
    const float weight = load_ragged<1>(job.weights, choice, op.type, 1).at[0];
    sum = sum + product_of(job, choice, feature) * weight;
  }
  float* own = reinterpret_cast<float*>(shared_at(0)) + threadIdx.x * kQuad;
  store_aligned(own, sum);
  __syncthreads();  // every warp's sums are stashed
  if (warp > 0 || !exists) return;
#pragma unroll 1
  for (int other = 1; other < warps; ++other) {
    sum = sum + load_aligned<kQuad>(own + other * kWarpFeatures);
  }
  store_quad(job.product, token, feature, sum);
}

int64_t output_width(const OnnxqExpertMatMul& op) {
  return op.gate == ONNXQ_GATE_NONE ? op.weight.n : op.weight.n / 2;
}

// Its bias is the last kernel's to add.
OnnxqQuantMatMul as_product(const OnnxqExpertMatMul& op) {
  OnnxqQuantMatMul product{};
  product.weight = op.weight;
  product.a = op.a;
  product.outputs[0] = op.output;
  product.widths[0] = output_width(op);
  product.m = op.tokens * op.choices;
  product.type = op.type;
  product.compute = op.compute;
  product.gate = op.gate;
  return product;
}

struct Plan {
  bool sorts;
  Method method;
  Tiling tiling;
  Workspace layout;  // which the groups follow, and then the places
  int64_t token_tiles;

  size_t places() const { return layout.end + token_tiles * sizeof(Group); }
};

Plan make_plan(const OnnxqExpertMatMul& op) {
  const Card card = current_card();
  const OnnxqQuantMatMul product = as_product(op);
  // Among fewer choices, too few name the same expert to pay for two more launches.
  const bool sorts = 2 * product.m > op.experts;
  // Kernels plan for a plain product with as many tiles. Routing is uneven, so it has half as many
  // tokens again as the average expert.
  OnnxqQuantMatMul alike = product;
  alike.m = sorts ? ceil_div(3 * product.m, 2 * op.experts) : 1;
  alike.weight.n *= std::min(op.experts, product.m);
  const Method method = !suits_tensor_cores(product, card) ? general_method(alike)
                        : alike.m <= 32                    ? tensor_gemv()
                                                           : tensor_gemm();
  const Tiling tiling = method.plan(alike, card);
  std::optional<OnnxqType> staged;
  if (sorts || !reads_in_place(product, method.reads)) staged = copy_type(method.reads);
  const int64_t token_tiles = sorts ? product.m / tiling.tokens + op.experts + 1 : product.m;
  return {sorts, method, tiling, Workspace(product, staged, tiling.splits), token_tiles};
}

void launch_sort(const Sorting& job, void* stream) {
  constexpr int kChoicesOfWarp = 4 * kWarpSize;
  const int warps = std::min<int64_t>(ceil_div(job.count, kChoicesOfWarp), kMostSortWarps);
  const Geometry geometry = {job.routing.experts + 1, warps * kWarpSize,
                             kMostSortWarps * sizeof(Vector<int, 2>), 1, Start::kEarlyMakingRoom};
  launch("the sorting of choices", sort_choices, geometry, stream, job);
}

void launch_finish(const OnnxqExpertMatMul& op, const Product& product, const int32_t* places,
                   void* stream) {
  const int64_t across = ceil_div(op.weight.n, kWarpFeatures);
  const int warps = std::min<int64_t>(op.weights ? op.choices : across, kMostChoiceWarps);
  const uint32_t feature_tiles = op.weights ? across : ceil_div(across, warps);
  const Geometry geometry = {(op.weights ? op.tokens : product.op.m) * feature_tiles,
                             warps * kWarpSize, warps * kWarpSize * int{sizeof(Quad)}, 1,
                             Start::kEarlyMakingRoom};
  launch("the experts' epilogue", op.weights ? add_choices : write_choices, geometry, stream,
         Finish{product, places, op.bias, op.weights, op.choices, feature_tiles});
}

void run_batch(const OnnxqExpertMatMul& op, const Launch& on) {
  const Plan plan = make_plan(op);
  Product product = prepare_product(as_product(op), plan.tiling, plan.layout, on.workspace);
  product.routing = {op.chosen, op.experts, static_cast<uint32_t>(plan.token_tiles), nullptr,
                     static_cast<int32_t>(op.per_choice ? 1 : op.choices)};
  int32_t* places = nullptr;
  if (plan.sorts) {
    uint8_t* workspace = static_cast<uint8_t*>(on.workspace);
    Group* groups = reinterpret_cast<Group*>(workspace + plan.layout.end);
    places = reinterpret_cast<int32_t*>(workspace + plan.places());
    const int count = static_cast<int>(product.op.m);
    launch_sort({product.routing, groups, places, count, plan.tiling.tokens}, on.stream);
    product.routing.groups = groups;
  }
  stage_tokens(product, plan.layout, {nullptr, places}, on);
  plan.method.launch(product, plan.tiling, on.stream);
  launch_finish(op, product, places, on.stream);
}

// A long prompt goes in batches, which bounds the workspace. With so many tokens for an expert,
// reading its weight again costs next to nothing.
template <class Use>
void for_each_batch(const OnnxqExpertMatMul& op, Use use) {
  constexpr int64_t kMostOfExpert = 512;
  const int64_t batches = ceil_div(op.tokens * op.choices, kMostOfExpert * op.experts);
  const int64_t tokens = ceil_div(op.tokens, batches);
  const auto bytes_of = [&](int64_t elements) { return elements * type_bytes(op.type); };
  for (int64_t token = 0; token < op.tokens; token += tokens) {
    const int64_t choice = token * op.choices;
    OnnxqExpertMatMul batch = op;
    batch.tokens = std::min(tokens, op.tokens - token);
    batch.a = static_cast<const uint8_t*>(op.a) +
              bytes_of((op.per_choice ? choice : token) * op.weight.k);
    batch.chosen += choice;
    if (op.weights) batch.weights = static_cast<const uint8_t*>(op.weights) + bytes_of(choice);
    batch.output = static_cast<uint8_t*>(op.output) +
                   bytes_of((op.weights ? token : choice) * output_width(op));
    use(batch);
  }
}

}  // namespace

size_t workspace_bytes(const OnnxqExpertMatMul& op) {
  size_t most = 0;
  for_each_batch(op, [&](const OnnxqExpertMatMul& batch) {
    const Plan plan = make_plan(batch);
    const size_t sorted = plan.places() + batch.tokens * batch.choices * sizeof(int32_t);
    most = std::max(most, plan.sorts ? sorted : plan.layout.end);
  });
  return most;
}

void expert_matmul(const OnnxqExpertMatMul& op, const Launch& on) {
  for_each_batch(op, [&](const OnnxqExpertMatMul& batch) { run_batch(batch, on); });
}

}  // namespace onnxq::cuda
