"""Tell which runs a graph treats alike, so that a text is cut only where that changes nothing.

A run reads the tokens from `start` to `end`. Its behaviour is the values that the graph then gives
to the lengths that act on tokens (length_values.py). transformers reads a prompt in one run, so
every chunk of a prompt, and every token that is reused, must have the behaviour of that run.
"""

from collections.abc import Hashable, Iterable
from functools import lru_cache

import numpy as np

from onnxq.decoding.length_values import COMPARISONS, LengthValues, find_length_values
from onnxq.graph import Model, Node, Tensor, infer_types, ops
from onnxq.graph.constants import ancestors
from onnxq.graph.evaluator import CannotEvaluate
from onnxq.graph.ir import producer
from onnxq.model.config_files import read_config
from onnxq.model.token_inputs import TokenInputs

_STRIDE = 64
# With one of these, a value can change at some length and come back at a later one.
_NOT_MONOTONE = ("Abs", "Cos", "Equal", "Gather", "Mod", "Sin")
# With only these, a value that is the same in runs far apart depends on no length.
_PLAIN = ops.VIEWS | ops.CASTS | {"Add", "Div", "Mul", "Pow", "Reciprocal", "Sqrt", "Sub"}
_FAR_APART = ((0, 2), (2, 3), (1000, 1 << 20))


class Lengths:
    """For a graph that cannot be seen or evaluated: no two runs are alike."""

    rereads = False  # whether a reply that passes a switch is read again from its first token

    def behaviour(self, start: int, end: int) -> Hashable:
        return start, end

    def cuts(self, start: int, end: int, candidates: Iterable[int]) -> list[int]:
        """Those of the cuts between which chunks read these tokens as one run would."""
        wanted, cuts = self.behaviour(start, end), []
        for cut in candidates:
            if self.behaviour(start, cut) == wanted == self.behaviour(cut, end):
                cuts.append(cut)
                start = cut
        return cuts

    def must_reread(self, held: int, total: int) -> bool:
        """Whether a text passes a switch as it grows. What changes with each token is no switch."""
        if not self.rereads or not held:
            return False
        grown = self.behaviour(0, total)
        return self.behaviour(0, held) != grown == self.behaviour(0, total + 1)


class _GraphLengths(Lengths):
    def __init__(self, model: Model, inputs: TokenInputs, found: LengthValues) -> None:
        self._model, self._inputs, self._found = model, inputs, found
        self._evaluated = lru_cache(64)(self._evaluate)
        # The shapes of the tensors that cannot be computed without the tokens.
        readers = (node for node in model.nodes() if node.is_op(*ops.SHAPE_READERS))
        self._other_shapes = {node.outputs[0] for node in readers if node.inputs[0] not in found}
        behind = {node for tensor in found.acting for node in self._nodes_behind(tensor)}
        self._shape_readers = [node for node in behind if node.outputs[0] in self._other_shapes]
        if self._shape_readers:
            infer_types(model)
        self.watched = [tensor for tensor in found.acting if not self._is_constant(tensor)]
        nodes = {node for tensor in self.watched for node in self._nodes_behind(tensor)}
        nonlinear = [node for node in nodes if node.outputs[0] in found.nonlinear]
        self._is_monotone = not any(node.is_op(*_NOT_MONOTONE) for node in nonlinear)
        self.watched += [node.outputs[0] for node in nonlinear if node.op in COMPARISONS]

    def behaviour(self, start: int, end: int) -> Hashable:
        # What is the same at both ends of a stride holds between them, which saves work a token.
        new, low = end - start, end - end % _STRIDE
        if self._is_monotone and low > (new if start else 0):
            ends = (low, low + _STRIDE)
            first, last = (self._evaluated(at - new if start else 0, at) for at in ends)
            if first == last:
                return first
        return self._evaluated(start, end)

    def _evaluate(self, start: int, end: int) -> Hashable:
        return tuple(self._value(tensor, start, end) for tensor in self.watched)

    def _value(self, tensor: Tensor, start: int, end: int) -> Hashable:
        ids, mask = np.zeros((1, end - start), np.int64), np.ones((1, end), np.int64)
        feeds = self._inputs.step_feeds(ids, mask)
        given = {t: feeds[t.name] for t in self._model.graph.inputs if t.name in feeds}
        sizes = self._named_sizes(feeds, start, end)
        for node in self._shape_readers:
            given[node.outputs[0]] = _shape_value(node, sizes, end - start)
        try:
            return self._model.constants.value(tensor, given).tobytes()
        except CannotEvaluate:
            return start, end

    def _named_sizes(self, feeds: dict[str, np.ndarray], start: int, end: int) -> dict:
        """The shapes of the graph's ports, by tensor, and the sizes of their axes, by name."""
        shapes = {name: list(array.shape) for name, array in feeds.items()}
        for state in self._inputs.state:
            shapes |= {state.past.name: state.shape(1, start), state.present: state.shape(1, end)}
        sizes: dict = {}
        for tensor in (*self._model.graph.outputs, *self._model.graph.inputs):
            if tensor.name in shapes:
                sizes[tensor] = shapes[tensor.name]
                named = zip(tensor.shape or (), shapes[tensor.name], strict=False)
                sizes |= {axis: size for axis, size in named if isinstance(axis, str)}
        return sizes

    def _is_constant(self, tensor: Tensor) -> bool:
        """As 1 / sqrt(head size) is, which exporters work out from the query's shape."""
        nodes = (n for n in self._nodes_behind(tensor) if n.outputs[0] in self._found.nonlinear)
        if not all(node.op in _PLAIN for node in nodes):
            return False
        return len({self._value(tensor, *run) for run in _FAR_APART}) == 1

    def _nodes_behind(self, tensor: Tensor) -> list[Node]:
        tensors = ancestors(tensor, self._other_shapes)
        return [node for each in tensors if (node := producer(each))]


def _shape_value(node: Node, sizes: dict, new: int) -> np.ndarray:
    """An axis that the graph does not name is taken to count the new tokens.

    That puts a switch at the right length, as in a whole run they are all the tokens. The first
    axis is the batch, though, and the last of three or more is a width.
    """
    (tensor,) = node.inputs
    declared = (None,) * 4 if tensor.shape is None else tensor.shape
    guesses = [1, *[new] * (len(declared) - 2), 1 if len(declared) > 2 else new]
    shape = sizes.get(tensor) or [
        axis if isinstance(axis, int) and axis > 0 else sizes.get(axis, guess)
        for axis, guess in zip(declared, guesses[-len(declared) :], strict=False)
    ]
    if node.is_op("Size"):
        return np.array(np.prod(shape), np.int64)
    return np.array(shape[node.attrs.get("start", 0) : node.attrs.get("end")], np.int64)


def read_lengths(model: Model, inputs: TokenInputs) -> Lengths | None:
    """None if the graph treats every run alike."""
    found = find_length_values(model, inputs)
    lengths = _GraphLengths(model, inputs, found)
    if not lengths.watched:
        return None
    # In transformers only Phi reads its text again at a switch; the others keep their cached keys.
    # A model from elsewhere gets what its graph gives in one run.
    config = read_config(model.path, "config.json") if model.path else {}
    is_phi = str(config.get("model_type")).startswith("phi")
    lengths.rereads = is_phi or "transformers_version" not in config
    return lengths
