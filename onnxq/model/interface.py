"""The one description of what a model's inputs, outputs and state mean."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from onnxq.errors import InputError
from onnxq.graph import ops
from onnxq.model.image_spans import Images, put_features
from onnxq.model.ports import Port, Ports, ports_of
from onnxq.model.state import State, find_state
from onnxq.model.token_inputs import TokenInputs, find_token_inputs

# The arrays of one run, by input name. Token ids and their mask go by the names below, whatever a
# graph calls them, so that one sample serves graphs from different exporters.
Sample = dict[str, np.ndarray]
IDS, MASK = "input_ids", "attention_mask"
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"  # a decoder's inputs
EMBEDDINGS = "inputs_embeds"  # what a vision-language model's decoder reads in place of ids

_GATHERS = ("Gather", "GatherBlockQuantized")
_KEEPS_INDICES = {"Cast", "Slice", *ops.VIEWS}


class Interface:
    """Describes a GraphProto, or a session, of which only the inputs and outputs can be seen."""

    def __init__(self, model: Any, *, head_size: int | None = None) -> None:
        graph = model if isinstance(model, onnx.GraphProto) else None
        self.ports, self.outputs = ports_of(model)
        state = find_state(self.ports, self.outputs, graph, head_size)
        self.tokens = find_token_inputs(self.ports, state)
        self._embedded = None if self.tokens else _embedded_inputs(self.ports, state)
        self.state = state if self.tokens or self._embedded else ()
        presents = {carried.present for carried in self.state}
        self.results = [name for name in self.outputs if name not in presents]
        # By sample key, the length of the shortest table that an integer input indexes.
        self.limits = {
            self.sample_key(name): rows
            for name, port in self.ports.items()
            if graph and port.dtype.kind in "iu" and (rows := _table_rows(graph, name))
        }

    @property
    def vocabulary(self) -> int | None:
        return self.limits.get(IDS)

    def text_inputs(self) -> TokenInputs:
        """The token inputs, given that text is all the model needs."""
        if self.tokens and not self.tokens.others:
            return self.tokens
        names = [port.name for port in self.tokens.others] if self.tokens else self.ports
        raise InputError(
            f"text cannot supply the model's inputs ({', '.join(names)}); give them in a .npz file"
        )

    def sample_key(self, name: str) -> str:
        """The key under which a sample holds this input."""
        if self.tokens and name == self.tokens.ids.name:
            return IDS
        return MASK if self.tokens and self.tokens.mask and name == self.tokens.mask.name else name

    def feeds(self, sample: Sample) -> dict[str, np.ndarray]:
        """Every input, in its own type. Masks, positions and empty caches are filled in."""
        feeds = {}
        if self.tokens and IDS in sample:
            mask = sample.get(MASK)
            usable = mask is not None and mask.shape == sample[IDS].shape
            feeds = self.tokens.feeds(sample[IDS], mask if usable else None)
        elif self._embedded and EMBEDDINGS in sample:
            mask, ids = sample.get(MASK), np.zeros(sample[EMBEDDINGS].shape[:2], np.int64)
            usable = mask is not None and mask.shape == ids.shape
            feeds = self._embedded.feeds(ids, mask if usable else None)
            del feeds[IDS]
        for name, port in self.ports.items():
            if (key := self.sample_key(name)) in sample:
                feeds[name] = np.asarray(sample[key], port.dtype, order="C")
        if missing := [name for name in self.ports if name not in feeds]:
            raise InputError(f"there is no data for the model's input {', '.join(missing)}")
        return feeds

    def embedded_feeds(self, embeddings: np.ndarray, images: Images = (), start: int = 0) -> Sample:
        """The inputs of a decoder that reads `embeddings` [tokens, hidden], with images put in.

        They are for the tokens from `start` on. Past the first token, the caller adds the state.
        """
        inputs = self._embedded
        if inputs is None:
            raise InputError(f"the decoder has no input {EMBEDDINGS}")
        new = embeddings[start:].astype(self.ports[EMBEDDINGS].dtype)
        put_features(new, images, start)
        ids, mask = np.zeros((1, len(new)), np.int64), np.ones((1, len(embeddings)), np.int64)
        feeds = inputs.step_feeds(ids, mask, [images]) | {EMBEDDINGS: new[None]}
        del feeds[IDS]
        return feeds if start else feeds | inputs.initial_state(1)

    def logits_name(self, outputs: Mapping[str, np.ndarray] | None = None) -> str | None:
        """The result that is called `logits`, or else has a score for each token.

        Without the `outputs` of a run it goes by the declared shapes, and where those leave it
        open takes the first that may be.
        """
        shapes = {name: self.outputs[name].shape for name in self.results}
        if outputs is not None:
            shapes = {name: array.shape for name, array in outputs.items()}
        if "logits" in shapes and shapes["logits"][-1:] != (1,):
            return "logits" if shapes["logits"] or outputs is None else None
        for name, shape in shapes.items():
            if "hidden_state" in name or len(shape) not in (0, 3):
                continue
            if shape and isinstance(shape[2], int) and self.vocabulary:
                # Either the head or the table may be padded a little.
                if abs(shape[2] - self.vocabulary) <= self.vocabulary // 10:
                    return name
            elif outputs is None:
                return name
        return None

    @property
    def decodes_with_state(self) -> bool:
        """Whether it scores the next token from text and carried state, so cannot look ahead."""
        name = self.logits_name()
        if not name or not self.state or not self.tokens or self.tokens.others:
            return False
        declared = self.outputs[name]
        return len(declared.shape) in (0, 3) and self._is_head(declared.size(-1))

    def is_causal(self, run: Callable[[Sample], Mapping[str, np.ndarray]]) -> bool:
        """Whether the model scores the next token from text alone, without looking ahead.

        One without state is tried, through `run`.
        """
        if self.state:
            return self.decodes_with_state
        name = self.logits_name()
        if not name or not self.tokens or self.tokens.others:
            return False
        ids = np.zeros((self.tokens.fixed_batch or 1, self.tokens.fixed_length or 2), np.int64)
        ids[:, 0] = 1
        changed = np.where(np.arange(ids.shape[1]) == 1, 2, ids)
        first, second = (run({IDS: text}).get(name) for text in (ids, changed))
        if first is None or second is None or first.shape[:-1] != ids.shape:
            return False
        scores = [logits[0, 0].astype(np.float32) for logits in (first, second)]
        unmoved = np.allclose(scores[0], scores[1], rtol=1e-3, atol=1e-3)
        return self._is_head(first.shape[-1]) and bool(unmoved)

    def _is_head(self, width: int | None) -> bool:
        """A head that scores labels is far narrower than the vocabulary."""
        return width is None or width >= (self.vocabulary or 0) // 2


def _embedded_inputs(ports: Ports, state: tuple[State, ...]) -> TokenInputs | None:
    """The roles of a graph's inputs, if it reads embeddings, as if it read ids in their place."""
    others = dict(ports)
    embeddings = others.pop(EMBEDDINGS, None)
    if embeddings is None:
        return None
    ids = Port(IDS, np.dtype(np.int64), embeddings.shape[:2])
    return find_token_inputs(others | {IDS: ids}, state)


def _table_rows(graph: onnx.GraphProto, name: str) -> int | None:
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    indices, limits = {name}, []
    for node in graph.node:
        attributes = defaultdict(int, {a.name: a.i for a in node.attribute})
        data = shapes.get(node.input[0]) if node.input else None
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            shapes[node.output[0]] = list(node.attribute[0].t.dims)
        elif node.op_type in ("Cast", "DequantizeLinear", "Identity") and data:
            shapes[node.output[0]] = data
        elif node.op_type == "Transpose" and data and len(data) == 2:
            shapes[node.output[0]] = data[::-1]
        elif node.op_type in _KEEPS_INDICES and node.input[0] in indices:
            indices.add(node.output[0])
        elif node.op_type == "QuantGather" and node.input[1] in indices:
            limits.append(attributes["N"])
        elif node.op_type in _GATHERS and data and node.input[1] in indices:
            limits.append(data[attributes["axis"]])
    return min(limits, default=None)


def real_rows(array: np.ndarray, sample: Sample) -> np.ndarray:
    """`array` as a matrix of its last axis, less the rows that belong to padding."""
    rows = array.reshape(-1, array.shape[-1]) if array.ndim and array.size else array.reshape(-1, 1)
    mask = sample.get(MASK)
    if mask is None or mask.all() or array.shape[:-1] not in (mask.shape, (mask.size,)):
        return rows
    return rows[mask.ravel() != 0]
