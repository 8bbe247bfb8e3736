"""Make each use of a weight read its quantized form. There are five cases:

- a filter is expanded for its nodes, which stay;
- a fused group of linears becomes one node of the target's;
- so does a lone linear;
- so does a lookup of rows;
- any other use, such as an Einsum that is no plain MatMul, or any use with the `qdq`
  target, keeps its node and reads the dequantized matrix.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeGuard, cast

import numpy as np

from onnxq.graph import Graph, Linear, Lookup, Model, Node, Tensor, Use, Variable
from onnxq.graph.edit import Builder, fold_shape_readers, take_over
from onnxq.graph.ir import other_input, producer
from onnxq.rewriter.passes.filters import expand_filter
from onnxq.rewriter.passes.linear_inputs import LinearInputs
from onnxq.rewriter.passes.storing import StoredGroup
from onnxq.rewriter.plan import Plan, WeightGroup, WeightJob
from onnxq.rewriter.plan.fusion import constant_bias
from onnxq.rewriter.plan.records import needs_matrix
from onnxq.rewriter.targets import (
    Epilogue,
    MatMulTarget,
    StoredWeight,
    Target,
    custom,
)

MatMul = Callable[[Builder, Tensor, StoredWeight, np.dtype, str, Epilogue], list[Tensor]]


def replace_weights(model: Model, plan: Plan, stored: Mapping[WeightGroup, StoredGroup]) -> None:
    """For the groups in `stored`. Leaves the float weights unread, for `Graph.cleanup`."""
    target = cast(MatMulTarget, plan.settings.target) if plan.settings.target.HAS_MATMUL else None
    plain_matmul: MatMul | None = target.matmul if target else None
    operands = [use.node.inputs[use.slot] for job in plan.jobs for use in job.uses]
    fold_shape_readers(model, operands)
    inputs = LinearInputs(model, plan)
    for group in (group for group in plan.groups if group in stored):
        weight, job = stored[group].weight, group.jobs[0]
        if job.expanded:
            expand_filter(model, job, weight)
            continue
        matrices: dict[tuple[Graph, np.dtype], Tensor] = {}
        for use in job.uses:
            builder = Builder(model, use.node.graph, use.node.name or use.output.name)
            prologue = inputs.prepare(builder, use, stored[group])
            matmul = partial(custom.matmul, prologue=prologue) if prologue else plain_matmul
            if matmul and group.members:
                for normed in _fused_linear(builder, matmul, group, weight):
                    inputs.hand_over(builder, use, stored[group], normed)
            elif matmul and _is_lone_linear(use):
                _lone_linear(builder, matmul, job, use, weight)
            elif target and isinstance(use, Lookup) and not needs_matrix(use):
                _row_lookup(builder, target, use, weight)
            else:
                _read_dequantized(builder, plan.settings.target, use, weight, matrices)


def _type(use: Use) -> np.dtype:
    assert use.dtype is not None
    return use.dtype


def _replace(nodes: list[Node], results: list[Tensor], outputs: list[Tensor] | None = None) -> None:
    """Remove nodes, and give their outputs (by default the last node's) to new results."""
    outputs = outputs or [nodes[-1].outputs[0]]
    for node in dict.fromkeys(nodes):
        node.detach()
    for result, output in zip(results, outputs, strict=True):
        if result.declare:
            output.dtype = result.dtype
        # A runtime cannot infer what comes after a custom op, so what was known is written down.
        output.declare = output.dtype is not None
        take_over(result, output)
    new = producer(outputs[0])
    assert new is not None
    first = nodes[0]
    new.name, new.doc_string = first.name or new.name, first.doc_string
    new.metadata = first.metadata if len(outputs) == 1 else {}


def _row_lookup(b: Builder, target: MatMulTarget, use: Use, weight: StoredWeight) -> None:
    _replace([use.node], [target.lookup(b, use.input, weight, _type(use))])


def _is_lone_linear(use: Use) -> TypeGuard[Linear]:
    """Whether the target's linear, with a few standard nodes around it, can stand for a use."""
    if not isinstance(use, Linear) or needs_matrix(use):
        return False
    swaps_axes = use.spelling.transpose_input or use.spelling.transpose_output
    return not swaps_axes or _input_rank(use) is not None


def _input_rank(use: Linear) -> int | None:
    if use.node.op == "Gemm":
        return 2
    return None if use.input.shape is None else len(use.input.shape)


def _swap_last_axes(b: Builder, x: Tensor, rank: int) -> Tensor:
    return b.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else x


def _lone_linear(
    b: Builder, matmul: MatMul, job: WeightJob, use: Linear, weight: StoredWeight
) -> None:
    lower = _merged_linear if use.spelling.row_axes else _matrix_linear
    lower(b, matmul, job, use, weight)


def _matrix_linear(
    b: Builder, matmul: MatMul, job: WeightJob, use: Linear, weight: StoredWeight
) -> None:
    spelling, dtype, rank = use.spelling, _type(use), _input_rank(use) or 0
    x = _swap_last_axes(b, use.input, rank) if spelling.transpose_input else use.input
    addend = use.node.inputs[2] if spelling.has_addend and spelling.beta else None
    is_plain = spelling.alpha == spelling.beta == 1 and not spelling.transpose_output
    bias = None
    if addend and is_plain and constant_bias(b.model, addend, use.n, 2):
        bias, addend = _bias_vector(b, addend), None
    # A Gemm rounds once. In half precision, x·W alone could overflow, and alpha would lose digits.
    working = np.dtype(np.float32) if addend or spelling.alpha != 1 else dtype
    x = b.cast(x, dtype, working)
    (y,) = matmul(b, x, weight, working, job.compute, Epilogue(bias))
    if len(use.shape) > 2 and rank < len(use.shape):
        # A weight of [1, K, N] adds leading axes. A MatMul with one column shows how many.
        column = np.zeros((*use.shape[:-2], use.k, 1), working)
        y = b.op("Expand", y, b.op("Shape", b.op("MatMul", x, column)))
        rank = max(rank, len(use.shape)) if rank > 1 else rank
    if spelling.transpose_output:
        y = _swap_last_axes(b, y, rank)
    y = _times(b, y, spelling.alpha)
    if addend:
        y = b.op("Add", y, _times(b, b.cast(addend, dtype, working), spelling.beta))
    _replace([use.node], [b.cast(y, working, dtype)])


def _times(b: Builder, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else b.op("Mul", x, factor)


def _merged_linear(
    b: Builder, matmul: MatMul, job: WeightJob, use: Linear, weight: StoredWeight
) -> None:
    """An Einsum whose weight has several input or output axes, such as heads."""
    rows, columns = use.shape[: use.spelling.row_axes], use.shape[use.spelling.row_axes :]
    kept, summed = (rows, columns) if use.rows_are_outputs else (columns, rows)
    leading = b.slice(b.op("Shape", use.input), 0, 0, -len(summed))
    x = b.op("Reshape", use.input, b.op("Concat", leading, [use.k], axis=0))
    (y,) = matmul(b, x, weight, _type(use), job.compute, Epilogue())
    _replace([use.node], [b.op("Reshape", y, b.op("Concat", leading, list(kept), axis=0))])


def _fused_linear(
    b: Builder, matmul: MatMul, group: WeightGroup, weight: StoredWeight
) -> list[Tensor]:
    """Returns the new node's output that replaces none of the group's: its norm, if it has that."""
    members, job = group.members, group.jobs[0]
    use, widths = job.uses[0], [member.job.weight.n for member in members]
    outputs = [member.last.outputs[0] for member in members]
    bias = _group_bias(b, group)
    if group.gate or group.activation:
        epilogue = Epilogue(bias, gate=group.gate, activation=group.activation)
    elif group.tail:
        *_, last, add = members[0].last, *group.tail
        epilogue = Epilogue(bias, residual=other_input(add, last.outputs[0]))
    else:
        epilogue = Epilogue(bias, split=tuple(widths) if len(widths) > 1 else ())
    results = matmul(b, use.input, weight, _type(use), job.compute, epilogue)
    nodes = [node for member in members for node in (member.job.uses[0].node, member.last)]
    if group.view:
        outputs = [_view_last(b, group.view, group.tail)]
    elif group.tail:
        nodes, outputs = [*nodes, *group.tail], [group.tail[-1].outputs[0]]
    _replace(nodes, results[: len(outputs)], outputs)
    return results[len(outputs) :]


def _view_last(b: Builder, view: Node, function: list[Node]) -> Tensor:
    """Have a Reshape make the result of the function that follows it. Returns its new input."""
    # A tensor that keeps its name must keep its values, since `compare` matches them by name.
    source = Variable(b.fresh_name("activated"), shape=view.inputs[0].shape)
    _replace([view, *function], [b.op("Reshape", source, view.inputs[1], **view.attrs)])
    return source


def _bias_vector(b: Builder, bias: Tensor) -> Tensor:
    values = b.model.constants.value(bias)
    return bias if values.ndim == 1 else b.constant(values.reshape(-1))


def _group_bias(b: Builder, group: WeightGroup) -> Tensor | None:
    members, dtype = group.members, _type(group.jobs[0].uses[0])
    if not any(member.bias for member in members):
        return None
    is_unchanged = group.row_order is None and group.layer_scale is None
    if len(members) == 1 and members[0].bias and is_unchanged:
        return _bias_vector(b, members[0].bias)
    parts = [
        b.model.constants.value(m.bias).reshape(-1) if m.bias else np.zeros(m.job.weight.n, dtype)
        for m in members
    ]
    joined = np.concatenate(parts)
    if group.layer_scale:
        joined = (joined.astype(np.float32) * group.layer_scale.factors).astype(dtype)
    return b.constant(joined if group.row_order is None else joined[group.row_order])


def _read_dequantized(
    b: Builder,
    target: Target,
    use: Use,
    weight: StoredWeight,
    matrices: dict[tuple[Graph, np.dtype], Tensor],
) -> None:
    key = (b.graph, _type(use))
    if key not in matrices:
        matrices[key] = target.dequantize(b, weight, _type(use))
    operand = matrices[key]
    if _is_dequantized(operand) and _must_not_fuse(use, weight):
        operand = b.op("Reshape", operand, [0, 0])
    if use.swapped != weight.transposed:
        operand = b.op("Transpose", operand, perm=[1, 0])
    if len(use.shape) > 2:
        operand = b.op("Reshape", operand, list(use.shape))
    use.node.inputs[use.slot] = operand


def _must_not_fuse(use: Use, weight: StoredWeight) -> bool:
    """Whether ONNX Runtime would make a faulty MatMulNBits of DequantizeLinear and this linear.

    In a subgraph it fails to load. In float16 it is wrong at the extended optimization level.
    """
    may_fuse = isinstance(use, Linear) and not _is_dequantized(use.input)
    is_outside = weight.codes not in use.node.graph.initializers
    return may_fuse and (is_outside or use.dtype == np.float16)


def _is_dequantized(tensor: Tensor) -> bool:
    node = producer(tensor)
    return node is not None and node.is_op("DequantizeLinear")
