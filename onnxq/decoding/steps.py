"""Run a decoder's graph on the next tokens of some rows, and carry its state to the next run.

A KV cache that attention can append to stays in place. All other state is carried: a run's presents
are the next one's pasts. That covers any other KV cache, recurrent state, and what an encoder has
made. A graph with no state rereads the whole text.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnxq.decoding.fixed_step import FixedStep
from onnxq.decoding.kv_cache import KvCache, as_cache_type
from onnxq.decoding.lengths import Lengths
from onnxq.decoding.memory import OnDevice
from onnxq.decoding.same_bits import SameBits
from onnxq.errors import InputError
from onnxq.model.image_spans import Images
from onnxq.model.interface import Interface, Sample
from onnxq.model.ports import Port
from onnxq.model.state import State, find_state
from onnxq.model.token_inputs import TokenInputs
from onnxq.running import runtime
from onnxq.running.binding import MOST_STEP_TOKENS

NOT_FINITE = -1

Values = dict[str, Any]  # by input name: arrays, or OrtValues that are left on their device

# Prompt tokens a run. On the CPU more would take memory and gain little.
CHUNK = {"cpu": 256, "cuda": 2048}
_KEPT_STEPS, _KEPT_PROMPTS = 8, 64  # bindings; a step's holds the logits of all its rows


class Scores(Protocol):
    """What a run gives for the tokens that it scored. Rows count from the run's first."""

    def logits(self, row: int) -> np.ndarray:
        """[tokens, vocabulary]."""

    def greedy(self, row: int, at: int) -> int:
        """The likeliest token, or NOT_FINITE if the largest logit is not."""


class HostScores(NamedTuple):
    array: np.ndarray  # [rows, tokens, vocabulary]

    def logits(self, row: int) -> np.ndarray:
        return self.array[row]

    def greedy(self, row: int, at: int) -> int:
        scores = self.array[row, at].astype(np.float32, copy=False)
        best = int(scores.argmax())  # a NaN counts as the largest
        return best if np.isfinite(scores[best]) else NOT_FINITE


class Carried(NamedTuple):
    """The state that one run left, for all of its rows."""

    values: Values
    rows: int


@dataclass
class Row:
    """One text, and what the model holds of it."""

    tokens: list[int] = field(default_factory=list)
    source: Sample | None = None  # what an encoder made of the input that this text answers
    images: Images = ()  # of its prompt, which it may not have read to the end yet
    # Where the runs end in which a new loop reads its prompt, if it holds the bits of those.
    prompt_ends: list[int] = field(default_factory=list)
    behaviour: Hashable = None  # of every run that read it, if they had one; see lengths.py
    carried: Carried | None = None
    scores: Scores | None = None
    index: int = 0  # of this row in `carried` and `scores`

    def copy(self, length: int | None = None) -> "Row":
        return replace(self, tokens=self.tokens[:length])


class Steps:
    """What the loop needs to know of a way to run a decoder. The defaults suit carried state."""

    cache: KvCache | None = None
    lengths: Lengths | None = None  # if what the graph does to a token depends on the run's length
    same_bits = SameBits()
    can_rewind = False  # to any length, and not just to none
    checks_guesses = False  # whether a pass of a few tokens may give each the bits of a step
    mixes_lengths = False  # whether texts of several lengths can take a token in one run

    def __init__(self, interface: Interface, chunk: int, longest: int | None = None) -> None:
        self.inputs, self.logits = decoding_ports(interface)
        sizes = filter(None, (interface.vocabulary, self.logits.size(-1)))
        self.vocabulary = min(sizes, default=None)
        self.has_state = bool(self.inputs.state)
        self.longest = longest if self.has_state else self.inputs.fixed_length
        # The most tokens and rows in a run. Without state there is nothing to gain by chunks.
        self.chunk = (1 if self.inputs.fixed_length else chunk) if self.has_state else None
        self.widest = self.inputs.fixed_batch and (1 if self.has_state else self.inputs.fixed_batch)

    @property
    def token_bytes(self) -> int:
        """What one token of one row adds to the KV cache."""
        cache = (each for each in self.inputs.state if each.kind == "cache")
        return sum(each.past.dtype.itemsize * math.prod(each.shape(1, 1)) for each in cache)

    def reserve(self, slots: int, rows: Sequence[Row]) -> None:
        """Make room for texts of `slots` tokens. Carried state makes its own at each run."""

    def run(self, first: int, rows: Sequence[Row], ids: list[list[int]], scored: int) -> Scores:
        """Read the `ids` that follow each row's tokens, and score the last `scored` of them.

        The rows are numbered from `first`. This sets their `carried`, and the caller the rest.
        """
        raise NotImplementedError


class Graph(NamedTuple):
    session: Any
    interface: Interface


class GraphSteps(Steps, OnDevice):
    """An encoder-decoder has a graph of its own for the `opening` tokens, which starts the state.

    `replays` says that a fixed step may be captured on CUDA.
    """

    def __init__(
        self,
        graph: Graph,
        opening: Graph | None = None,
        cache: KvCache | None = None,
        *,
        longest: int | None = None,
        lengths: Lengths | None = None,
        replays: bool = False,
        same_bits: SameBits | None = None,
    ) -> None:
        self._device = runtime.device_of(graph.session)
        OnDevice.__init__(self, self._device)
        # optimum's decoders take one token at a time after a past.
        super().__init__(graph.interface, 1 if opening else CHUNK[self._device.kind], longest)
        self._graph, self._opening, self.cache = graph, opening, cache
        # A graph that has no state, or takes one token at a time, leaves no choice of runs.
        self.lengths = lengths if self.chunk not in (None, 1) else None
        self._options = runtime.quiet_run_options()
        self._graph_ids = itertools.count(1) if replays else itertools.repeat(-1)
        self._fixed_steps: dict[tuple[range, int], FixedStep] = {}
        self._bindings: dict[range, Any] = {}
        self._last_bound: tuple[Any, Values] = None, {}

        self._started: tuple[State, ...] = ()  # what the opening graph gives
        if opening:
            self._started = find_state(graph.interface.ports, opening.interface.outputs, None)
        # After the first step, a merged decoder returns stand-ins for the encoder's cache.
        left_alone = {"cache": bool(cache), "encoder": bool(opening), "recurrent": False}
        self._carried = [each for each in self.inputs.state if not left_alone[each.kind]]
        self.can_rewind = not self._carried
        self._is_fixed = bool(
            cache and self.inputs.has_fixed_steps and not self._carried and not opening
        )
        self.same_bits = same_bits or SameBits()
        if self.same_bits.runs_rows_apart or (self._is_fixed and self.inputs.shares_positions):
            self.widest = 1
        self.mixes_lengths = self._is_fixed
        takes_several = self.chunk != 1 and self.logits.size(1) != 1
        self.checks_guesses = self.same_bits.has_passes and self.can_rewind and takes_several
        ports = (self.logits, *(each.past for each in self.inputs.state))
        is_native = all(runtime.is_native(port.dtype) for port in ports)
        self._needs_binding = self._device.kind != "cpu" or not is_native

    def reserve(self, slots: int, rows: Sequence[Row]) -> None:
        if self.cache and self.cache.reserve(slots, [len(row.tokens) for row in rows]):
            self._fixed_steps.clear()
            self._bindings.clear()

    def run(self, first: int, rows: Sequence[Row], ids: list[list[int]], scored: int) -> Scores:
        with self._turn:
            return self._run(first, rows, ids, scored)

    def _run(self, first: int, rows: Sequence[Row], ids: list[list[int]], scored: int) -> Scores:
        numbers, start = range(first, first + len(rows)), len(rows[0].tokens)
        count = len(ids[0])
        is_step = count == 1 or (self.checks_guesses and count == scored <= MOST_STEP_TOKENS)
        # GroupQueryAttention treats a first token as a prompt, which a fixed total would hide.
        if self._is_fixed and is_step and start and not _in_image(rows[0]):
            step = self._fixed_steps.get((numbers, count)) or self._new_fixed_step(numbers, count)
            step.run(ids, [len(row.tokens) for row in rows], [row.images for row in rows])
            return step

        is_opening = bool(self._opening) and not start
        graph, feeds, values = self._feeds(rows, ids)
        inputs, logits = decoding_ports(graph.interface)
        # Causal attention never looks to the right, so a graph of fixed length is padded there.
        end = len(ids[0]) if self.has_state else start + len(ids[0])
        padding = feeds[inputs.ids.name].shape[1] - end
        if inputs.scored:
            feeds[inputs.scored.name] = np.arange(-scored, 0) - padding
        state = self._started if is_opening else self._carried
        outputs = [logits.name, *(each.present for each in state)]
        in_place = numbers if self.cache and not is_opening else None
        scores, *presents = self._execute(graph.session, feeds, outputs, in_place)

        for each, present in zip(state, presents, strict=True):
            if is_opening and each.kind == "cache":
                present = as_cache_type(_on_host(present), each.past.dtype)
            if is_opening and each.kind == "cache" and self.cache:
                self.cache.write(each.past.name, numbers, present)
            else:
                values[each.past.name] = present
        carried = Carried(values, len(rows))
        for row in rows:
            row.carried = carried
        if not inputs.scored:
            scores = scores[:, -scored - padding : -padding or None]
        return HostScores(scores)

    def feeds(self, row: Row, ids: list[int]) -> Sample:
        """What the graph would be fed if `ids` came next."""
        _, feeds, _ = self._feeds([row], [ids])
        return {name: _on_host(value) for name, value in feeds.items()}

    def _feeds(self, rows: Sequence[Row], ids: list[list[int]]) -> tuple[Graph, Values, Values]:
        """The graph to run, its inputs but for a cache in place, and all that the rows carry."""
        start = len(rows[0].tokens)
        graph = self._opening if self._opening and not start else self._graph
        inputs, _ = decoding_ports(graph.interface)
        if not self.has_state:
            ids, start = [row.tokens + new for row, new in zip(rows, ids, strict=True)], 0
        tokens = np.array(ids)
        tokens = np.resize(tokens, (inputs.fixed_batch or len(rows), tokens.shape[1]))
        mask = np.ones((len(tokens), start + tokens.shape[1]), np.int64)
        if not self.has_state and inputs.fixed_length:
            room = ((0, 0), (0, inputs.fixed_length - tokens.shape[1]))
            tokens, mask = np.pad(tokens, room), np.pad(mask, room)

        if start:
            values = {} if self._is_fixed else carried_by(rows, self._carried)
        else:
            sources = [row.source or {} for row in rows]
            values = {name: np.concatenate([s[name] for s in sources]) for name in sources[0]}
            carried = inputs.state if graph is self._opening else self._carried
            values |= {each.past.name: each.initial(len(tokens)) for each in carried}
        ports = graph.interface.ports
        feeds = {
            name: np.ascontiguousarray(value, ports[name].dtype)
            if isinstance(value, np.ndarray)
            else value
            for name, value in values.items()
            if name in ports
        }
        return graph, feeds | inputs.step_feeds(tokens, mask, [row.images for row in rows]), values

    def _execute(
        self, session: Any, feeds: Values, outputs: list[str], in_place: range | None
    ) -> list[Any]:
        """The first output comes to the host, and the others stay on the session's device."""
        if in_place is None and not self._needs_binding:  # this saves Python calls for each tensor
            return session.run(outputs, feeds, self._options)
        binding = self._bindings.get(in_place) if in_place else None
        is_new = binding is None
        binding = binding or session.io_binding()
        binding.bind_output(outputs[0], "cpu")
        for name in outputs[1:]:
            binding.bind_output(name, *self._device)
        if in_place and self.cache and is_new:
            self.cache.bind(binding, in_place)
            if len(outputs) == 1:  # a second run would take the other outputs from their rows
                most = _KEPT_PROMPTS if self._is_fixed else _KEPT_STEPS
                _keep(self._bindings, in_place, binding, most)
        last_binding, last_feeds = self._last_bound
        self._last_bound = None, {}  # in case a feed is refused
        for name, value in feeds.items():
            if binding is last_binding and value is last_feeds.get(name):
                continue  # as what an encoder has made is, at each step
            is_array = isinstance(value, np.ndarray)
            binding.bind_ortvalue_input(name, runtime.host_value(value) if is_array else value)
        if in_place:
            self._last_bound = binding, feeds
        session.run_with_iobinding(binding, self._options)
        first, *others = binding.get_outputs()[: len(outputs)]
        return [first.numpy(), *others]

    def _new_fixed_step(self, rows: range, tokens: int) -> FixedStep:
        assert self.cache
        session, graph_id = self._graph.session, next(self._graph_ids)
        step = FixedStep(session, self.inputs, self.logits, self.cache, rows, tokens, graph_id)
        _keep(self._fixed_steps, (rows, tokens), step, _KEPT_STEPS)
        return step


def carried_by(rows: Sequence[Row], state: Sequence[State] = ()) -> Values:
    """The rows' state as one batch, which is no work if they last ran as one."""
    parts = [(row.carried, row.index) for row in rows if row.carried]
    whole = parts[0][0]
    if whole.rows == len(rows) and all(
        carried is whole and index == at for at, (carried, index) in enumerate(parts)
    ):
        return dict(whole.values)

    def joined(name: str, axis: int) -> np.ndarray:
        arrays = [_on_host(part.values[name]).take([index], axis) for part, index in parts]
        return np.concatenate(arrays, axis)

    batch_axes = {each.past.name: each.batch_axis for each in state}
    return {name: joined(name, batch_axes.get(name, 0)) for name in whole.values}


def _in_image(row: Row) -> bool:
    """Whether the row's next token may be an image's, as it can be only in a prompt."""
    return bool(row.images) and len(row.tokens) < row.images[-1].end


def _keep(kept: dict[Any, Any], key: Hashable, value: Any, most: int) -> None:
    if len(kept) == most:
        del kept[next(iter(kept))]
    kept[key] = value


def _on_host(value: Any) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else value.numpy()


def decoding_ports(interface: Interface) -> tuple[TokenInputs, Port]:
    """The token inputs and the logits. Refuses a graph that is no decoder."""
    if interface.tokens is None:
        names = ", ".join(interface.ports)
        raise InputError(f"the model does not read token ids; its inputs are {names}")
    logits = interface.logits_name()
    if logits is None or len(interface.outputs[logits].shape) not in (0, 3):
        raise InputError(
            "the model is not a causal language model: none of its outputs "
            f"({', '.join(interface.results)}) is logits of shape [batch, sequence, vocabulary]"
        )
    return interface.tokens, interface.outputs[logits]
