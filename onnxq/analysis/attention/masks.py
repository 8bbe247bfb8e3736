"""Find out whether the op's `causal`, `window` and `mask` can stand for the graph's own mask.

Each term on the scores is worked out as a formula in the key's age and its padding flag, by the
closed set of rules in analysis/symbolic. Terms are dropped only if they have such a formula, and it
is the op's at every age and flag. All others are computed as before, and become the op's bias.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from onnxq.analysis.attention.bias import (
    ABSORBING,
    HIDDEN,
    exact_bias,
    stays_hidden,
    with_lowest_hidden,
)
from onnxq.analysis.attention.qkv_paths import Context
from onnxq.analysis.attention.records import Conversion, Feed, NodeInput, ScoreTerm
from onnxq.analysis.attention.scores import Sdpa
from onnxq.analysis.probe_inputs import is_mask
from onnxq.analysis.probes import Prober
from onnxq.analysis.symbolic.elements import ENDLESS, Elements, Index, Position, as_piecewise
from onnxq.analysis.symbolic.piecewise import COMPARISONS, FLAGS, Piecewise, padding_flag
from onnxq.analysis.symbolic.polynomials import Shape, Size, index_symbol, least, most
from onnxq.analysis.symbolic.shapes import NO_FORMULA
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Tensor

_ZERO, _ONE, _TWO = (FLAGS.tolist().index(flag) for flag in (0, 1, 2))
_BOOL = np.dtype(bool)


@dataclass(frozen=True)
class Visibility:
    causal: bool = False
    window: int = 0
    mask: Feed | None = None
    bias: list[ScoreTerm] = field(default_factory=list)


class _Scores(NamedTuple):
    """The scores' shape, with a symbol for the index along each axis."""

    shape: Shape  # batch, heads, tokens, slots
    place: Index
    age: Size
    is_cross: bool = False  # the op then has no causality and no window


class _PlacedTerm(NamedTuple):
    """A term, and how it lines up with the scores."""

    term: ScoreTerm  # its feed gives [batch or 1, heads or 1, tokens or 1, slots]
    fed_shape: Shape
    # The shape that the graph broadcasts the term's own tensor to, and the score's index in that.
    shape: Shape
    place: Index


class Masks:
    """Keeps its formulas, since the layers of a model share their masks."""

    def __init__(self, prober: Prober) -> None:
        self._prober, self._symbolic = prober, prober.symbolic
        self._elements: dict[tuple[object, ...], Elements] = {}

    def read(self, sdpa: Sdpa, context: Context, past: Tensor | None) -> Visibility:
        held = self._symbolic.shape(past)[2] if past else 0
        scores = _scores_of(context, held + context.tokens, held)
        if sdpa.scores and self._symbolic.shape(sdpa.scores)[-1] != scores.shape[-1]:
            raise Unproved("its keys are other tokens than its queries")
        return self._visibility(sdpa, context, scores, has_past=past is not None)

    def read_cross(self, sdpa: Sdpa, context: Context) -> Visibility:
        scores = _scores_of(context, sdpa.slots(self._prober), past=0)._replace(is_cross=True)
        return self._visibility(sdpa, context, scores, has_past=False)

    def _visibility(
        self, sdpa: Sdpa, context: Context, scores: _Scores, has_past: bool
    ) -> Visibility:
        placed = [self._placed(term, against, scores) for term, against in sdpa.terms]
        found = self._without_hiding_terms(placed, scores, sdpa.causal, has_past)
        if not (found or sdpa.causal or has_past) and (mask := self._computed_mask(placed, scores)):
            return Visibility(mask=mask)
        found = found or Visibility(sdpa.causal, sdpa.window, bias=[each.term for each in placed])
        bias = exact_bias(self._prober, found.bias, context.dtype)
        if sdpa.nodes[0].is_op("Attention"):
            bias = with_lowest_hidden(self._prober, bias, context.dtype)
        elif sdpa.causal and not stays_hidden(self._prober, ABSORBING, bias):
            # MultiHeadAttention hides later keys with the lowest number, not with -inf.
            raise Unproved("its bias may outweigh its own causal mask")
        return replace(found, bias=bias)

    def _placed(self, term: ScoreTerm, against: Tensor | None, scores: _Scores) -> _PlacedTerm:
        """`against` is the tensor of scores that the graph applies it to, if there is one."""
        own = self._symbolic.shape(term.feed.source.tensor)
        batch, heads, tokens, slots = scores.shape
        row, head, token, slot = scores.place
        layout = self._symbolic.shape(against) if against else scores.shape
        conversions: tuple[Conversion, ...]
        fed: Shape
        shape: Shape
        index: Index
        if term.use == "padding":
            conversions = (Conversion("unsqueeze", 1),) * 2
            fed, shape, index = (own[0], 1, 1, own[1]), (batch, slots), (row, slot)
        elif layout == scores.shape or set(own[:-2]) <= {1}:
            extra = len(own) - 4
            conversions = (Conversion("squeeze", 0),) * extra + (
                Conversion("unsqueeze", 0),
            ) * -extra
            fed = (1, 1, 1, 1, *own)[-4:]
            shape, index = (1,) * extra + scores.shape, (0,) * extra + scores.place
        elif own[:-2] == (batch * heads,):
            conversions = (Conversion("unsqueeze", 0), Conversion("reshape", (-1, heads, 0, 0)))
            fed = (batch, heads, *own[-2:])
            shape, index = (batch * heads, tokens, slots), (row * heads + head, token, slot)
        else:
            raise Unproved("its mask is not laid out by batch, head, token and slot")
        # An attention node may pad a mask that is too short, where an Add would fail.
        columns = self._symbolic.asked_length(fed[-1]) if against else fed[-1]
        if columns != slots and term.use != "floor":
            raise Unproved("its mask does not have a column for each slot")
        feed = Feed(term.feed.source, (*term.feed.conversions, *conversions))
        return _PlacedTerm(term._replace(feed=feed), fed, shape, index)

    def _computed_mask(self, placed: Sequence[_PlacedTerm], scores: _Scores) -> Feed | None:
        """A lone condition on each row's keys can be the op's mask, however it was computed."""
        batch, _, _, slots = scores.shape
        if len(placed) != 1 or placed[0].fed_shape != (batch, 1, 1, slots):
            return None
        term = placed[0].term
        if term.use != "padding" and (term.use, term.fill) != ("keep", -math.inf):
            return None
        rows = term.feed.then(Conversion("squeeze", 1), Conversion("squeeze", 1))
        return self._prober.as_type(rows, _BOOL)

    def _without_hiding_terms(
        self, placed: Sequence[_PlacedTerm], scores: _Scores, is_causal: bool, has_past: bool
    ) -> Visibility | None:
        """If the op can do the work of the terms that only hide. The others are the bias."""
        mask = self._padding_mask(placed, scores)
        formulas = [self._formula(each, scores, mask) for each in placed]
        edges = {edge for formula in formulas if formula for edge in formula.edges}
        ages = _ages_to_try(edges, scores.age)
        hiding, rest, level = [], [], -math.inf
        for each, formula in zip(placed, formulas, strict=True):
            offsets = formula.at(ages) if formula else np.full(len(FLAGS), np.nan)
            usual = offsets[..., [_ZERO, _ONE]]
            if each.term.use == "floor":
                level = max(level, each.term.fill * each.term.factor)
            elif np.all((usual == 0) | (usual <= HIDDEN)):
                hiding.append(offsets)
                level = max(level, offsets.max(initial=-math.inf, where=offsets <= HIDDEN))
            else:
                rest.append(each.term)
        if not hiding or not stays_hidden(self._prober, level, rest):
            return None

        seen = reduce(np.logical_and, (offsets == 0 for offsets in hiding))
        if is_causal:
            seen = seen & (ages >= 0)[:, None]
        is_hidden = ~seen[..., _ONE].reshape(-1, len(ages))[0]
        window = int(min(ages[is_hidden & (ages > 0)], default=0))
        # With one token at a time, a causal mask cannot be told from none. Both are then right.
        options = [(False, 0)] if scores.is_cross else [(True, window), (False, 0)]
        for causal, size in options if has_past or is_causal or window else reversed(options):
            by_age = (
                (ages >= 0) & (ages < (size or math.inf)) if causal else np.ones(len(ages), bool)
            )
            if np.all(seen[..., _ONE] == by_age):
                try:
                    return Visibility(causal, size, _padding(mask, hiding, seen, by_age), rest)
                except Unproved:
                    return None
        return None

    def _padding_mask(self, placed: Sequence[_PlacedTerm], scores: _Scores) -> Tensor | None:
        """The model's input with an integer or boolean flag for each key, if a term reads it."""
        prober, (batch, _, _, slots) = self._prober, scores.shape
        tensors = (each.term.feed.source.tensor for each in placed)
        sources = {s for t in tensors if t not in prober.activations for s in prober.behind(t)}
        for tensor in prober.inputs.tensors:
            if tensor in sources and is_mask(tensor) and np.dtype(tensor.dtype).kind in "iub":
                return tensor if self._symbolic.shape(tensor) == (batch, slots) else None
        return None

    def _formula(
        self, placed: _PlacedTerm, scores: _Scores, mask: Tensor | None
    ) -> Piecewise | None:
        """How much a term changes a score."""
        term, key = placed.term, (scores.shape, scores.age, mask)
        if key not in self._elements:
            position = Position(scores.place[0], scores.place[3], scores.age, mask)
            self._elements[key] = Elements(self._symbolic, position)
        tensor = term.feed.source.tensor
        try:
            element = self._elements[key].broadcast(tensor, placed.place, placed.shape)
            edges, values = as_piecewise(element, self._symbolic.dtype(tensor))
        except NO_FORMULA:
            return None
        if term.use != "add":
            values = np.where((values == 0) == (term.use == "hide"), 0, term.fill)
        return Piecewise(edges, values.astype(np.float64) * term.factor)


def _scores_of(context: Context, slots: Size, past: Size) -> _Scores:
    shape = (context.batch, context.heads, context.tokens, slots)
    index = tuple(map(index_symbol, ("#row", "#head", "#token", "#slot"), shape))
    return _Scores(shape, index, age=past + index[2] - index[3])


def _ages_to_try(edges: set[int], age: Size) -> np.ndarray:
    """Those on both sides of each edge and of causality's, if the graph's sizes allow them."""
    youngest, oldest = max(least(age), -ENDLESS), min(most(age), ENDLESS)
    ages = {edge - side for edge in (0, *edges) for side in (0, 1)}
    return np.array(sorted(each for each in ages if youngest <= each <= oldest))


def _padding(
    mask: Tensor | None, hiding: list[np.ndarray], seen: np.ndarray, by_age: np.ndarray
) -> Feed | None:
    """What the op's mask must be for it to see the same keys at every flag, or None for no mask."""
    only_hides = all(np.all((offsets == 0) | (offsets <= HIDDEN)) for offsets in hiding)

    def matches(is_real: np.ndarray | bool) -> bool:
        return only_hides and bool(np.all(seen == (by_age[:, None] & is_real)))

    if mask is None or matches(True):
        return None
    reader = mask.outputs[0]
    feed, dtype = Feed(NodeInput(reader, reader.inputs.index(mask))), np.dtype(mask.dtype)
    flags, is_index_type = padding_flag(dtype).values[0], dtype in (np.int64, np.int32)
    if matches(flags != 0):
        return feed if is_index_type or dtype == np.bool_ else feed.then(Conversion("cast", _BOOL))
    if dtype != np.int64:
        feed = feed.then(Conversion("cast", np.dtype(np.int64)))
    for op, value in (("Equal", 1), ("Greater", 0)):
        if matches(COMPARISONS[op](flags, value)):
            return feed.then(Conversion("compare", (op, np.int64(value))))
    # (1 - mask) × -10000 turns a 2 into a huge score. Such a graph is meant for 0 and 1 alone.
    blows_up = any(np.any(offsets[..., _TWO] >= -HIDDEN) for offsets in hiding)
    if blows_up and not seen[..., _ZERO].any():
        return feed.then(Conversion("zero_or_one", mask.name))
    raise Unproved("the padding mask means more than real or padding")
