"""Find the smallest file that is good enough, in few attempts.

One measurement of each weight's effect ranks all the choices of widths, from the smallest to the
widest. Its losses are only roughly in proportion to the figure that counts, so each attempt
corrects the proportion, and the next aims just inside the goal.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from onnxq.errors import InputError
from onnxq.quant import WeightFormat
from onnxq.rewriter.calibration.sensitivity import (
    Format,
    Losses,
    Unit,
    choose_formats,
    is_measurable,
)
from onnxq.rewriter.check.floors import LANGUAGE_MODEL
from onnxq.rewriter.check.reference import Reference
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.plan.formats import has_fast_odd_widths, is_table
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.widths import Blocks, Choice, Widths

_FAST_EVERYWHERE: Blocks = {4: (32,), 8: (32,)}
_FROM_4_BITS: Blocks = {4: (32,), 5: (32, 64), 6: (32, 64), 8: (32,)}
_FROM_2_BITS: Blocks = {2: (32,), 3: (32, 64), **_FROM_4_BITS, 4: (32, 64, 128)}

_AIM = 0.8  # of the allowed loss
_CLOSE = 0.7  # a file that loses less than this share may be larger than it need be
_MOST_CORRECTION = 32  # of the loss, from one attempt to the next
_ATTEMPTS, _ATTEMPTS_FOR_SMALLEST = 4, 6
_SLOW_PRICE = 2
_STEPS = 256  # sizes, from the smallest to the widest
_DOUBT = 0.2  # the share of an average linear's loss that each is given besides its own
# How much of a linear's own loss counts. A language model's is measured on one short text and
# before fitting, and SmolLM2 loses a fifth more if that is taken at its word.
_LANGUAGE_MODEL_TRUST = 0.25


class Search:
    """`plans` are of plain INT4. With `smallest`, fewer bits and more attempts may be used."""

    def __init__(
        self, plans: Sequence[Plan], reference: Reference, journal: Journal, *, smallest: bool
    ) -> None:
        blocks = _FROM_2_BITS if smallest else _FROM_4_BITS
        blocks = blocks if has_fast_odd_widths(plans) else _FAST_EVERYWHERE
        self._settings, self._smallest = plans[0].settings, smallest
        self._widths = widths = Widths(plans, blocks, float_filters=True)
        self._losses = _losses(widths, reference, journal)
        self._shuns_8_bits = blocks is _FROM_4_BITS
        # A language model has no loss to spare, so it spends all the bytes that plain INT4 took.
        keeps_size = reference.kind is LANGUAGE_MODEL and not smallest
        least = self._total(widths.usual if keeps_size else widths.extreme(min))
        most = max(self._total(widths.extreme(max)), least)
        self._budgets = np.geomspace(least + 1, most + 1, _STEPS).round().astype(int).tolist()

    def run(self, attempt: Callable[[Settings], float], usual_shortfall: float) -> Settings:
        """The smallest settings that met the goal; or if none did, the widest.

        `attempt` writes a file, and returns its loss as a multiple of the loss that is allowed.
        """
        failed, passed = -1, _STEPS  # the places among the budgets that bracket the answer
        loss, shortfall = self._loss(self._widths.usual), usual_shortfall
        for _ in range(_ATTEMPTS_FOR_SMALLEST if self._smallest else _ATTEMPTS):
            factor = np.clip(
                _AIM / (shortfall or math.ulp(1)), 1 / _MOST_CORRECTION, _MOST_CORRECTION
            )
            place = self._first_within(loss * factor)
            if not failed < place < passed:
                place = (failed + passed + 1) // 2
            choice = self._choice(place)
            loss, shortfall = self._loss(choice), attempt(self._settings_for(choice))
            failed, passed = (failed, place) if shortfall <= 1 else (place, passed)
            is_settled = shortfall <= 1 and (shortfall >= _CLOSE or not self._smallest)
            if is_settled or passed - failed == 1:
                break
        return self._settings_for(self._choice(min(passed, _STEPS - 1)))

    def _first_within(self, loss: float) -> int:
        places = range(_STEPS - 1)
        return bisect_left(places, True, key=lambda at: self._loss(self._choice(at)) <= loss)

    def _choice(self, place: int) -> Choice:
        return choose_formats(self._losses, self._budgets[place], self._price)

    def _price(self, unit: Unit, format: Format) -> int:
        """Its bytes. Where 6 bits can be had, a linear of 8 pays for being slower as well."""
        is_linear = not unit[0].is_filter and not is_table(unit[0])
        is_slow = self._shuns_8_bits and is_linear and format is not None and format.is_fine
        return self._widths.bytes(unit, format) * (_SLOW_PRICE if is_slow else 1)

    def _total(self, choice: Choice) -> int:
        return sum(self._price(unit, format) for unit, format in choice.items())

    def _loss(self, choice: Choice) -> float:
        return sum(self._losses[unit].get(format, 0.0) for unit, format in choice.items())

    def _settings_for(self, choice: Choice) -> Settings:
        return self._settings.with_rules(self._widths.rules(choice))


def _losses(widths: Widths, reference: Reference, journal: Journal) -> Losses:
    """As measured, and drawn towards the mean, since few samples measure them.

    A weight whose effect cannot be measured, as in a subgraph, is taken to be an average one.
    """
    losses = {unit: dict.fromkeys(own, 0.0) for unit, own in widths.candidates.items()}
    with suppress(InputError):  # the graph cannot be run in pieces
        losses = widths.losses(lambda plan: reference.samples_of(plan.role), journal, quick=True)

    def size(unit: Unit) -> int:
        return widths.bytes(unit, unit[0].format)

    measured = {unit for unit in losses if is_measurable(unit) and any(losses[unit].values())}
    linears = [u for u in losses if u in measured and not u[0].is_filter and not is_table(u[0])]
    total = sum(losses[unit].get(unit[0].format, 0.0) for unit in linears)
    density = total / sum(map(size, linears)) if total else 1 / sum(map(size, losses), 1)
    trust = _LANGUAGE_MODEL_TRUST if reference.kind is LANGUAGE_MODEL else 1.0
    for unit, own in losses.items():
        for format in filter(None, own):
            average = density * size(unit) * _relative_loss(format)
            if unit not in measured:
                own[format] = average
            elif unit in linears:
                own[format] = trust * own[format] + (1 + _DOUBT - trust) * average
    return losses


def _relative_loss(format: WeightFormat) -> float:
    """Each bit halves the error, and a longer block adds a little."""
    return 4.0 ** (4 - format.bits) * (format.block_length(1, 32) / 32) ** 0.3
