"""Find where a graph treats a token by the length of its run, and not just by its position.

Every graph reads lengths, to shape its tensors and to number its positions. That arithmetic is
linear, and gives a token the same result however the text is cut. What is looked for here is a
length that has been compared, clipped or made a float, and then acts on the tokens: longrope's
choice of factors, by a Where or an If, dynamic NTK's base, or any other branch.
"""

from dataclasses import dataclass, field

import numpy as np
from onnx import helper

from onnxq.graph import Model, Node, Tensor, ops
from onnxq.model.token_inputs import TokenInputs

COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_LINEAR = ops.VIEWS | ops.CUTS | ops.SHAPE_READERS | {"Add", "Concat", "Mul", "Neg", "Sub"}
_KEEP_VECTORS = ops.VIEWS | ops.CASTS | {"Add", "Clip", "CumSum", "Equal", "Expand", "Max", "Sub"}
_SCALING = ("Div", "Mod", "Pow")  # these act on tokens even with a length that is still linear


@dataclass
class LengthValues:
    """The tensors of a graph that do not depend on which tokens it reads."""

    vectors: set[Tensor] = field(default_factory=set)  # a number a token: positions and masks
    lengths: set[Tensor] = field(default_factory=set)  # of a size that the text does not change
    nonlinear: set[Tensor] = field(default_factory=set)  # among the lengths
    compared: set[Tensor] = field(default_factory=set)  # among those, what follows a comparison
    acting: list[Tensor] = field(default_factory=list)  # the lengths that change tokens' results

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self.vectors or tensor in self.lengths


def find_length_values(model: Model, inputs: TokenInputs) -> LengthValues:
    by_name = {tensor.name: tensor for tensor in model.graph.inputs}
    vectors = (inputs.mask, inputs.positions, inputs.cache_position)
    lengths = (inputs.last, inputs.total, inputs.past_length)
    found = LengthValues(
        {by_name[port.name] for port in vectors if port},
        {by_name[port.name] for port in lengths if port},
    )
    for node in model.nodes():
        fed = [(slot, t) for slot, t in enumerate(node.inputs) if _varies(model, t)]
        if not fed:
            continue
        if _makes_length(model, node, fed, found):
            _add_length(node, found)
            continue
        if _makes_vector(node, [tensor for _, tensor in fed], found):
            found.vectors.update(node.outputs)
        found.acting += [tensor for slot, tensor in fed if _acts(node, slot, found)]
    # A branch may hand a length out, and its outputs are not followed further.
    branches = list(model.graph.graphs())[1:]
    found.acting += [t for graph in branches for t in graph.outputs if t in found.nonlinear]
    found.acting = list(dict.fromkeys(found.acting))
    return found


def _varies(model: Model, tensor: Tensor) -> bool:
    return bool(tensor.name) and not model.constants.is_constant(tensor)


def _is_shaping(node: Node, slot: int) -> bool:
    return not node.domain and slot >= ops.SHAPING_INPUTS.get(node.op, len(node.inputs))


def _makes_length(
    model: Model, node: Node, fed: list[tuple[int, Tensor]], found: LengthValues
) -> bool:
    if node.domain or node.bodies() or any(_is_shaping(node, slot) for slot, _ in fed):
        return False
    if node.is_op(*ops.SHAPE_READERS) or all(tensor in found.lengths for _, tensor in fed):
        return True
    if node.is_op("CastLike"):
        return node.inputs[0] in found.lengths and node.inputs[1].dtype is not None
    if [slot for slot, _ in fed] != [0] or node.inputs[0] not in found.vectors:
        return False
    if node.is_op("Gather", "Slice"):  # of the last position
        places = model.constants.fixed_value(node.input(1))
        picks_column = node.is_op("Gather") and bool(node.attrs.get("axis"))
        return picks_column or (places is not None and bool((places < 0).any()))
    return node.op.startswith("Reduce")


def _add_length(node: Node, found: LengthValues) -> None:
    found.lengths.update(node.outputs)
    if node.is_op(*ops.SHAPE_READERS):
        return
    is_linear = node.op in _LINEAR or node.op.startswith("Reduce")
    if node.is_op("Cast"):
        is_linear = np.dtype(helper.tensor_dtype_to_np_dtype(node.attrs["to"])).kind in "iu"
    if node.is_op("Gather"):
        is_linear = node.inputs[0] in found  # and not a table that the length looks up
    if not is_linear or not found.nonlinear.isdisjoint(node.inputs):
        found.nonlinear.update(node.outputs)
    if node.op in COMPARISONS or not found.compared.isdisjoint(node.inputs):
        found.compared.update(node.outputs)


def _makes_vector(node: Node, fed: list[Tensor], found: LengthValues) -> bool:
    if not all(tensor in found for tensor in fed):
        return False
    if node.is_op("Range", "Where"):
        return True
    # Two vectors may broadcast to a matrix, such as a causal mask.
    is_alone = sum(tensor in found.vectors for tensor in fed) == 1
    is_cut = node.is_op("Gather", "Slice") and node.inputs[0] in found.vectors
    return is_alone and (is_cut or node.is_op(*_KEEP_VECTORS))


def _acts(node: Node, slot: int, found: LengthValues) -> bool:
    tensor = node.inputs[slot]
    if _is_shaping(node, slot):
        return tensor in found.compared
    if node.is_op("CastLike") and slot:  # only its type is read
        return False
    return tensor in found.nonlinear or (tensor in found.lengths and node.is_op(*_SCALING))
