"""What each change to a standard op's schema means for a node that was written before it.

A change that keeps the op's inputs, outputs, attributes and defaults only adds element types or
values, unless `_REDEFINED` lists it. Every other change is listed here, or else it is refused.
"""

from functools import cache

import onnx
from onnx.defs import OpSchema

from onnxq.errors import InputError
from onnxq.graph.schemas import schema_of

REVIEWED_OPSET = 23

_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSumSquare"
)


def _by_version(ops: dict[int, str]) -> set[tuple[str, int]]:
    return {(op, version) for version, names in ops.items() for op in names.split()}


# The op gained something optional, whose default does what the op did before.
_EXTENDED = _by_version(
    {
        7: "AveragePool",
        8: "MaxPool",
        10: "AveragePool MaxPool",
        11: "Constant DepthToSpace Gemm TopK",
        12: "ArgMax ArgMin Constant GatherND",
        13: "DequantizeLinear QuantizeLinear Resize",
        14: "BatchNormalization GRU LSTM RNN Reshape",
        15: "Shape",
        16: "ScatterElements ScatterND",
        18: "LpPool OptionalHasElement Pad Resize",
        19: "AveragePool Cast CastLike QuantizeLinear",
        21: "DequantizeLinear QuantizeLinear",
        23: "DequantizeLinear QuantizeLinear",
    }
)
# The node must be written anew, which opset.py does.
CONVERTED = _by_version(
    {
        5: "Reshape",
        6: "Abs Add BatchNormalization Ceil Div Dropout Elu Exp Floor HardSigmoid "
        "InstanceNormalization LeakyRelu Log Max Mean Min Mul Neg Reciprocal Relu Selu Sigmoid "
        "Sqrt Sub Sum Tanh",
        7: "Add BatchNormalization Div Dropout Gemm Mul Pow Sub",
        9: "BatchNormalization Upsample",
        10: "Slice TopK Upsample",
        11: "Clip Pad Resize Scatter",
        12: "Dropout",
        13: "Hardmax LogSoftmax ReduceSum Softmax Split Squeeze Unsqueeze",
        16: "RoiAlign",
        18: f"Split {_REDUCTIONS}",
        20: "DFT GridSample",
        21: "GroupNormalization",
    }
)
# The same signature with another meaning.
_REDEFINED = _by_version({2: "GlobalLpPool", 6: "Cast", 7: "PRelu"})
# Ops outside the standard that ONNX Runtime has in the default domain: those that it drops at
# opset 10, and those that the standard later took up as they were.
_RETIRED = _by_version(
    {10: "Affine Crop DynamicSlice GRUUnit ImageScaler ParametricSoftplus Scale ScaledTanh"}
)
_ADOPTED = _by_version({10: "ThresholdedRelu", 17: "LayerNormalization"})


def needs_converting(node: onnx.NodeProto, old: int, new: int) -> bool:
    """Whether a standard node must be rewritten. Raises InputError if nothing can stand for it."""
    needed = False
    for version in range(old + 1, new + 1):
        if lost := _lost_feature(node, version):
            raise InputError(f"opset {version} has no form of {lost}")
        has_widths = node.op_type == "Split" and version == 18 and any(node.input[1:])
        needed |= _is_converted(node.op_type, version) and not has_widths
    return needed


def _lost_feature(node: onnx.NodeProto, version: int) -> str | None:
    attrs = {attribute.name: attribute for attribute in node.attribute}
    outputs = sum(map(bool, node.output))
    match node.op_type, version:
        case _, 7 if "broadcast" in attrs and "axis" in attrs:
            return "its broadcast along an axis"
        case "BatchNormalization", 9 if "spatial" in attrs and not attrs["spatial"].i:
            return "its statistics for each position"
        case "BatchNormalization", 14 if outputs > 1:
            return "its training outputs"
        case "Resize", 13 if any(a.s == b"tf_half_pixel_for_nn" for a in attrs.values()):
            return "its mode tf_half_pixel_for_nn"
    return None


@cache
def _is_converted(op: str, version: int) -> bool:
    change = (op, version)
    if change in CONVERTED:
        return True
    if change in _RETIRED:
        raise InputError(f"ONNX Runtime has no such op from opset {version} on")
    before, after = schema_of(op, version - 1), schema_of(op, version)
    if after is None or after.since_version != version or change in _EXTENDED | _ADOPTED:
        return False
    is_alike = before is not None and _signature(before) == _signature(after)
    if not is_alike or change in _REDEFINED or version > REVIEWED_OPSET:
        raise InputError(f"the op changed at opset {version}, and onnxq does not convert that")
    return False


def _signature(schema: OpSchema) -> tuple[object, ...]:
    ports = [[(p.name, p.option) for p in side] for side in (schema.inputs, schema.outputs)]
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return ports, defaults, schema.deprecated
