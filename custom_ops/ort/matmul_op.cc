// Turns a MatMul's node and its tensors into descriptions for a kernel.
#include <algorithm>

#include "../common/layout.h"
#include "../entry/checks.h"
#include "ops.h"
#include "weights.h"

namespace onnxq::ort {
namespace {

size_t count_widths(const OnnxqQuantMatMul& op) {
  return ONNXQ_MAX_OUTPUTS - std::count(op.widths, op.widths + ONNXQ_MAX_OUTPUTS, 0);
}

// A residual of another shape broadcasts with the product, in either direction, as in an Add. Each
// run of rows that is consecutive in both is a call of its own.
void broadcast_residual(OnnxqQuantMatMul op, const Shape& product, const Tensor& residual, Run& run,
                        Execute execute) {
  const size_t rank = std::max(product.size(), residual.shape.size());
  Shape left = product, right = residual.shape, shape(rank);
  left.insert(left.begin(), rank - left.size(), 1);
  right.insert(right.begin(), rank - right.size(), 1);
  for (size_t axis = 0; axis < rank; ++axis) {
    const bool stretches = axis + 1 < rank && (left[axis] == 1 || right[axis] == 1);
    if (left[axis] != right[axis] && !stretches) {
      residual.require_shape(product.data(), product.size());
    }
    shape[axis] = left[axis] == 1 ? right[axis] : left[axis];
  }
  auto* output = static_cast<char*>(run.output(0, shape));

  size_t outer_axes = rank - 1;
  for (op.m = 1; outer_axes > 0 && left[outer_axes - 1] == right[outer_axes - 1];) {
    op.m *= shape[--outer_axes];
  }
  // The first row of call i, in a tensor of that shape.
  const auto first_row = [&](int64_t i, const Shape& own) {
    int64_t row = 0, stride = op.m;
    for (size_t axis = outer_axes; axis-- > 0; i /= shape[axis]) {
      row += i % own[axis] * stride;
      stride *= own[axis];
    }
    return row;
  };
  const auto* a = static_cast<const char*>(op.a);
  const int64_t n = op.weight.n, bytes = type_bytes(op.type), rows = element_count(shape) / n;
  for (int64_t i = 0; i * op.m < rows; ++i) {
    op.a = a + first_row(i, left) * op.weight.k * bytes;
    op.residual = static_cast<const char*>(residual.data) + first_row(i, right) * n * bytes;
    op.outputs[0] = output + i * op.m * n * bytes;
    execute(op, run);
  }
}

void compute_matmul(OnnxqQuantMatMul op, bool gives_normed, Run& run, Execute execute) {
  Tensor a = run.input(0, "A");
  require(!a.shape.empty() && a.shape.back() == op.weight.k, "the last axis of A must have size K");
  const bool weight_varies = bind_weight(op.weight, run, 1);
  op.a = a.data;
  op.m = element_count(a.shape) / op.weight.k;

  const Tensor bias = run.optional_input(4, "bias");
  bias.require_shape({op.weight.n});
  op.bias = bias.data;

  const Tensor gain = run.optional_input(6, "gain"), shift = run.optional_input(7, "shift");
  op.gain = gain.floats(op.weight.k);
  op.shift = shift.floats(op.weight.k);
  op.constant_weight = !(weight_varies || bias.varies || gain.varies || shift.varies);

  const Tensor residual = run.optional_input(5, "residual");
  if (residual.present) {
    require(op.widths[0] == op.weight.n, "residual, gate and split exclude each other");
    require(op.activation == ONNXQ_GATE_NONE, "activation excludes residual, gate and split");
    require(!gives_normed, "normed excludes residual");
  }
  if (gives_normed) op.normed = run.output(count_widths(op), a.shape);

  Shape& shape = a.shape;
  shape.back() = op.widths[0];
  if (residual.present && residual.shape != shape) {
    return broadcast_residual(op, shape, residual, run, execute);
  }
  op.residual = residual.data;

  for (size_t i = 0; i < count_widths(op); ++i) {
    shape.back() = op.widths[i];
    op.outputs[i] = run.output(i, shape);
  }
  execute(op, run);
}

OnnxqQuantMatMul read_shared_attributes(const Attributes& attributes, OnnxqType type,
                                        int32_t bits) {
  OnnxqQuantMatMul op{};
  op.type = type;
  op.weight = read_weight(attributes, bits);
  op.compute = static_cast<OnnxqCompute>(attributes.choice("compute", {"int8", "float"}));
  op.gate = static_cast<OnnxqGate>(attributes.choice("gate", {"", "silu", "gelu", "gelu_tanh"}));
  std::vector<int64_t> widths = attributes.integers("split");
  require(widths.size() != 1 && widths.size() <= ONNXQ_MAX_OUTPUTS &&
              std::count(widths.begin(), widths.end(), 0) == 0,
          "split must hold two or three positive widths");
  if (widths.empty()) widths.push_back(op.gate == ONNXQ_GATE_NONE ? op.weight.n : op.weight.n / 2);
  std::copy(widths.begin(), widths.end(), op.widths);
  return op;
}

Compute matmul_node(const Attributes& attributes, const OnnxqQuantMatMul& op, bool gives_normed) {
  check_settings(op);
  require(attributes.output_count() == count_widths(op) + gives_normed,
          gives_normed ? "with normed, the node must have one more output than its product"
                       : "the node must have one output, or one for each width of split");
  return [=](Run& run, Execute execute) { compute_matmul(op, gives_normed, run, execute); };
}

template <int32_t bits>
Compute read_matmul(const Attributes& attributes, OnnxqType type) {
  return matmul_node(attributes, read_shared_attributes(attributes, type, bits), false);
}

Compute read_quant_matmul(const Attributes& attributes, OnnxqType type) {
  OnnxqQuantMatMul op = read_shared_attributes(attributes, type, attributes.small_integer("bits"));
  op.norm = static_cast<OnnxqNorm>(attributes.choice("norm", {"", "rms", "layer"}));
  op.epsilon = attributes.real("epsilon", 1e-5f);
  op.activation = static_cast<OnnxqGate>(
      attributes.choice("activation", {"", "silu", "gelu", "gelu_tanh", "relu"}));
  const int32_t normed = attributes.small_integer("normed", 0);
  require(is_one_of(normed, {0, 1}), "normed must be 0 or 1");
  return matmul_node(attributes, op, normed);
}

OpSchema matmul_schema(const char* name, decltype(OpSchema::read_node) read_node) {
  constexpr Input a{Element::kT, kRequired}, addend{Element::kT, kOptional};
  constexpr Input codes{Element::kBytes, kRequired}, zeros{Element::kBytes, kOptional};
  constexpr Input scales{Element::kChecked, kRequired};
  return {name,
          {a, codes, scales, zeros, addend, addend},
          std::vector(ONNXQ_MAX_OUTPUTS, Element::kT),
          read_node};
}

}  // namespace

OpSchema int4_matmul_schema() { return matmul_schema("Int4MatMul", read_matmul<4>); }
OpSchema int8_matmul_schema() { return matmul_schema("Int8MatMul", read_matmul<8>); }

OpSchema quant_matmul_schema() {
  OpSchema schema = matmul_schema("QuantMatMul", read_quant_matmul);
  constexpr Input channels{Element::kChecked, kOptional};  // gain and shift
  schema.inputs.insert(schema.inputs.end(), {channels, channels});
  schema.outputs.push_back(Element::kT);  // normed
  return schema;
}

}  // namespace onnxq::ort
