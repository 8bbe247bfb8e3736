"""Change one constant, op or reader of a graph, so that a pattern in it is only nearly there.

A mutant may be invalid, or fail on some inputs. Callers skip whatever the float graph cannot run.
"""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxq.graph import storage

WEIGHT_ELEMENTS = 1024  # larger constants are never changed, so that they stay on their grid
FAR_LIMITS = (8.0, 150.0, 2e4, 3e5)  # values at which an inserted op starts to bite
LONG_LENGTHS = (9, 40, 130)  # lengths at which an inserted cut starts to bite
_FAMILIES = (
    ("Add", "Sub", "Mul", "Div", "Min", "Max"),
    ("Sigmoid", "Tanh", "Erf", "Relu", "Softsign", "HardSigmoid", "Neg", "Abs", "Identity"),
    ("Sqrt", "Reciprocal", "Abs", "Identity"),
    ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"),
    ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
    ("And", "Or", "Xor"),
    ("Sin", "Cos"),
    ("Softmax", "LogSoftmax"),
)
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def mutate(model, rng):
    """A copy of a model with one change, and a few words on what that is."""
    for _ in range(100):
        mutant = Mutant(model, rng)
        if description := mutant.pick(mutant.changes)():
            return mutant.model, description
    raise AssertionError("nothing in this graph can be changed")


def lengths_around(model, most=300):
    """The lengths on both sides of each whole number that the graph holds."""
    numbers = {1, 2}
    for tensor, _ in storage.stored_tensors(model):
        if math.prod(tensor.dims) <= 8 and tensor.data_type != TensorProto.BOOL:
            values = np.abs(numpy_helper.to_array(tensor).astype(np.float64)).ravel()
            numbers.update(int(value) for value in values if value < most and value % 1 == 0)
    return sorted({max(number + step, 0) for number in numbers for step in (-1, 0, 1)})


class Mutant:
    """Each change returns its description, or None if the node that it drew does not suit it."""

    def __init__(self, model, rng):
        self.rng, self.model = rng, onnx.ModelProto()
        self.model.CopyFrom(model)
        graphs = list(_graphs(self.model.graph))
        self.stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        inferred = _graphs(onnx.shape_inference.infer_shapes(model).graph)
        self.types = {
            info.name: info.type.tensor_type.elem_type
            for graph in inferred
            for info in (*graph.input, *graph.value_info, *graph.output)
        }
        self.graph, self.place = self.pick([(g, i) for g in graphs for i in range(len(g.node))])
        self.node = self.graph.node[self.place]
        self.changes = [self.change_constant, self.change_attribute, self.change_op, self.rewire]
        self.changes += [self.insert_op, self.insert_op, self.add_reader, self.swap_operands]
        self._added = 0

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def change_constant(self):
        slots = [slot for slot, name in enumerate(self.node.input) if name in self.stored]
        if not slots:
            return None
        slot = self.pick(slots)
        values = numpy_helper.to_array(self.stored[self.node.input[slot]]).copy()
        if not 0 < values.size < WEIGHT_ELEMENTS:
            return None
        where = self.pick([..., np.unravel_index(self.rng.integers(values.size), values.shape)])
        if self.rng.random() < 0.3:
            values = values.reshape((1,) * self.rng.integers(1, 5) + values.shape)
        elif values.dtype == bool:
            values[where] = ~values[where]
        elif values.dtype.kind in "iu":
            values[where] += self.pick([-1, 1, 2, 60])
        else:
            with np.errstate(over="ignore"):
                values[where] *= self.pick([1.02, 0.5, 2, -1, 0, 1e-4, 1e3])
        self.node.input[slot] = self._constant(values)
        return f"input {slot} of {self._label()} is {values.ravel()[:4]}, shaped {values.shape}"

    def change_attribute(self):
        if not self.node.attribute:
            return None
        attribute = self.pick(self.node.attribute)
        if attribute.type == attribute.FLOAT:
            attribute.f *= self.pick([1.05, -1, 0, 1 / 64, 1e3])
        elif attribute.type == attribute.INT and attribute.name != "to":
            attribute.i += self.pick([-1, 1])
        elif attribute.ints:
            attribute.ints[self.rng.integers(len(attribute.ints))] += self.pick([-1, 1])
        else:
            return None
        return f"{attribute.name} of {self._label()} is {helper.get_attribute_value(attribute)}"

    def change_op(self):
        old = self.node.op_type
        others = [op for family in _FAMILIES if old in family for op in family if op != old]
        if not others:
            return None
        self.node.op_type = self.pick(others)
        return f"{self._label()} was {old}"

    def swap_operands(self):
        if len(self.node.input) != 2 or self.node.op_type == "MatMul":
            return None
        self.node.input.reverse()
        return f"the operands of {self._label()} are swapped"

    def rewire(self):
        """Read another tensor of the same type."""
        slot = self._pick_computed_input()
        if slot is None:
            return None
        old = self.node.input[slot]
        earlier = [name for node in self.graph.node[: self.place] for name in node.output]
        earlier = [name for name in earlier[-8:] if self.types.get(name) == self.types[old]]
        if not set(earlier) - {old}:
            return None
        self.node.input[slot] = self.pick([name for name in earlier if name != old])
        return f"{self._label()} reads {self.node.input[slot]} in place of {old}"

    def insert_op(self):
        """Put something before the node that changes nothing while values or lengths are small."""
        slot = self._pick_computed_input()
        if slot is None:
            return None
        x = self.node.input[slot]
        element = self.types[x]
        if element not in (*_FLOATS, TensorProto.INT64):
            return None
        dtype = helper.tensor_dtype_to_np_dtype(element)
        limits = FAR_LIMITS if element in _FLOATS else LONG_LENGTHS
        limit = min(self.pick(limits), 6e4 if dtype == np.float16 else np.inf)
        high, low, zero = (np.array(value, dtype) for value in (limit, -limit, 0))
        whole = np.array(1.5 * 2 ** (10 if dtype == np.float16 else 23)).astype(dtype)
        cut = [np.array([n]) for n in (0, self.pick(LONG_LENGTHS), self.pick([0, 1, 2, -2, -1]))]
        narrow = self.pick([TensorProto.FLOAT16, TensorProto.INT32, TensorProto.BFLOAT16])
        op = self._insert
        insertions = {
            f"Min {limit}": lambda: op("Min", x, high),
            f"Max {-limit}": lambda: op("Max", x, low),
            f"Clip {limit}": lambda: op("Clip", x, low, high),
            f"Where over {limit}": lambda: op("Where", op("Greater", x, high), zero, x),
            "a rounding by addition": lambda: op("Add", op("Add", x, whole), -whole),
            f"a Cast through {narrow}": lambda: op("Cast", op("Cast", x, to=narrow), to=element),
            f"a cut to {cut[1]} on axis {cut[2]}": lambda: op("Slice", x, *cut),
            "a new axis": lambda: op("Mul", x, np.ones((1,) * 5, dtype)),
            "an Identity": lambda: op("Identity", x),
        }
        name, label = self.pick(list(insertions)), self._label()
        self.node.input[slot] = insertions[name]()
        return f"{name} before input {slot} of {label}"

    def add_reader(self):
        """Return a tensor from the model, or something that is computed from it."""
        slot = self._pick_computed_input()
        if slot is None or self.graph is not self.model.graph:
            return None
        name = result = self.node.input[slot]
        element, reader = self.types[name], self.pick([None, "Identity", "Shape"])
        if reader:
            result = self._insert(reader, name)
            element = TensorProto.INT64 if reader == "Shape" else element
        elif any(port.name == name for port in (*self.graph.input, *self.graph.output)):
            return None
        self.graph.output.append(helper.make_tensor_value_info(result, element, None))
        return f"{reader or 'the caller'} also reads {name}"

    def _pick_computed_input(self):
        slots = [i for i, name in enumerate(self.node.input) if self.types.get(name)]
        slots = [i for i in slots if self.node.input[i] not in self.stored]
        return self.pick(slots) if slots else None

    def _label(self):
        return f"{self.node.op_type} '{self.node.output[0]}'"

    def _fresh_name(self):
        self._added += 1
        return f"mutant{self._added}"

    def _constant(self, values):
        self.graph.initializer.append(numpy_helper.from_array(values, self._fresh_name()))
        return self.graph.initializer[-1].name

    def _insert(self, op, *inputs, **attributes):
        """Add a node just before the chosen one."""
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        node = helper.make_node(op, names, [self._fresh_name()], **attributes)
        self.graph.node.insert(self.place, node)
        self.place += 1
        return node.output[0]


def _graphs(graph):
    yield graph
    for node in graph.node:
        for body in storage.subgraphs(node):
            yield from _graphs(body)
