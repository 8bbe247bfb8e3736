"""Find out what the terms added to the scores mean.

They become the op's `causal`, `window` and `mask` only if they hide the same slots on every probe.
One probe is longer than any length that the graph's constants could make special. Any other terms
are computed as before, and passed as the op's mask if they have its shape, or else as its bias.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from onnxq.analysis.attention.qkv_paths import Context
from onnxq.analysis.attention.records import Conversion, Feed, NodeInput, ScoreTerm
from onnxq.analysis.attention.scores import HIDDEN, Sdpa
from onnxq.analysis.probe_inputs import Sizes, is_mask, is_size
from onnxq.analysis.probes import Probe, Prober
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Tensor

# Steps and prompts. Each kind of padding is a first row once, for a graph that has only one row.
_SIZES = (Sizes(1, 1, 9), Sizes(4, 6, 0, 3), Sizes(4, 1, 0), Sizes(4, 8, 13, 1), Sizes(4, 1, 14, 2))
_LONG_TOKENS = 3
_MARGIN = 40
_BAD_LAYOUT = "its mask is not laid out by batch, head, token and slot"
_SMALL_CONSTANT = 8  # elements; a larger one is a table, such as a ready-made triangle
_ENDLESS = 2**31 - 1
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "Clip", "Min", "Max")


@dataclass(frozen=True)
class Visibility:
    causal: bool = False
    window: int = 0
    mask: Feed | None = None
    bias: list[ScoreTerm] = field(default_factory=list)


class Masks:
    """Remembers its verdicts, since the layers of a model share their masks."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._verdicts: dict[tuple[object, ...], Visibility | None] = {}

    def read(self, sdpa: Sdpa, context: Context, past: Tensor | None) -> Visibility:
        terms = [self._with_four_axes(term, scores, context, past) for term, scores in sdpa.terms]
        hiding = [term for term in terms if self._only_hides(term)]
        if not hiding:
            return Visibility(sdpa.causal, sdpa.window, bias=terms)
        forms = [(t.feed.source.tensor, t.feed.conversions, t.use, t.factor) for t in hiding]
        key = (*forms, sdpa.causal, past is None)
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._meaning(hiding, sdpa.causal, context, past)
            except Unproved:
                self._verdicts[key] = None
        proved = self._verdicts[key]
        rest = [term for term in terms if term not in hiding]
        if proved is None:
            mask = None if sdpa.causal or past else self._computed_mask(hiding, context)
            return Visibility(sdpa.causal, mask=mask, bias=rest if mask else terms)
        return Visibility(proved.causal, proved.window, proved.mask, rest)

    def _computed_mask(self, terms: Sequence[ScoreTerm], context: Context) -> Feed | None:
        """A lone condition on each row's slots is a padding mask, however it was computed."""
        feed = terms[0].feed
        if len(terms) > 1 or terms[0].use != "keep":
            return None
        for probe in self._prober.pair:
            batch, tokens = context.rows(probe)
            if probe.fed(feed).shape != (batch, 1, 1, tokens) or tokens == 1:
                return None
        rows = feed._replace(
            conversions=(*feed.conversions, Conversion("squeeze", 1), Conversion("squeeze", 1))
        )
        return self._prober.as_type(rows, np.dtype(bool))

    def _with_four_axes(
        self, term: ScoreTerm, scores: Tensor | None, context: Context, past: Tensor | None
    ) -> ScoreTerm:
        """As [batch or 1, heads or 1, tokens or 1, slots]."""
        options: set[tuple[Conversion, ...]] = set()
        for probe in self._prober.pair:
            batch, tokens = context.rows(probe)
            whole = (batch, context.heads, tokens, tokens + (probe.shape(past)[2] if past else 0))
            blank = np.broadcast_to(0, probe.shape(term.feed.source.tensor))
            shape = probe.converted(blank, term.feed.conversions).shape
            is_plain = scores is None or probe.shape(scores) == whole or set(shape[:-2]) <= {1}
            if shape[-1:] != whole[-1:]:
                raise Unproved("its mask does not have a column for each slot")
            if is_plain:
                extra = len(shape) - 4
                options.add(
                    (Conversion("squeeze", 0),) * extra + (Conversion("unsqueeze", 0),) * -extra
                )
            elif shape[:-2] == (batch * context.heads,):
                options.add(
                    (Conversion("unsqueeze", 0), Conversion("reshape", (-1, context.heads, 0, 0)))
                )
            else:
                raise Unproved(_BAD_LAYOUT)
        if len(options) > 1:
            raise Unproved(_BAD_LAYOUT)
        return term._replace(feed=Feed(term.feed.source, (*term.feed.conversions, *options.pop())))

    def _only_hides(self, term: ScoreTerm) -> bool:
        if term.feed.source.tensor in self._prober.activations:
            return False
        try:
            _kept(term, self._prober.pair[0])
        except Unproved:
            return False
        return True

    def _meaning(
        self, terms: Sequence[ScoreTerm], causal: bool, context: Context, past: Tensor | None
    ) -> Visibility | None:
        prober = self._prober
        behind = {t: None for term in terms for t in prober.behind(term.feed.source.tensor)}
        inputs = [tensor for tensor in prober.inputs.tensors if tensor in behind]
        if len(inputs) > 1 or not all(map(_is_padding_mask, inputs)):
            return None
        mask = inputs[0] if inputs else None

        def trial(sizes: Sizes) -> _Trial:
            return _Trial(prober.probe(sizes), terms, causal, mask, context, past)

        tables, beyond = self._long_sizes(list(behind), past)
        trials = [*map(trial, (*_SIZES, *tables))]
        try:
            trials.append(trial(beyond))
        except Unproved:  # as it should, if the graph takes nothing longer than its table
            if not any(table.tokens + table.past < beyond.tokens + beyond.past for table in tables):
                raise
        window = max(tried.window() for tried in trials)
        # With one token at a time, a causal mask cannot be told from none. Both are then right.
        options = [(True, window), (False, 0)][:: 1 if past or causal or window else -1]
        for is_causal, size in options:
            if all(tried.shows(is_causal, size) for tried in trials):
                return Visibility(is_causal, size, mask and _mask_feed(mask))
        return None

    def _long_sizes(self, behind: list[Tensor], past: Tensor | None) -> tuple[list[Sizes], Sizes]:
        """The length of each table among a mask's constants, and one beyond all their numbers."""
        prober, first = self._prober, self._prober.pair[0]
        numbers: set[float] = set()
        tables = set()
        for tensor in filter(prober.model.constants.is_fixed, behind):
            dtype, shape = first.type(tensor)
            if math.prod(shape) > _SMALL_CONSTANT:
                tables.add((max(shape), math.prod(shape) > max(shape)))
            elif dtype.kind in "iu":
                numbers.update(abs(value) for value in first.value(tensor).ravel().tolist())
            elif any(reader.op in _COMPARISONS for reader in tensor.outputs):
                numbers.update(first.value(tensor).ravel().tolist())
        reach = 2 * int(sum(value for value in numbers if 0 < value < _ENDLESS)) + _MARGIN
        is_growing = past is not None and not is_size(past.shape[2])

        def sizes(total: int, is_square: bool) -> Sizes:
            tokens = _LONG_TOKENS if is_growing and not is_square else total
            return Sizes(2, tokens, total - tokens)

        return [sizes(*table) for table in sorted(tables)], sizes(reach, is_square=False)


def _is_padding_mask(tensor: Tensor) -> bool:
    """A float might mean more than yes or no."""
    return is_mask(tensor) and len(tensor.shape) == 2 and tensor.dtype.kind in "iub"


def _mask_feed(mask: Tensor) -> Feed:
    reader = mask.outputs[0]
    is_taken = mask.dtype in (np.int64, np.int32, bool)
    conversions = () if is_taken else (Conversion("cast", np.dtype(bool)),)
    return Feed(NodeInput(reader, reader.inputs.index(mask)), conversions)


def _kept(term: ScoreTerm, probe: Probe) -> np.ndarray:
    """Where a term leaves the scores as they are. Everywhere else it must hide them."""
    values = probe.fed(term.feed)
    if term.use != "add":
        return (values != 0) == (term.use == "keep")
    kept = values == 0
    if not np.all(kept | (values <= HIDDEN / term.factor)):
        raise Unproved("it does more than hide")
    return kept


class _Trial:
    """What the graph lets each query see on one probe."""

    def __init__(
        self,
        probe: Probe,
        terms: Sequence[ScoreTerm],
        causal: bool,
        mask: Tensor | None,
        context: Context,
        past: Tensor | None,
    ) -> None:
        self.seen = reduce(np.logical_and, (_kept(term, probe) for term in terms))
        start, total = probe.shape(past)[2] if past else 0, self.seen.shape[-1]
        batch, tokens = context.rows(probe)
        self.real = np.ones((1, total), bool) if mask is None else probe.value(mask) != 0
        if total != start + tokens or (mask and self.real.shape != (batch, total)):
            raise Unproved("the mask is not as wide as the cache")
        self.start = start
        self.age = np.arange(start, total)[:, None] - np.arange(total)  # of each slot to each query
        if causal:
            self.seen = self.seen & (self.age >= 0)

    def window(self) -> int:
        """How many slots the first row's last query sees, if that is not all that it could."""
        count = int(self.seen[0, 0, -1].sum())
        return count if self.real[0].all() and count < self.seen.shape[-1] else 0

    def shows(self, causal: bool, window: int) -> bool:
        expected = self.real[:, None, None, :]
        if causal:
            expected = expected & (self.age >= 0) & (self.age < (window or _ENDLESS))
        # Padding that sees nothing gets a result that means nothing, and graphs differ in it.
        is_blind = ~expected.any(-1, keepdims=True) | ~self.seen.any(-1, keepdims=True)
        is_padding = ~self.real[:, None, self.start :, None]
        return bool(np.all((self.seen == expected) | (is_blind & is_padding)))
