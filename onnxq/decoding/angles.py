"""Turn RoPE's cosines and sines into tables that grow with the cache.

An export works them out from the positions at each step. That is half a dozen small kernels on a
GPU, and ONNX Runtime's CUDA provider lacks some of them at some opsets. Where they depend on each
position alone, they can be worked out once for every slot.
"""

from collections.abc import Callable

import numpy as np

from onnxq.decoding.step_graph import ANGLES, add_input, attention_nodes
from onnxq.graph import Model, Tensor, ops
from onnxq.graph.evaluator import CannotEvaluate
from onnxq.model.ports import Port
from onnxq.model.token_inputs import TABLE_PREFIX

Table = Callable[[int], np.ndarray]  # makes the table, given its length
Tables = dict[str, Table]  # by the name of the input that takes it


def tabulate_angles(step: Model, original: Model, positions: Port | None) -> Tables:
    """Give the attention of `step` new inputs for its angles. The caller feeds them the tables.

    They are worked out in `original`, of which `step` is a copy, as that keeps all of its nodes.
    """
    if positions is None or len(positions.shape) != 2:
        return {}
    source = next(tensor for tensor in original.graph.inputs if tensor.name == positions.name)
    position_wise = {tensor.name: tensor for tensor in _position_wise(original, source)}
    wanted = {tensor.name for node in attention_nodes(step) for tensor in node.inputs[ANGLES]}
    known = {
        name: table
        for name in wanted & position_wise.keys()
        if (table := _table(original, position_wise[name], source))
    }
    inputs: dict[str, Tensor] = {}
    for node in attention_nodes(step):
        names = [tensor.name for tensor in node.inputs[ANGLES]]
        if not all(name in known for name in names):
            continue
        for slot, name in enumerate(names, ANGLES.start):
            if name not in inputs:
                (row,) = known[name](1)
                inputs[name] = add_input(step, TABLE_PREFIX + name, row.dtype, (None, len(row)))
            node.inputs[slot] = inputs[name]
    return {tensor.name: known[name] for name, tensor in inputs.items()}


def _position_wise(model: Model, positions: Tensor) -> set[Tensor]:
    """The tensors whose values each come from one position and from constants."""
    found = {positions}
    for node in model.graph.nodes:
        fed = [t for t in node.inputs if t.name and not model.constants.is_constant(t)]
        if node.is_op("Unsqueeze", *ops.ELEMENTWISE) and fed and found.issuperset(fed):
            found.update(node.outputs)
    return found


def _table(model: Model, angles: Tensor, positions: Tensor) -> Table | None:
    """None unless the tensor has a row for each token."""

    def evaluated(length: int) -> np.ndarray:
        numbers = np.arange(length, dtype=positions.dtype)[None]
        return model.constants.value(angles, {positions: numbers})

    try:
        is_per_token = evaluated(2).shape[:-1] == (1, 2)
    except CannotEvaluate:
        return None
    return (lambda length: evaluated(length)[0]) if is_per_token else None
