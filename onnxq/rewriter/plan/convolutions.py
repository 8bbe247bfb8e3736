"""Plan `--filters int8`: which Convs compute in 8 bits, and which nodes between them do too.

These are the nodes that ONNX Runtime has integer kernels for. It uses one where DequantizeLinear
gives a node all its inputs, and QuantizeLinear alone reads its result.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxq.errors import InputError
from onnxq.graph import Filter, Model, Node, Tensor, Weight, ops
from onnxq.graph.ir import producer
from onnxq.graph.rectifiers import Rectified, rectified
from onnxq.quant import WeightFormat
from onnxq.quant.activation import ActivationFormat
from onnxq.rewriter.plan.records import IntegerOp, WeightJob
from onnxq.rewriter.plan.selection import Picked
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.targets.protocol import Rounding
from onnxq.tagging import Site
from onnxq.tagging.table import AROUND_CONV

INTEGER_OPSET = 13  # for a scale for each output channel
# To take a value into 8 bits or out of them, and into the integer kernels' layout, costs about
# what this many multiplications save.
MULTIPLICATIONS_A_VALUE = 64
_LEAST_GROUP_OUTPUTS = 32  # ONNX Runtime multiplies each group apart, and small ones slowly
_LEAST_IMAGE_TAPS = 64  # of a Conv with 1 to 3 input channels, which lacks the fast kernel

GATES = ("Sigmoid", "HardSigmoid")
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Resize", "Sigmoid")
_JOINING = ("Add", "Concat", "Mul")


@dataclass(frozen=True)
class IntegerFormat(WeightFormat):
    """The weight of a Conv that computes in 8 bits. Each code takes a byte."""

    def __post_init__(self) -> None:
        """No user gives these settings, and no MatMul kernel limits the width."""

    def __str__(self) -> str:
        return f"{self.bits}-bit, per channel, computed in 8 bits"


def integer_format(conv: Node, weight: Filter, settings: Settings) -> IntegerFormat:
    """Without VNNI, x86 adds pairs of products in 16 bits, which hold 2 × 255 × 64 and no more.

    So weights have 7 bits. The depthwise kernels widen each product first, and can take all 8.
    """
    method = "rtn" if settings.method in ("rtn", "search") else "gptq"
    return IntegerFormat(8 if _is_depthwise(conv, weight) else 7, "channel", True, method)


def _is_depthwise(conv: Node, weight: Filter) -> bool:
    return conv.attrs.get("group", 1) == weight.n > 1 and weight.shape[1] == 1


def why_not_integer(model: Model, weight: Filter) -> str | None:
    """What is plain from one convolution alone."""
    conv = weight.uses[0].node
    groups = conv.attrs.get("group", 1)
    if not conv.is_op("Conv"):
        return f"a {conv.op}, which ONNX Runtime has no integer kernel for"
    if conv.graph is not model.graph:
        return "a Conv inside a subgraph, where calibration cannot see"
    if len(weight.uses) > 1:
        return "shared by several Convs, each of which would need its own codes"
    if model.constants.is_constant(conv.inputs[0]):
        return "a Conv of a constant"
    if conv.input(2) and model.constants.fixed_value(conv.inputs[2]) is None:
        return "a Conv whose bias is not constant"
    if groups > 1 and not _is_depthwise(conv, weight) and weight.n < groups * _LEAST_GROUP_OUTPUTS:
        return "a Conv with small groups, which is slower in 8 bits"
    if groups == 1 and weight.shape[1] < 4 and weight.k < _LEAST_IMAGE_TAPS:
        return "a small Conv of 1 to 3 channels, which is slower in 8 bits"
    return None


def plan_integer_ops(
    model: Model, jobs: Sequence[WeightJob], in_float: Container[Tensor], absorbed: Container[Node]
) -> tuple[list[IntegerOp], dict[Weight, str]]:
    """The ops in the graph's order, and the weights of `jobs` that stay in float after all.

    No op touches a tensor of `in_float`, or is one of the nodes that a linear has `absorbed`.
    """
    job_of = {job.uses[0].node: job for job in jobs}
    reached: dict[Tensor, IntegerOp] = {}  # by output
    for node in model.graph.nodes if jobs else ():
        op = None
        if node in job_of:
            op = IntegerOp(node, node.inputs[:1], rectified(node, model.constants), job_of[node])
        elif node not in absorbed:
            op = _op_between(model, node, reached)
        if op and not any(tensor in in_float for tensor in (*op.inputs, *node.outputs, op.output)):
            reached[op.output] = op

    # An op that leads to no Conv would only round once more on the way back to float.
    useful, needed = [], set()
    for op in reversed(reached.values()):
        if op.job or op.output in needed:
            useful.append(op)
            needed.update(op.inputs)
    useful.reverse()

    skipped = {job.weight: "a Conv whose input or output is excluded or rounded" for job in jobs}
    kept: set[IntegerOp] = set()
    for region in _regions(useful):
        weights = [op.job.weight for op in region if op.job]
        if _saves_time(region):
            kept.update(region)
            for weight in weights:
                del skipped[weight]
        else:
            reason = "a Conv that saves less time in 8 bits than converting its input and output"
            skipped |= dict.fromkeys(weights, reason)
    return [op for op in useful if op in kept], skipped


def _op_between(model: Model, node: Node, reached: Container[Tensor]) -> IntegerOp | None:
    """For a node that can carry an integer op's result on."""
    if not node.is_op(*_UNARY, *_JOINING) or len(node.outputs) != 1:
        return None
    inputs = list(node.inputs) if node.is_op(*_JOINING) else node.inputs[:1]
    if not any(tensor in reached for tensor in inputs):
        return None
    # A runtime fuses the Add after a float Conv into it.
    after_float_conv = (t not in reached and _is_made_by(t, *ops.CONVOLUTIONS) for t in inputs)
    if any(map(model.constants.is_constant, inputs)) or any(after_float_conv):
        return None
    if _is_self_gating(node) or not _has_integer_kernel(node, inputs):
        return None
    if node.is_op("MaxPool", "Resize"):  # these pass codes on as they are
        return IntegerOp(node, inputs, Rectified(node.outputs[0]), keeps_grid=True)
    return IntegerOp(node, inputs, rectified(node, model.constants))


def _is_made_by(tensor: Tensor, *names: str) -> bool:
    maker = producer(tensor)
    return maker is not None and maker.is_op(*names)


def _is_self_gating(node: Node) -> bool:
    """Whether it is the Mul of a SiLU or a HardSwish that is spelled out.

    In 8 bits that is no faster than between two conversions, and it allows no channel factors.
    """
    gates = (producer(tensor) for tensor in node.inputs if _is_made_by(tensor, *GATES))
    return node.is_op("Mul") and any(gate and gate.inputs[0] in node.inputs for gate in gates)


def _has_integer_kernel(node: Node, inputs: Sequence[Tensor]) -> bool:
    """Channels must also stay in their places, since each has its own factor."""
    attrs, shapes = node.attrs, [list(tensor.shape or ()) for tensor in (*inputs, node.outputs[0])]
    if node.is_op("AveragePool"):
        return "dilations" not in attrs and not attrs.get("ceil_mode")
    if not node.is_op("Resize", *_JOINING):
        return True
    rank = len(shapes[0])
    if rank < 3 or any(len(shape) != rank or not isinstance(shape[1], int) for shape in shapes):
        return False
    if node.is_op("Concat"):
        return attrs["axis"] % rank == 1
    if attrs.get("mode", "nearest") != "nearest":
        return False
    crops = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return len({shape[1] for shape in shapes}) == 1 and not crops


def _regions(integer_ops: Sequence[IntegerOp]) -> Iterator[list[IntegerOp]]:
    """The groups of ops that are joined by 8-bit tensors."""
    touching: dict[Tensor, list[IntegerOp]] = {}
    for op in integer_ops:
        for tensor in (*op.inputs, op.output):
            touching.setdefault(tensor, []).append(op)
    seen: set[IntegerOp] = set()
    for first in (op for op in integer_ops if op not in seen):
        region = [first]
        seen.add(first)
        for op in region:
            for tensor in (*op.inputs, op.output):
                joined = [other for other in dict.fromkeys(touching[tensor]) if other not in seen]
                seen.update(joined)
                region += joined
        yield region


def _saves_time(region: Sequence[IntegerOp]) -> bool:
    nodes, made = {op.node for op in region}, {op.output for op in region}
    edges = {tensor for op in region for tensor in op.inputs if tensor not in made}
    edges |= {t for t in made if t.is_output or not nodes.issuperset(t.outputs)}
    weights = {op.output: op.job.weight for op in region if op.job}
    sizes = [size for tensor in (*edges, *weights) for size in (tensor.shape or [None] * 3)[2:]]
    has_sizes = all(isinstance(size, int) for size in sizes)

    def positions(tensor: Tensor) -> int:
        """With dynamic sizes, all tensors are taken to be equally large."""
        return math.prod(tensor.shape[2:]) if has_sizes else 1

    def channels(tensor: Tensor) -> int:
        size = (tensor.shape or [None] * 2)[1]
        return size if isinstance(size, int) else max(weight.n for weight in weights.values())

    multiplications = sum(weight.n * weight.k * positions(t) for t, weight in weights.items())
    converted = sum(channels(tensor) * positions(tensor) for tensor in edges)
    return multiplications >= MULTIPLICATIONS_A_VALUE * converted


def without_conv_activations(picked: Picked) -> Picked:
    """Those sites are rounded along with their Convs, in the one format that a runtime fuses."""
    for site, options in picked.items():
        if site.name in AROUND_CONV and options:
            raise InputError(f"{site.name} takes no '{min(options)}' with --filters int8")
    return {site: options for site, options in picked.items() if site.name not in AROUND_CONV}


def conv_roundings(
    sites: Sequence[Site], integer_ops: Sequence[IntegerOp], settings: Settings
) -> Mapping[Site, Rounding]:
    """The sites around the integer Convs, for the summary."""
    is_asymmetric = not settings.target.FOLLOWS_TENSORRT
    rounding = Rounding(ActivationFormat(group="tensor", asymmetric=is_asymmetric, static=True))
    convs = [op for op in integer_ops if op.job]
    readers, outputs = {(op.node, 0) for op in convs}, {op.output for op in convs}

    def is_rounded(site: Site) -> bool:
        (edge,) = site.edges
        return edge.readers[0] in readers if site.name == "conv_in" else edge.tensor in outputs

    return {site: rounding for site in sites if site.name in AROUND_CONV and is_rounded(site)}
