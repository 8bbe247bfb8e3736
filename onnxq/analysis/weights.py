"""Find the constant matrices that a graph multiplies by or looks rows up in, and their uses."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from onnxq.analysis.routed_experts import mark_routed
from onnxq.graph import storage
from onnxq.graph.constants import Constants
from onnxq.graph.evaluator import FLOAT_TYPES
from onnxq.graph.ir import Node, Tensor, producer
from onnxq.graph.linear_spellings import Spelling, spelling_of
from onnxq.graph.matrices import (
    ALREADY_QUANTIZED,
    MIN_ELEMENTS,
    Linear,
    Lookup,
    View,
    Weight,
    largest_source,
    root_view,
    stored_as,
    why_not_float,
)
from onnxq.graph.model import Model
from onnxq.graph.ops import DOMAIN, MICROSOFT, QUANTIZED_MATMULS, VIEWS

_COMPARED_ROWS = 4096


def find_weights(model: Model) -> list[Weight]:
    """Every weight, in the order of first use. Those that cannot be quantized have a `reason`."""
    constants = model.constants
    order = {node: index for index, node in enumerate(model.nodes())}
    views: dict[Tensor, View] = {}
    weights: dict[Hashable, Weight] = {}
    # MatMuls come first, so that a tied table is stored the way that its MatMul reads it.
    operands = sorted(_constant_operands(model), key=lambda operand: operand[2] is None)
    for node, slot, spelling in operands:
        view = _view_of(node.inputs[slot], constants, views)
        shape = view.shape
        if spelling and spelling.row_axes and len(shape) > spelling.row_axes:
            matrix = (math.prod(shape[: spelling.row_axes]), math.prod(shape[spelling.row_axes :]))
            view = View(node.inputs[slot], matrix, view.dtype, reason=view.reason)
        reason = view.reason or _why_not(view, node.inputs[slot], constants)
        if spelling is None and (len(view.shape) != 2 or view.dtype not in FLOAT_TYPES):
            continue
        if len(view.shape) < 2 and not view.reason:
            continue
        by_rows = spelling.rows_are_outputs if spelling else node.attrs.get("axis", 0) in (0, -2)
        rows_first = view.shape[-2:][::-1] if view.transposed else view.shape[-2:]
        key = (view.root, rows_first, reason)
        if key not in weights:
            weights[key] = _new_weight(view, by_rows, reason, constants)
        weight = weights[key]
        swapped = view.transposed != weight.transposed
        common = (node, weight, slot, 1 - slot, weight.name, shape, view.dtype, swapped, by_rows)
        weight.uses.append(Linear(*common, spelling) if spelling else Lookup(*common))
    biases = {routed.bias for routed in mark_routed(weights.values(), constants)}
    matrices = [weight for weight in weights.values() if weight.root not in biases]
    found = [*_merge_tied_copies(matrices), *_quantized_weights(model)]
    for weight in found:
        weight.uses.sort(key=lambda use: order[use.node])
    return sorted(found, key=lambda weight: order[weight.uses[0].node])


def _constant_operands(model: Model) -> Iterator[tuple[Node, int, Spelling | None]]:
    for node in model.nodes():
        if len(node.inputs) < 2 or not node.outputs or not (node.input(0) and node.input(1)):
            continue
        first, second = map(model.constants.is_constant, node.inputs[:2])
        if first and second:
            # An overridable operand is an input with a default; the fixed one is the weight.
            first, second = map(model.constants.is_fixed, node.inputs[:2])
        if first == second:
            continue
        slot = int(second)
        spelling = spelling_of(node, slot)
        if spelling or (node.is_op("Gather") and first):
            yield node, slot, spelling


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    return shape[-2:] if len(shape) >= 2 and math.prod(shape[:-2]) == 1 else None


def _view_of(operand: Tensor, constants: Constants, views: dict[Tensor, View]) -> View:
    """Trace an operand back through the nodes that only transpose, reshape or cast a matrix."""
    chain: list[tuple[Node, Tensor]] = []
    tensor = operand
    while tensor not in views:
        node = producer(tensor)
        if node and node.is_op(*VIEWS, "Transpose", "Cast"):
            chain.append((node, tensor))
            tensor = node.inputs[0]
        else:
            views[tensor] = root_view(tensor, constants)
    for node, output in reversed(chain):
        views[output] = _step(views[node.inputs[0]], node, constants)
    return views[operand]


def _step(view: View, node: Node, constants: Constants) -> View:
    shape, dtype, transposed = view.shape, view.dtype, view.transposed
    output = node.outputs[0]
    if node.op == "Identity":
        return view
    if node.op == "Cast":
        dtype = storage.numpy_type(node.attrs.get("to", 0))
        is_view = view.dtype in (*FLOAT_TYPES, np.float64) and dtype in FLOAT_TYPES
    elif node.op == "Transpose":
        rank = len(shape)
        perm = list(node.attrs.get("perm") or reversed(range(rank)))
        is_view = sorted(perm) == list(range(rank)) and set(perm[-2:]) == {rank - 2, rank - 1}
        if is_view:
            transposed ^= perm[-1] == rank - 2
            shape = tuple(shape[axis] for axis in perm)
    elif view.reason:
        is_view = False
    else:
        reshaped = root_view(output, constants)
        if reshaped.reason or _matrix_shape(reshaped.shape) != _matrix_shape(shape):
            return reshaped
        shape, is_view = reshaped.shape, True
    if is_view and _matrix_shape(view.shape):
        return View(view.root, shape, dtype, transposed, view.reason)
    return root_view(output, constants)


def _why_not(view: View, operand: Tensor, constants: Constants) -> str | None:
    reason = why_not_float(view, operand, constants)
    if not reason and _matrix_shape(view.shape) is None:
        return "stacked matrices, such as experts or heads"
    return reason


def _layer_of_stack(tensor: Tensor, constants: Constants) -> tuple[int, int] | None:
    """Which of how many stacked matrices a constant is."""
    node = producer(tensor)
    if node is None or not node.is_op("Gather") or node.attrs.get("axis", 0):
        return None
    stack, index = (root_view(operand, constants) for operand in node.inputs)
    if len(stack.shape) != 3 or index.shape or index.reason:
        return None
    return int(constants.value(node.inputs[1])) % stack.shape[0], stack.shape[0]


def _new_weight(view: View, by_rows: bool, reason: str | None, constants: Constants) -> Weight:
    rows, columns = (0, 0, *view.shape)[-2:]
    n, k = (rows, columns) if by_rows else (columns, rows)
    name, stored_bytes = stored_as(view.root, constants)
    if layer := _layer_of_stack(view.root, constants):
        name, stored_bytes = f"{name}.{layer[0]}", stored_bytes // layer[1]
    transposed = view.transposed == by_rows
    return Weight(name, n, k, view.root, transposed, stored_bytes, reason, constants)


def _merge_tied_copies(weights: list[Weight]) -> list[Weight]:
    """Exporters often write a tied head as a second, transposed copy of the embedding table."""
    heads: dict[tuple[int, int], list[Weight]] = defaultdict(list)
    tables: list[Weight] = []
    for weight in weights:
        if not weight.reason and weight.n * weight.k >= MIN_ELEMENTS:
            is_table = all(isinstance(use, Lookup) for use in weight.uses)
            (tables if is_table else heads[weight.n, weight.k]).append(weight)
    by_fingerprint: dict[tuple[int, bytes], Weight] = {}
    for shape in {(table.n, table.k) for table in tables}:
        for head in heads[shape]:
            by_fingerprint.setdefault(_fingerprint(head), head)
    for table in tables:
        match = by_fingerprint.get(_fingerprint(table))
        if match and _same_values(match, table):
            for use in table.uses:
                use.weight = match
            match.uses += table.uses
            table.uses = []
    return [weight for weight in weights if weight.uses]


def _fingerprint(weight: Weight) -> tuple[int, bytes]:
    return weight.n, weight.values()[weight.n // 2].tobytes()


def _same_values(first: Weight, second: Weight) -> bool:
    a, b = first.values(), second.values()
    starts = range(0, first.n, _COMPARED_ROWS)
    return all(np.array_equal(a[i : i + _COMPARED_ROWS], b[i : i + _COMPARED_ROWS]) for i in starts)


def _quantized_weights(model: Model) -> list[Weight]:
    """The weights of nodes that are quantized already, so that their blocks can be recognized."""
    weights: dict[Tensor, Weight] = {}
    for node in model.nodes():
        is_experts = node.is_op("ExpertMatMul", domain=DOMAIN)
        is_matmul = is_experts or node.key in QUANTIZED_MATMULS
        if is_matmul:
            slot, input_slot = 2 if is_experts else 1, 0
        elif node.is_op("QuantGather", domain=DOMAIN):
            slot, input_slot = 2, 1
        elif node.is_op("GatherBlockQuantized", domain=MICROSOFT):
            slot, input_slot = 0, 1
        else:
            continue
        codes = node.input(slot)
        if codes is None or not node.outputs or model.constants.is_constant(node.outputs[0]):
            continue
        name = largest_source(codes, model.constants).name
        n, k = node.attrs.get("N", 0), node.attrs.get("K", 0)
        new = Weight(name, n, k, codes, False, 0, ALREADY_QUANTIZED, model.constants)
        weight = weights.setdefault(codes, new)
        common = (node, weight, slot, input_slot, name, (n, k), None, False, True)
        weight.uses.append(Linear(*common, Spelling(True)) if is_matmul else Lookup(*common))
    return list(weights.values())
