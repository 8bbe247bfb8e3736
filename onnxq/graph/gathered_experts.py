"""MatMuls by matrices that are gathered from a constant stack, as in `x @ experts[chosen]`."""

from typing import NamedTuple

import numpy as np

from onnxq.graph import routing
from onnxq.graph.edit import Builder
from onnxq.graph.ir import Node, Tensor, producer
from onnxq.graph.matrices import root_view, why_not_float
from onnxq.graph.model import Model
from onnxq.graph.ops import VIEWS


class Gathered(NamedTuple):
    stack: Tensor
    indices: Tensor
    slot: int  # the linear's input that holds the matrices
    transposed: bool  # their two axes are swapped on the way


def stack_shape(model: Model, tensor: Tensor | None) -> tuple[int, ...] | None:
    """The shape of a constant, if it is matrices in float that nothing can override."""
    if tensor is None or not model.constants.is_fixed(tensor):
        return None
    view = root_view(tensor, model.constants)
    is_float = not view.reason and not why_not_float(view, tensor, model.constants)
    return view.shape if is_float and len(view.shape) == 3 else None


def stacked_linear(
    b: Builder,
    a: Tensor,
    chosen: Tensor,
    matrices: Tensor,
    stack: routing.Stack,
    *,
    by_rows: bool,
    per_choice: bool,
) -> Tensor:
    """`matrices` is [E, N, K] if `by_rows`, and else [E, K, N]."""

    def multiply(expert: int, share: Tensor) -> Tensor:
        matrix = b.op("Gather", matrices, expert)
        return b.op("MatMul", share, b.op("Transpose", matrix, perm=[1, 0]) if by_rows else matrix)

    return routing.routed_linear(b, a, chosen, stack, multiply, per_choice=per_choice)


def find_gathered(model: Model, node: Node) -> Gathered | None:
    if not node.is_op("MatMul", "Einsum") or len(node.inputs) != 2:
        return None
    for slot, operand in enumerate(node.inputs):
        source, transposed = producer(operand), False
        if source and source.is_op("Transpose") and _swaps_last_axes(source):
            source, transposed = producer(source.inputs[0]), True
        if not source or not source.is_op("Gather") or source.attrs.get("axis", 0) not in (0, -3):
            continue
        stack, indices = source.inputs
        varying = not any(map(model.constants.is_constant, (indices, node.inputs[1 - slot])))
        if varying and stack_shape(model, stack):
            return Gathered(stack, indices, slot, transposed)
    return None


def _swaps_last_axes(transpose: Node) -> bool:
    perm = list(transpose.attrs.get("perm", ()))
    return perm == [*range(len(perm) - 2), len(perm) - 1, len(perm) - 2]


def spell_gathered(b: Builder, node: Node) -> Tensor | None:
    """The node's result in other nodes, or None if it is no plain MatMul of vectors."""
    found = find_gathered(b.model, node)
    assert found is not None
    x = node.inputs[1 - found.slot]
    if node.op == "Einsum":
        return _einsum(b, node.attrs.get("equation", ""), x, found)
    if x.shape is None or not x.shape:
        return None
    on_left, rank = found.slot == 0, len(x.shape)
    if rank == 1:
        return _broadcast_linear(b, x, _chosen(b, found), found, by_rows=on_left)
    output_rank = len(node.outputs[0].shape or ())
    if on_left and not output_rank:
        return None
    # W·X is (Xᵀ·Wᵀ)ᵀ. Each row of x is a choice of its matrix's expert.
    rows = _swap_last_axes(b, x, rank) if on_left else x
    chosen = b.op("Unsqueeze", _chosen(b, found), [-1])
    y = _broadcast_linear(b, rows, chosen, found, by_rows=on_left)
    return _swap_last_axes(b, y, output_rank) if on_left else y


def _swap_last_axes(b: Builder, x: Tensor, rank: int) -> Tensor:
    return b.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _einsum(b: Builder, equation: str, x: Tensor, found: Gathered) -> Tensor | None:
    """Such as `ti,tcoi->tco`: x has some of the axes of the indices, and then the summed one."""
    operands, _, result = equation.replace(" ", "").partition("->")
    terms = operands.split(",")
    matrices, vectors = terms[found.slot], terms[1 - found.slot]
    leading, summed = matrices[:-2], vectors[-1:]
    is_plain = (
        matrices.isalpha()
        and len(set(matrices)) == len(matrices)
        and summed in tuple(matrices[-2:])
        and result == matrices.replace(summed, "")
        and vectors[:-1] == "".join(axis for axis in leading if axis in vectors)
    )
    if not is_plain:
        return None
    if missing := [index for index, axis in enumerate(leading) if axis not in vectors]:
        x = b.op("Unsqueeze", x, missing)
    return _broadcast_linear(b, x, _chosen(b, found), found, by_rows=matrices[-1] == summed)


def _chosen(b: Builder, found: Gathered) -> Tensor:
    """The indices in int64, and none of them counted from the end."""
    indices, source = found.indices, producer(found.indices)
    if indices.dtype != np.int64:
        indices = b.cast(indices, np.int32, np.int64)
    while source and source.is_op(*VIEWS, "Cast"):
        source = producer(source.inputs[0])
    if source and source.is_op("TopK", "ArgMax"):
        return indices
    shape = stack_shape(b.model, found.stack)
    assert shape is not None
    return b.op("Mod", indices, shape[0])


def _broadcast_linear(
    b: Builder, x: Tensor, chosen: Tensor, found: Gathered, *, by_rows: bool
) -> Tensor:
    """`chosen` broadcasts with all but the last axis of x. `by_rows` is as the linear reads it."""
    shape, by_rows = stack_shape(b.model, found.stack), by_rows != found.transposed
    assert shape is not None
    stack = routing.Stack(shape[0], *(shape[1:] if by_rows else shape[:0:-1]))
    whole = b.op("Expand", chosen, b.slice(b.op("Shape", x), 0, 0, -1))
    # As a list of tokens with one choice each. The routing lets no axis but the first be empty.
    chosen, leading = b.op("Reshape", whole, [-1, 1]), b.op("Shape", whole)
    rows = b.op("Expand", x, b.op("Concat", leading, [stack.k], axis=0))
    rows = b.op("Reshape", rows, [-1, stack.k])
    y = stacked_linear(b, rows, chosen, found.stack, stack, by_rows=by_rows, per_choice=False)
    return b.reshape(y, b.op("Concat", leading, [stack.n], axis=0))
