"""Read the scaled dot-product attention (SDPA) itself, from the scores to the context."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from onnxq.analysis.attention.bias import HIDDEN
from onnxq.analysis.attention.layout_ops import is_view, number, scaling, value_readers
from onnxq.analysis.attention.records import Feed, NodeInput, ScoreTerm
from onnxq.analysis.attention.sinks import SinkColumn, constant_sinks, drops_column, joined_column
from onnxq.analysis.probes import Probe, Prober
from onnxq.analysis.symbolic.polynomials import Size, product
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor
from onnxq.graph.ops import MICROSOFT

# Lays out an operand or a result as [batch × heads, tokens, size].
HeadView = Callable[[np.ndarray, Probe], np.ndarray]

# For each op: the inputs, outputs and attributes that we know the meaning of. An attribute that is
# listed with a value must have that one.
_ANY = object()
_KNOWN: dict[tuple[str, str], tuple[set[int], dict[str, object]]] = {
    ("", "Attention"): (
        {0, 1, 2, 3, 4, 5},
        dict.fromkeys(("scale", "softcap", "is_causal", "q_num_heads", "kv_num_heads"), _ANY)
        | dict.fromkeys(("softmax_precision", "qk_matmul_output_mode"), _ANY)
        | {"left_window_size": -1, "right_window_size": -1},
    ),
    (MICROSOFT, "MultiHeadAttention"): (
        {0, 1, 2, 4, 5, 6, 7},
        dict.fromkeys(("scale", "num_heads", "unidirectional", "mask_filter_value"), _ANY),
    ),
    (MICROSOFT, "GroupQueryAttention"): (
        {0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11},
        dict.fromkeys(("scale", "softcap", "num_heads", "kv_num_heads", "local_window_size"), _ANY)
        | dict.fromkeys(("do_rotary", "rotary_interleaved", "smooth_softmax"), _ANY)
        | {"qk_output": 0, "causal": 1, "sliding_window_cache": 0},
    ),
}


@dataclass
class Sdpa:
    nodes: list[Node]  # from the scores to the context
    operands: list[NodeInput]  # the query, key and value, or the one tensor that holds all three
    views: list[HeadView]  # for the query, key, value and context
    scale: float
    scores: Tensor | None = None  # the queries times the keys, if that is spelled out
    softcap: float = 0.0
    # Each with the scores that it is broadcast against; None if those are [batch, heads, …].
    terms: list[tuple[ScoreTerm, Tensor | None]] = field(default_factory=list)
    causal: bool = False
    window: int = 0
    interleaved: bool = False
    sinks: np.ndarray | None = None
    sink_rows: tuple[Size, ...] | None = None  # the batch and heads of the scores that they join
    feeds: dict[str, Feed] = field(default_factory=dict)  # what the node has in the op's own form

    @property
    def context(self) -> Tensor:
        return self.nodes[-1].outputs[0]

    def slots(self, prober: Prober) -> Size:
        """How many keys a query is scored against, if there is no past."""
        if self.scores:
            return prober.symbolic.shape(self.scores)[-1]
        return prober.symbolic.shape(self.operands[1].tensor)[-2]


def read_sdpa(prober: Prober, node: Node, scores: Node | None) -> Sdpa:
    if scores is not None:
        return _spelled_out(prober, scores, node)
    if (node.domain, node.op) not in _KNOWN:
        raise Unproved(f"{node.op} of {node.domain} has no fused form")
    _check_known(node)
    if node.op == "GroupQueryAttention":
        return _grouped(prober, node)
    return _multi_head(prober, node) if node.domain else _standard(prober, node)


def _check_known(node: Node) -> None:
    inputs, attributes = _KNOWN[node.domain, node.op]
    for index, tensor in enumerate(node.inputs):
        if tensor.name and index not in inputs:
            raise Unproved(f"the fused op has nothing like its input {index}, '{tensor.name}'")
    for name, value in node.attrs.items():
        if attributes.get(name) not in (_ANY, value) or _is_special(node, name, value):
            raise Unproved(f"the fused op has nothing like its attribute {name} = {value}")
    if any(tensor.outputs or tensor.is_output for tensor in node.outputs[3:]):
        raise Unproved("its scores are read elsewhere")


def _is_special(node: Node, name: str, value: float) -> bool:
    """Whether an attribute that the fused op has too means something else at this value."""
    if name in ("scale", "softcap"):
        return value < 0
    if name == "smooth_softmax":  # head_sink implies it
        return value == 1 and not node.input(11)
    return (name, value) == ("local_window_size", 0)


def _view_of_node(heads: int) -> HeadView:
    def view(array: np.ndarray, _: Probe) -> np.ndarray:
        if array.ndim == 3:
            array = array.reshape(*array.shape[:2], heads, -1).swapaxes(1, 2)
        return array.reshape(-1, *array.shape[2:])

    return view


def _read_node(prober: Prober, node: Node, heads: int, kv_heads: int, **inputs: int) -> Sdpa:
    context = prober.pair[0].shape(node.outputs[0])
    size = context[-1] // (heads if len(context) == 3 else 1)
    return Sdpa(
        nodes=[node],
        operands=[NodeInput(node, index) for index in range(3) if node.input(index)],
        views=[*map(_view_of_node, (heads, kv_heads, kv_heads, heads))],
        scale=node.attrs.get("scale") or 1 / math.sqrt(size),
        softcap=node.attrs.get("softcap", 0.0),
        feeds={name: Feed(NodeInput(node, i)) for name, i in inputs.items() if node.input(i)},
    )


def _standard(prober: Prober, node: Node) -> Sdpa:
    heads = (node.attrs.get(name, 1) for name in ("q_num_heads", "kv_num_heads"))
    sdpa = _read_node(prober, node, *heads, past_key=4, past_value=5)
    sdpa.causal = bool(node.attrs.get("is_causal"))
    if mask := node.input(3):
        feed, dtype = Feed(NodeInput(node, 3)), prober.symbolic.dtype(mask)
        term = ScoreTerm(feed, "keep", -math.inf) if dtype == np.bool_ else ScoreTerm(feed, "add")
        sdpa.terms.append((term, None))
    return sdpa


def _multi_head(prober: Prober, node: Node) -> Sdpa:
    probe, heads = prober.pair[0], node.attrs["num_heads"]
    ranks = [len(probe.shape(tensor)) for tensor in node.inputs[:3] if tensor.name]
    has_cross_cache = ranks == [3, 4, 4] and not node.input(6)
    if ranks != [3, 3, 3] and not has_cross_cache:
        raise Unproved("its query, key and value are not each [batch, tokens, width]")
    sdpa = _read_node(prober, node, heads, heads, past_key=6, past_value=7)
    sdpa.causal = bool(node.attrs.get("unidirectional"))
    if padding := node.input(4):
        fill = node.attrs.get("mask_filter_value", -10000.0)
        if len(probe.shape(padding)) != 2 or fill > HIDDEN:
            raise Unproved("its padding mask does not hide slots by a 0 for each")
        sdpa.terms.append((ScoreTerm(Feed(NodeInput(node, 4)), "padding", fill), None))
    if node.input(5):
        sdpa.terms.append((ScoreTerm(Feed(NodeInput(node, 5)), "add"), None))
    return sdpa


def _grouped(prober: Prober, node: Node) -> Sdpa:
    attrs = node.attrs
    if not node.input(3):
        raise Unproved("it has lengths, but no cache")
    inputs = {"past_key": 3, "past_value": 4, "last": 5, "total": 6, "bias": 10}
    inputs |= {"cos": 7, "sin": 8} if attrs.get("do_rotary") else {}
    sdpa = _read_node(prober, node, attrs["num_heads"], attrs["kv_num_heads"], **inputs)
    sdpa.causal, sdpa.window = True, max(attrs.get("local_window_size", -1), 0)
    sdpa.interleaved = bool(attrs.get("do_rotary") and attrs.get("rotary_interleaved"))
    if sinks := node.input(11):
        sdpa.sinks = np.broadcast_to(constant_sinks(prober, sinks), attrs["num_heads"])
    return sdpa


def _spelled_out(prober: Prober, dot: Node, mix: Node) -> Sdpa:
    if not (dot.is_op("MatMul") and mix.is_op("MatMul")):
        other = mix if dot.is_op("MatMul") else dot
        raise Unproved(f"it multiplies with {other.op}")

    def view_like(result: Tensor, transposed: bool = False) -> HeadView:
        def view(array: np.ndarray, probe: Probe) -> np.ndarray:
            array = array.swapaxes(-1, -2) if transposed else array
            whole = np.broadcast_to(array, (*probe.shape(result)[:-2], *array.shape[-2:]))
            return whole.reshape(-1, *array.shape[-2:])

        return view

    scores, context = dot.outputs[0], mix.outputs[0]
    operands = [NodeInput(dot, 0), NodeInput(dot, 1), NodeInput(mix, 1)]
    views = [view_like(scores), view_like(scores, True), *[view_like(context)] * 2]
    sdpa = Sdpa([dot], operands, views, scale=1.0, scores=scores)
    weights = _Scores(prober, sdpa).follow(scores, mix)
    if weights is not mix.inputs[0] or not _same_matrices(prober, scores, context, 1):
        raise Unproved("its weights do not multiply the values from the left, head by head")
    sdpa.nodes.append(mix)
    return sdpa


def _same_matrices(prober: Prober, first: Tensor, second: Tensor, axes: int = 2) -> bool:
    """Whether two tensors are as many matrices, which agree in their rows, or in both axes."""
    one, other = prober.symbolic.shape(first), prober.symbolic.shape(second)
    return product(one[:-2]) == product(other[:-2]) and one[-2:][:axes] == other[-2:][:axes]


class _Scores:
    """Follows the scores forwards, and notes in the Sdpa what is done to them."""

    def __init__(self, prober: Prober, sdpa: Sdpa) -> None:
        self.prober, self.sdpa = prober, sdpa
        self.is_normalized = False
        # After sinks have joined them, or their maximum is taken off, only the Softmax may follow.
        self.are_final = False
        self.column: SinkColumn | None = None  # until it is cut off again

    def follow(self, tensor: Tensor, mix: Node) -> Tensor:
        """Returns the weights."""
        while True:
            if tensor.is_output or tensor in self.prober.changed:
                raise Unproved(f"'{tensor.name}' inside it is rounded, or is an output")
            readers = value_readers(tensor)
            if readers == [mix] and self.is_normalized and not self.column:
                return tensor
            column = self.column
            find_pair = self._nan_to_zero if self.is_normalized else self._less_maximum
            if pair := find_pair(tensor, readers):
                readers = pair
            elif len(readers) != 1:
                raise Unproved("its scores are read elsewhere")
            elif not self._take(readers[0], tensor):
                raise Unproved(f"the fused op has nothing like its {readers[0].op} node")
            self.sdpa.nodes += readers
            result = readers[-1].outputs[0]
            axes = 2 if self.column is column else 1  # the sinks' column may come or go
            if not _same_matrices(self.prober, tensor, result, axes):
                raise Unproved("its scores may change their shape")
            tensor = result

    def _nan_to_zero(self, tensor: Tensor, readers: list[Node]) -> list[Node] | None:
        """Where(IsNaN(x), 0, x), for a query that sees nothing. The op gives zeros there too."""
        pair = sorted(readers, key=lambda node: node.op)
        if [node.op for node in pair] != ["IsNaN", "Where"]:
            return None
        condition, replacement, kept = pair[1].inputs
        is_exact = condition is pair[0].outputs[0] and kept is tensor
        return pair if is_exact and number(self.prober, replacement) == 0 else None

    def _less_maximum(self, tensor: Tensor, readers: list[Node]) -> list[Node] | None:
        """x - ReduceMax(x) along the keys, which a Softmax does not notice."""
        pair = sorted(readers, key=lambda node: node.op)
        if [node.key for node in pair] != [("", "ReduceMax"), ("", "Sub")]:
            return None
        reduction, largest = pair[0], pair[0].outputs[0]
        given = reduction.input(1)
        axes = self.prober.symbolic.constant(given) if given else reduction.attrs.get("axes")
        last_axis = len(self.prober.pair[0].shape(tensor)) - 1
        is_of_rows = axes is not None and list(axes) in ([-1], [last_axis])
        if not is_of_rows or not reduction.attrs.get("keepdims", 1):
            return None
        if list(pair[1].inputs) != [tensor, largest] or largest in self.prober.changed:
            return None
        self.are_final = True
        return pair

    def _take(self, node: Node, tensor: Tensor) -> bool:
        prober, sdpa = self.prober, self.sdpa
        if is_view(prober, node) or (node.is_op("Dropout") and self._is_idle_dropout(node)):
            return True
        if node.domain or node.inputs.count(tensor) != 1:
            return False
        if self.is_normalized:
            if not (self.column and node.op == "Slice" and drops_column(prober, node, self.column)):
                return False
            self.column = None
            return True
        if self.are_final and node.op != "Softmax":
            return False
        if scaled := scaling(prober, node):
            self._scale(scaled[1])
            return True
        position = node.inputs.index(tensor)
        if node.op == "Tanh" and not sdpa.softcap and not sdpa.terms:
            sdpa.softcap = 1.0
        elif node.op == "Add":
            sdpa.terms.append((ScoreTerm(Feed(NodeInput(node, 1 - position)), "add"), tensor))
        elif node.op == "Where" and position and (fill := self._fill(node.inputs[3 - position])):
            use: Literal["keep", "hide"] = "keep" if position == 1 else "hide"
            sdpa.terms.append((ScoreTerm(Feed(NodeInput(node, 0)), use, fill), tensor))
        elif node.op == "Max" and len(node.inputs) == 2:  # a floor, which keeps the scores finite
            floor = NodeInput(node, 1 - position)
            if not (fill := self._fill(floor.tensor)):
                return False
            sdpa.terms.append((ScoreTerm(Feed(floor), "floor", fill), tensor))
        elif node.op == "Concat":
            self.column, self.are_final = joined_column(prober, node, tensor), True
            sdpa.sinks, sdpa.sink_rows = self.column.sinks, self.column.scores_shape[:2]
        elif node.op == "Softmax":
            rank = len(prober.pair[0].shape(tensor))
            axis = node.attrs.get("axis", -1 if prober.model.opset >= 13 else 1)
            self.is_normalized = axis in (-1, rank - 1)
            return self.is_normalized
        else:
            return False
        return True

    def _scale(self, factor: float) -> None:
        """cap × tanh(x / cap), multiplied, is the same with the cap and x both multiplied."""
        sdpa = self.sdpa
        sdpa.scale, sdpa.softcap = sdpa.scale * factor, sdpa.softcap * factor
        sdpa.terms = [(t._replace(factor=t.factor * factor), scores) for t, scores in sdpa.terms]

    def _fill(self, tensor: Tensor) -> float | None:
        """A constant that is low enough to hide a score."""
        value = self.prober.symbolic.constant(tensor)
        is_hiding = value is not None and value.size == 1 and value.item() <= HIDDEN
        return float(value.item()) if value is not None and is_hiding else None

    def _is_idle_dropout(self, node: Node) -> bool:
        training = node.input(2)
        return training is None or number(self.prober, training) == 0
