"""Turn RoPE's cosines and sines into tables that grow with the cache.

An export works them out from the positions at each step. That is half a dozen small kernels on a
GPU, and ONNX Runtime's CUDA provider lacks some of them at some opsets. Where they depend on each
position alone, NumPy can work them out once for every slot.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from onnxq.decoding.step_graph import ANGLES, attention_nodes
from onnxq.graph import storage
from onnxq.model.ports import Port
from onnxq.model.token_inputs import TABLE_PREFIX

Formula = Callable[[np.ndarray], np.ndarray]  # a tensor's value, given the positions
Tables = dict[str, Callable[[int], np.ndarray]]  # each table, given its length

_POSITION_WISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Cos": np.cos,
    "Mul": np.multiply,
    "Sin": np.sin,
    "Unsqueeze": lambda array, axes: np.expand_dims(array, tuple(np.ravel(axes))),
    "Cast": lambda array, to: array.astype(helper.tensor_dtype_to_np_dtype(to)),
}


def tabulate_angles(graph: onnx.GraphProto, positions: Port | None) -> Tables:
    """Give attention new inputs in place of its angles. The caller feeds them what is returned."""
    formulas = _formulas(graph, positions) if positions else {}
    tables: Tables = {}
    for node in attention_nodes(graph):
        names = node.input[ANGLES]
        if not names or not all(
            name in formulas and _is_per_token(formulas[name]) for name in names
        ):
            continue
        node.input[ANGLES] = [TABLE_PREFIX + name for name in names]
        tables |= {TABLE_PREFIX + name: _table(formulas[name]) for name in names}
    for name, table in tables.items():
        element = helper.np_dtype_to_tensor_dtype(table(1).dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, [None, table(1).shape[1]]))
    return tables


def _table(formula: Formula) -> Callable[[int], np.ndarray]:
    return lambda length: formula(np.arange(length)[None])[0]


def _is_per_token(formula: Formula) -> bool:
    return formula(np.arange(2)[None]).shape[:-1] == (1, 2)


def _formulas(graph: onnx.GraphProto, positions: Port) -> dict[str, Formula]:
    """For each tensor that the ops above make from the positions and constants."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    formulas: dict[str, Formula] = {}
    if len(positions.shape) == 2:
        formulas[positions.name] = lambda numbers: numbers.astype(positions.dtype)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        is_known = node.op_type in _POSITION_WISE and node.domain in ("", "ai.onnx")
        fed = [name in formulas for name in node.input if name not in constants]
        if is_known and fed and all(fed):
            operands = [formulas.get(name) or _fixed(constants[name]) for name in node.input]
            formulas[node.output[0]] = _applied(node, operands)
    return formulas


def _fixed(tensor: onnx.TensorProto) -> Formula:
    value = storage.read(tensor)
    return lambda _: value


def _applied(node: onnx.NodeProto, operands: list[Formula]) -> Formula:
    function = _POSITION_WISE[node.op_type]
    named = {
        a.name: helper.get_attribute_value(a) for a in node.attribute if a.name in ("to", "axes")
    }
    return lambda numbers: function(*(operand(numbers) for operand in operands), **named)
