"""Passes that fit a copy of a decoder's graph to the loop, whose rows have no padding.

- Attention is told each row's last slot in use. The mask, and the arithmetic on it, then have no
  reader and go. In most models, what is left has the same shapes at every step.
- The nodes that read the text's length off the cache's shape are fed that length.
- Our Attention's cache may get another type.
- The greedy token is picked in the graph.
"""

import numpy as np
from numpy.typing import DTypeLike

from onnxq.analysis.attention.form import INPUTS, SCALE_BYTES
from onnxq.graph import Constant, Model, Node, Tensor, Variable, ops
from onnxq.graph.edit import Builder, take_over
from onnxq.graph.ir import Shape
from onnxq.model.state import State
from onnxq.model.token_inputs import LAST, PAST_LENGTH, TOTAL, TokenInputs

GREEDY_TOKEN = "onnxq.greedy_token"

_OURS, _GROUPED = (ops.DOMAIN, "Attention"), (ops.MICROSOFT, "GroupQueryAttention")
_GROUPED_INPUTS = (
    *("query", "key", "value", "past_key", "past_value"),
    *("seqlens_k", "total_sequence_length", "cos_cache", "sin_cache"),
)
# These are in the same places in both ops.
_PASTS = slice(INPUTS.index("past_key"), INPUTS.index("past_value") + 1)
ANGLES = slice(INPUTS.index("cos"), INPUTS.index("sin") + 1)
_PRESENTS = slice(1, 3)  # among the outputs


def attention_nodes(model: Model) -> list[Node]:
    """Those with a KV cache, of the two ops that can append to it in place."""
    return [
        node
        for node in model.graph.nodes
        if node.key in (_OURS, _GROUPED) and any(past.name for past in node.inputs[_PASTS])
    ]


def is_ours(model: Model) -> bool:
    return all(node.key == _OURS for node in attention_nodes(model))


def appends_in_place(model: Model, state: tuple[State, ...]) -> bool:
    """Whether one roomy buffer can be both past and present, for all of the model's KV cache.

    Nothing else may read a past or a present: it would take the room for the length of the text.
    """
    appended = {
        (past.name, present.name)
        for node in attention_nodes(model)
        if not node.attrs.get("sliding_window_cache")  # that one drops old tokens
        for past, present in zip(node.inputs[_PASTS], node.outputs[_PRESENTS], strict=False)
        if _readers(past) == [node] and not _readers(present)
    }
    cache = {(each.past.name, each.present) for each in state if each.kind == "cache"}
    return bool(cache) and cache == appended


def _readers(tensor: Tensor) -> list[Node]:
    """All but those that read only the size of the batch."""
    return [n for n in tensor.outputs if not (n.is_op("Shape") and n.attrs.get("end") == 1)]


def rope_rows(model: Model) -> int | None:
    """The length of the shortest table of angles."""
    tables = (tensor for node in attention_nodes(model) for tensor in node.inputs[ANGLES])
    rows = (t.shape[0] for t in tables if isinstance(t, Constant) and len(t.shape) == 2)
    return min(rows, default=None)


def add_input(model: Model, name: str, dtype: DTypeLike, shape: Shape) -> Variable:
    tensor = Variable(name, np.dtype(dtype), shape)
    tensor.declare = True
    model.graph.inputs.append(tensor)
    return tensor


def feed_last_slot(model: Model, inputs: TokenInputs) -> None:
    last, total = add_input(model, LAST, np.int32, (None,)), add_input(model, TOTAL, np.int32, ())
    for node in attention_nodes(model):
        if node.key == _GROUPED:
            node.inputs[_GROUPED_INPUTS.index("seqlens_k")] = last
            node.inputs[_GROUPED_INPUTS.index("total_sequence_length")] = total
            _change_attributes(node).pop("sliding_window_cache", None)  # the window still holds
            continue
        named = dict(zip(INPUTS, node.inputs, strict=False))
        # With no padding the mask hides nothing, and a token's position is its slot.
        named.pop("mask", None)
        positions = named.get("positions")
        if positions and inputs.positions and positions.name == inputs.positions.name:
            del named["positions"]
        named.pop("total", None)
        named["last"] = last
        count = 1 + max(INPUTS.index(role) for role, tensor in named.items() if tensor.name)
        node.inputs = [named.get(role, Variable("")) for role in INPUTS[:count]]


def feed_past_length(model: Model, inputs: TokenInputs) -> None:
    """Build what each Shape of the cache would give if the cache held just the text."""
    build = Builder(model, model.graph, "onnxq.cache_shape")
    tensors = {tensor.name: tensor for tensor in (*model.graph.inputs, *model.graph.outputs)}
    past_length = add_input(model, PAST_LENGTH, np.int64, (1,))
    ids_shape = build.op("Shape", tensors[inputs.ids.name])
    batch, new = build.slice(ids_shape, 0, 0, 1), build.slice(ids_shape, 0, 1, 2)
    total = build.op("Add", past_length, new)
    for state in (each for each in inputs.state if each.kind == "cache"):
        for name, length in ((state.past.name, past_length), (state.present, total)):
            for node in _shape_readers(model, tensors[name]):
                sizes: list[Tensor | list[int]] = [[size] for size in state.shape(1)]
                sizes[state.batch_axis], sizes[state.time_axis] = batch, length
                wanted = sizes[node.attrs.get("start", 0) : node.attrs.get("end")]
                (old,) = node.outputs
                node.detach()
                take_over(build.op("Concat", *wanted, axis=0), old)


def _shape_readers(model: Model, tensor: Tensor) -> list[Node]:
    return [node for node in _readers(tensor) if node.is_op("Shape") and node.graph is model.graph]


def set_cache_type(model: Model, cache: str) -> None:
    """`cache` is "float16" or "int8", and the graph `is_ours`."""
    for node in attention_nodes(model):
        _change_attributes(node)["cache"] = cache
        width = node.attrs["head_size"] + (SCALE_BYTES if cache == "int8" else 0)
        for tensor in (*node.inputs[_PASTS], *node.outputs[_PRESENTS]):
            tensor.dtype, tensor.declare = np.dtype(cache), True
            tensor.shape = tensor.shape and (*tensor.shape[:3], width)


def pick_greedy_token(model: Model, logits: str) -> None:
    scores = next(tensor for tensor in model.graph.outputs if tensor.name == logits)
    token = Builder(model, model.graph, "onnxq").op("Greedy", scores, domain=ops.DOMAIN)
    token.name, token.dtype, token.shape = GREEDY_TOKEN, np.dtype(np.int64), (None, None)
    token.declare = token.is_output = True
    model.graph.outputs.append(token)


def _change_attributes(node: Node) -> dict:
    node.source = None  # or the node would be saved with the attributes that it was loaded with
    return node.attrs
