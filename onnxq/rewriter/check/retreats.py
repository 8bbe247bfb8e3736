"""Find out why a rewrite is far from the float model, and give up as little as mends it.

A large loss may be no fault: `--bits 2` asks for one. So the trials here are of a control, which
has the same graph but 8-bit weights and no rounded activations. Its loss is not the formats'.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxq.errors import CheckFailed, some
from onnxq.graph import Tensor, ops
from onnxq.rewriter.calibration.sensitivity import Unit
from onnxq.rewriter.check import Unchecked
from onnxq.rewriter.check.reference import Measurement
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.settings import Options, Settings
from onnxq.rewriter.sharing import weight_digests
from onnxq.rewriter.widths import find_units, rules_for

GROSS = 0.25  # an error that 8-bit weights do not explain
_SOUND = 0.1  # what leaving weights in float must bring it down to
_LEAST_GAIN = 3  # by which a change to the graph must divide the error, to count as its cause
_NOISE = 0.01
_MOST_TRIALS = 24
# A small change in what these read makes a large one in their result, or in its shape.
_JUMPING_OPS = (
    *("ArgMax", "ArgMin", "Ceil", "Compress", "Floor", "Multinomial", "NonMaxSuppression"),
    *("NonZero", "Round", "TopK", "Unique"),
)


class Retreat(NamedTuple):
    words: str
    options: Options
    jobs: Unit = ()  # if it is for one node's weights, and not the whole model


_KEEP_CACHE = Retreat("kept the KV cache's type", {"cache": "same"})
_KEEP_ATTENTION = Retreat("left attention unfused", {"attention": "keep", "cache": "same"})
_FLOAT_COMPUTE = Retreat("used float compute for", {"compute": "float"})
_NO_FUSION = Retreat("fused nothing", {"fuse": False, "attention": "keep", "cache": "same"})
_KEEP_WEIGHT = Retreat("left in float", {"skip": True})


class Diagnosis:
    """`plans` gave the `measured` result, and `trial` writes and measures other settings."""

    def __init__(
        self, plans: Sequence[Plan], measured: Measurement, trial: Callable[[Settings], Measurement]
    ) -> None:
        self._plans, self._measured, self._trial = plans, measured, trial
        self._settings = replace(plans[0].settings, is_control=True)
        self._units = find_units(plans, weight_digests(plans))
        self._trials_left = _MOST_TRIALS

    def retreats(self) -> list[Retreat]:
        """Empty if the loss is the formats' own. Raises CheckFailed if nothing mends a fault."""
        error = self._error([])
        if error < GROSS and self._measured.fault:  # so it comes only with the real formats
            self._settings, error = self._plans[0].settings, math.inf
        elif error < min(GROSS, self._measured.error / 2):
            return []

        changes = self._graph_changes()
        kept: list[Retreat] = []
        least = self._error(changes) if changes else error
        goal = min(2 * least + _NOISE, error / _LEAST_GAIN, GROSS)
        if not least <= goal:
            if error < GROSS:
                return []
            goal, kept = _SOUND, self._weights_to_keep(changes)

        def mends(retreats: Sequence[Retreat]) -> bool:
            return self._error([*retreats, *kept]) <= goal

        if kept and mends([]):
            return kept
        needed = self._fewest(changes, mends)
        if _FLOAT_COMPUTE in needed:
            needed.remove(_FLOAT_COMPUTE)
            each = self._for_each(_FLOAT_COMPUTE)
            needed += self._fewest(each, lambda some_of: mends([*needed, *some_of]))
        return [*needed, *kept]

    def apply(self, retreats: Sequence[Retreat], settings: Settings) -> Settings:
        given = dict(settings.given)
        wanted: dict[Unit, Options] = {}
        for retreat in retreats:
            if retreat is _FLOAT_COMPUTE:  # as rules, which win over a recipe's own
                wanted |= {each.jobs: each.options for each in self._for_each(retreat)}
            elif retreat.jobs:
                wanted[retreat.jobs] = retreat.options
            else:
                given |= retreat.options
        rules = (*settings.rules, *rules_for(self._plans, wanted))
        return replace(settings, given=given, rules=rules)

    def _error(self, retreats: Sequence[Retreat]) -> float:
        self._trials_left -= 1
        measured = self._trial(self.apply(retreats, self._settings))
        return measured.error if self._settings.is_control or measured.fault else 0.0

    def _graph_changes(self) -> list[Retreat]:
        """Those that would change something, the cheapest to live with first."""
        plans, settings = self._plans, self._settings
        applies = (
            (_KEEP_CACHE, settings.cache),
            (_FLOAT_COMPUTE, settings.target.HAS_MATMUL and self._for_each(_FLOAT_COMPUTE)),
            (_KEEP_ATTENTION, any(plan.attention.fused for plan in plans)),
            (_NO_FUSION, settings.fuse),
        )
        return [retreat for retreat, is_useful in applies if is_useful]

    def _for_each(self, retreat: Retreat) -> list[Retreat]:
        """The same for each node's weights that it would change."""
        units = [u for u in self._units if retreat is _KEEP_WEIGHT or u[0].compute == "int8"]
        return [retreat._replace(jobs=unit) for unit in units]

    def _weights_to_keep(self, changes: list[Retreat]) -> list[Retreat]:
        may_be_a_jump = not self._measured.fault or self._measured.changes_shape
        if may_be_a_jump and (op := _jumping_op(self._plans)):
            raise Unchecked(f"its outputs pass through {op}, so they jump at the smallest change")
        every = self._for_each(_KEEP_WEIGHT)
        kept = self._fewest(every, lambda some_of: self._error([*changes, *some_of]) <= _SOUND)
        if len(kept) == len(every):
            raise CheckFailed(
                f"the rewritten model {self._measured.trouble}, and neither unfusing nor float "
                f"compute nor leaving some of its weights in float mends that, so nothing was "
                "written. --no-check writes it all the same"
            )
        return kept

    def _fewest(
        self, retreats: list[Retreat], mends: Callable[[Sequence[Retreat]], bool]
    ) -> list[Retreat]:
        """Halve `retreats`, which mend the model together, down to those that are needed."""
        if len(retreats) <= 1 or self._trials_left <= 0:
            return list(retreats)
        first, second = retreats[: len(retreats) // 2], retreats[len(retreats) // 2 :]
        for half in (first, second):
            if mends(half):
                return self._fewest(half, mends)
        needed = self._fewest(first, lambda some_of: mends([*some_of, *second]))
        return needed + self._fewest(second, lambda some_of: mends([*needed, *some_of]))


def in_words(retreats: Sequence[Retreat]) -> list[str]:
    names: dict[str, list[str]] = {}
    for retreat in retreats:
        names.setdefault(retreat.words, []).extend(f"'{job.weight.name}'" for job in retreat.jobs)
    return [f"{words} {some(list(dict.fromkeys(own)), 3)}".strip() for words, own in names.items()]


def _jumping_op(plans: Sequence[Plan]) -> str | None:
    """The first op that makes a discrete choice from values that the weights affect.

    A router's choice among experts does not count: a changed one moves the output only a little.
    """
    for plan in (plan for plan in plans if not any(job.uses[0].routed for job in plan.jobs)):
        affected: set[Tensor] = {use.output for job in plan.jobs for use in job.uses}
        for node in plan.model.nodes():
            if not node.is_op(*ops.SHAPE_READERS) and not affected.isdisjoint(node.reads()):
                if node.is_op(*_JUMPING_OPS):
                    return node.op
                affected.update(tensor for tensor in node.outputs if tensor.name)
    return None
