"""The names, types and shapes of a model's inputs and outputs."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxq.graph import Model, to_proto
from onnxq.graph.serialize import value_info


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size, or a name or None when it is free."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...]

    def size(self, axis: int) -> int | None:
        """The fixed size of an axis, if it has one."""
        size = self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else None
        return size if isinstance(size, int) else None


Ports = dict[str, Port]


def ports_of(model: Any) -> tuple[Ports, Ports]:
    """The required inputs and the outputs of a GraphProto or a session."""
    if isinstance(model, onnx.GraphProto):
        weights = {tensor.name for tensor in model.initializer}
        inputs = [graph_port(value) for value in model.input if value.name not in weights]
        outputs = [graph_port(value) for value in model.output]
    else:
        inputs = [_session_port(value) for value in model.get_inputs()]
        outputs = [_session_port(value) for value in model.get_outputs()]
    return {port.name: port for port in inputs}, {port.name: port for port in outputs}


def graph_port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    shape = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    return Port(value.name, _dtype(tensor.elem_type), tuple(shape))


def _session_port(value: Any) -> Port:
    element = getattr(TensorProto, value.type.removeprefix("tensor(").rstrip(")").upper(), 0)
    shape = (None if isinstance(size, int) and size <= 0 else size for size in value.shape)
    return Port(value.name, _dtype(element), tuple(shape))


def _dtype(element: int) -> np.dtype:
    """Sequences and maps have no element type; they count as objects."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(element) if element else object)


def keep_outputs(model: Model, names: Collection[str]) -> None:
    """Remove the other outputs, and each node, weight and input that only they need."""
    graph = model.graph
    for tensor in graph.outputs:
        tensor.is_output = tensor.name in names
    graph.outputs = [tensor for tensor in graph.outputs if tensor.is_output]
    graph.cleanup()
    graph.inputs = [tensor for tensor in graph.inputs if tensor.outputs or tensor.is_output]


def proto_with_ports(model: Model) -> onnx.ModelProto:
    """`to_proto` for a graph whose ports were edited. One with `declare` set is declared anew."""
    graph, old = model.graph, model.graph.source
    produced = {t.name: t for node in graph.nodes for t in node.outputs}
    anew = {
        name: tensor
        for name, tensor in (produced | {t.name: t for t in graph.inputs}).items()
        if getattr(tensor, "declare", False)
    }
    declared = {info.name: info for info in (*old.input, *old.output)}
    declared |= {name: value_info(tensor) for name, tensor in anew.items()}
    held = produced.keys() | {constant.name for constant in graph.initializers}
    graph.source = onnx.GraphProto(
        input=[declared[tensor.name] for tensor in graph.inputs],
        output=[declared[tensor.name] for tensor in graph.outputs],
        value_info=[v for v in old.value_info if v.name in held and v.name not in anew],
        sparse_initializer=old.sparse_initializer,
        name=old.name if isinstance(old.name, str) else "graph",  # bytes, if it is not UTF-8
    )
    return to_proto(model)
