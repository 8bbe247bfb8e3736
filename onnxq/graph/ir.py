"""onnx-graphsurgeon's graph types, each with a link to the proto that it came from.

Export copies whatever a pass did not touch from that proto, which makes the round trip lossless.
Nodes and tensors compare by identity, because names may be empty or repeat across subgraphs.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import numpy_helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from onnxq.errors import InputError
from onnxq.graph import storage

Shape = tuple[int | str | None, ...]


class _ByIdentity:
    __eq__ = object.__eq__
    __hash__ = object.__hash__


class Variable(_ByIdentity, gs.Variable):
    """A graph input or a node's output. `dtype` and `shape` are None until they are known."""

    is_output = False  # of any graph, the main one or a subgraph
    declare = False  # write a value_info entry even though the source had none


class _StoredValues(LazyValues):
    def __init__(self, tensor: onnx.TensorProto) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.dims)
        self.dtype = storage.numpy_type(tensor.data_type)


class Constant(_ByIdentity, gs.Constant):
    """An initializer. Its values are read on each use and never kept."""

    is_output = False
    overridable = False  # also a graph input, so a caller may feed another value

    def __init__(self, proto: onnx.TensorProto) -> None:
        super().__init__(proto.name, _StoredValues(proto))
        self.proto = proto

    @property
    def values(self) -> np.ndarray:
        return storage.read(self.proto)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Tensor = Variable | Constant


class Node(_ByIdentity, gs.Node):
    """`attrs` holds numbers, strings, lists of them, Graphs, and protos for the other kinds.

    A node with a `source` is exported with that proto's attributes: replace it to change them.
    """

    def __init__(
        self,
        graph: Graph,
        op: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *,
        name: str = "",
        domain: str = "",
        attrs: dict[str, Any] | None = None,
        source: onnx.NodeProto | None = None,
    ) -> None:
        super().__init__(op, name, attrs or {}, list(inputs), list(outputs), domain)
        self.graph = graph
        self.source = source
        self.overload = source.overload if source else ""
        self.doc_string = source.doc_string if source else ""
        self.metadata = (
            {entry.key: entry.value for entry in source.metadata_props} if source else {}
        )

    @property
    def key(self) -> tuple[str, str]:
        return self.domain, self.op

    def is_op(self, *names: str, domain: str = "") -> bool:
        return self.op in names and self.domain == domain

    def input(self, index: int) -> Tensor | None:
        """An input, or None if it is optional and absent."""
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def bodies(self) -> list[Graph]:
        """The subgraphs directly in this node's attributes."""
        found = []
        for value in self.attrs.values():
            if isinstance(value, Graph):
                found.append(value)
            elif isinstance(value, list) and value and isinstance(value[0], Graph):
                found.extend(value)
        return found

    def reads(self) -> Iterator[Tensor]:
        """Every tensor that the node needs, including those that its subgraphs capture."""
        yield from self.inputs
        for body in self.bodies():
            yield from body.outputs
            for node in body.nodes:
                yield from node.reads()

    def detach(self) -> None:
        """Take the node out. The next `toposort` or `cleanup` drops it from the list."""
        self.inputs.clear()
        self.outputs.clear()
        self.op = ""

    def __repr__(self) -> str:
        return f"{self.op} {self.name!r}"


class Graph(_ByIdentity, gs.Graph):
    """graphsurgeon's `layer`, `cleanup` and `toposort` work here, through these overrides.

    Its own find tensors by name, which subgraphs may repeat, take time quadratic in the count of
    nodes or recurse on their depth, and know nothing of `initializers`.
    """

    nodes: list[Node]

    def __init__(self, source: onnx.GraphProto, parent: Graph | None) -> None:
        super().__init__(name=source.name)
        self.source = source
        self.parent = parent
        self.initializers: dict[Constant, None] = {}  # an ordered set
        self._suffixes: dict[str, int] = {}

    def walk(self) -> Iterator[Node]:
        """The nodes in order, each followed by those of its subgraphs."""
        for node in self.nodes:
            if node.op:
                yield node
                for body in node.bodies():
                    yield from body.walk()

    def graphs(self) -> Iterator[Graph]:
        """This graph and all that it holds."""
        yield self
        for node in self.walk():
            yield from node.bodies()

    def fresh_name(self, wanted: str) -> str:
        """A name that no tensor or node has, in any scope."""
        if self.parent is not None:
            return self.parent.fresh_name(wanted)
        name = wanted
        while name in self._names:
            self._suffixes[wanted] = self._suffixes.get(wanted, 1) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._names.add(name)
        return name

    @cached_property
    def _names(self) -> set[str]:
        names: set[str] = set()
        for graph in self.graphs():
            names.update(tensor.name for tensor in (*graph.inputs, *graph.initializers))
            names.update(sparse.values.name for sparse in graph.source.sparse_initializer)
            names.update(info.name for info in graph.source.value_info)
            for node in graph.nodes:
                names.add(node.name)
                names.update(tensor.name for tensor in node.outputs)
        return names

    def add_constant(self, proto: onnx.TensorProto) -> Constant:
        constant = Constant(proto)
        self.initializers[constant] = None
        return constant

    def layer(
        self, inputs: Sequence[Any] = (), outputs: Sequence[Any] = (), *, op: str, **options: Any
    ) -> list[Variable]:
        """Add a node and return its outputs.

        A string stands for a new tensor named after it, and numbers for a new initializer.
        """

        def tensor(given: Any) -> Tensor:
            if isinstance(given, Tensor):
                return given
            if isinstance(given, str):
                return Variable(self.fresh_name(given))
            name = self.fresh_name("constant")
            return self.add_constant(numpy_helper.from_array(as_array(given), name))

        node = Node(self, op, [*map(tensor, inputs)], [*map(tensor, outputs)], **options)
        self.nodes.append(node)
        return node.outputs

    def unread(self) -> set[Node | Constant]:
        """The nodes and initializers that nothing reads, here and in subgraphs."""
        items: list[Node | Constant] = []
        for graph in self.graphs():
            items += [*graph.nodes, *graph.initializers]
        return {item for item in items if _is_unread(item)}

    def cleanup(self, keep: Container[Node | Constant] = ()) -> Graph:
        """Remove the nodes and initializers that nothing reads, but for those in `keep`."""
        pending = list(self.walk())
        while pending:
            node = pending.pop()
            if node.op and node not in keep and _is_unread(node):
                inside = [inner for body in node.bodies() for inner in body.walk()]
                pending.extend(filter(None, map(producer, node.reads())))
                for unread in (node, *inside):
                    unread.detach()
        for graph in self.graphs():
            graph.nodes = [node for node in graph.nodes if node.op]
            graph.initializers = {
                c: None for c in graph.initializers if c in keep or not _is_unread(c)
            }
        return self

    def toposort(self, recurse_subgraphs: bool = True) -> Graph:
        """Order the nodes, moving as few as possible, and drop detached ones."""
        for graph in list(self.graphs()) if recurse_subgraphs else [self]:
            graph.nodes = graph._in_order()
        return self

    def _in_order(self) -> list[Node]:
        ordered: list[Node] = []
        finished: dict[Node, bool] = {}
        for start in self.nodes:
            if not start.op or start in finished:
                continue
            finished[start] = False
            stack = [(start, start.reads())]
            while stack:
                node, pending = stack[-1]
                for tensor in pending:
                    before = producer(tensor)
                    if before is None or before.graph is not self or finished.get(before):
                        continue
                    if before in finished:
                        raise InputError(f"the graph has a cycle through tensor '{tensor.name}'")
                    finished[before] = False
                    stack.append((before, before.reads()))
                    break
                else:
                    finished[node] = True
                    ordered.append(node)
                    stack.pop()
        return ordered


def _is_unread(item: Node | Constant) -> bool:
    if isinstance(item, Constant):
        return not (item.outputs or item.is_output or item.overridable)
    return not any(tensor.outputs or tensor.is_output for tensor in item.outputs)


def as_array(values: np.ndarray | float | Sequence[float]) -> np.ndarray:
    """Python's numbers are float32 or int64, as in graphsurgeon."""
    if isinstance(values, np.ndarray):
        return values
    is_float = any(isinstance(value, float) for value in np.ravel(values).tolist())
    return np.array(values, np.float32 if is_float else np.int64)


def producer(tensor: Tensor) -> Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def only_reader(tensor: Tensor) -> Node | None:
    """The node that reads a tensor, if nothing else does and no graph returns it."""
    return tensor.outputs[0] if len(tensor.outputs) == 1 and not tensor.is_output else None


def other_input(node: Node, tensor: Tensor) -> Tensor:
    """Of a node's first two inputs, the one that is not this tensor, unless both are."""
    first, second = node.inputs[:2]
    return second if first is tensor else first


def set_type(tensor: Variable, type_proto: onnx.TypeProto) -> None:
    """Take what a declaration knows of a tensor's element type and shape."""
    declared = type_proto.tensor_type
    if declared.elem_type:
        tensor.dtype = storage.numpy_type(declared.elem_type)
    if declared.HasField("shape"):
        tensor.shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
            for dim in declared.shape.dim
        )
