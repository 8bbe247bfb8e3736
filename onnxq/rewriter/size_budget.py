"""Spend a size budget: choose the formats that lose least, and hold the file to the byte."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxq.errors import InputError
from onnxq.graph.storage import all_nodes
from onnxq.model.bundle import Bundle
from onnxq.model.shared_data import SharedStore
from onnxq.quant.format import BLOCK_SIZES
from onnxq.quant.quantizer import scale_types
from onnxq.rewriter.automatic import freely_scaled, smoothed_jobs, weighed_jobs
from onnxq.rewriter.calibration.sensitivity import Losses, choose_formats, is_measurable
from onnxq.rewriter.destination import Destination
from onnxq.rewriter.emitting import emit, plain_graphs
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.options import flag
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, make_plans
from onnxq.rewriter.quantizing import Calibration, blank_weights
from onnxq.rewriter.widths import Blocks, Choice, Widths

# Calibration writes the tensors in another order than the trial, which moves their padding.
_SLACK_BYTES_A_WEIGHT = 64
# The CPU kernel rounds activations in the weight's blocks, so long ones would spoil a fine width.
_BLOCKS: Blocks = {**dict.fromkeys((2, 3, 4), BLOCK_SIZES), 5: (32, 64), 6: (32, 64), 8: (32,)}


def spend_budget(
    bundle: Bundle, plans: list[Plan], destination: Destination, calibration: Calibration
) -> list[Plan]:
    """Plans that fit `max_size`, whose settings have rules in its place."""
    budget = Budget(bundle, plans, destination)
    if not any(plan.needs_data for plan in plans):  # it fits, and no format is open to choice
        return plans
    losses = budget.widths.losses(calibration.samples, calibration.journal)
    return budget.plans_for(budget.choose(losses))


def _further_function_bytes(scaled: onnx.ModelProto, plain: onnx.ModelProto) -> int:
    """MatMuls of one form share a function. If only some get channel scales, they need two."""
    ours, theirs = (
        [node.overload for node in all_nodes(proto.graph.node) if node.overload]
        for proto in (scaled, plain)
    )
    callers = Counter(ours)
    further = {other for own, other in zip(ours, theirs, strict=True) if callers[own] > 1}
    return sum(f.ByteSize() for f in plain.functions if f.overload in further - callers.keys())


class Budget:
    """Made before the slow work, so that a budget which cannot be met is refused at once."""

    def __init__(self, bundle: Bundle, plans: Sequence[Plan], destination: Destination) -> None:
        self._bundle, self._plans, self._destination = bundle, plans, destination
        self._settings = settings = plans[0].settings
        self._limit = settings.max_size or 0
        self.widths = widths = Widths(plans, _BLOCKS, float_filters=False)
        widths.candidates |= {u: [u[0].format] for u in widths.candidates if not is_measurable(u)}
        formats = {job: own for unit, own in widths.candidates.items() for job in unit}
        for job in (job for plan in plans for job in plan.jobs):
            own = list(filter(None, formats.get(job, [job.format])))
            widths.scale_types[job] = scale_types(job.weight.values(), own)
        self._smallest = widths.extreme(min)
        self._least_size = self._file_size(self._smallest)
        if self._least_size > self._limit:
            given = [flag(name) for name in ("bits", "block_size") if name in settings.given]
            condition = f" with this {' and '.join(given)}" if given else ""
            raise InputError(
                f"--max-size cannot be met{condition}: the smallest size possible is "
                f"{-(-self._least_size // 1000) / 1000} MB ({self._least_size:,} bytes)"
            )

    def choose(self, losses: Losses) -> Choice:
        """The formats that lose least and fit."""

        def loss(choice: Choice) -> float:
            return sum(losses[unit][format] for unit, format in choice.items())

        mixed = self._mixed(losses)
        # Each further format brings a function of its own, which a small model may not repay.
        formats = dict.fromkeys(format for own in losses.values() for format in own)
        plain = [
            {
                unit: format if format in losses[unit] else mixed[unit]
                for unit, format in wish.items()
            }
            for wish in (self.widths.usual, *(dict.fromkeys(losses, format) for format in formats))
        ]
        better = sorted((choice for choice in plain if loss(choice) < loss(mixed)), key=loss)
        return next(filter(self._fits, better), mixed)

    def plans_for(self, choice: Choice) -> list[Plan]:
        settings = self._settings.with_rules(self.widths.rules(choice))
        given = {**settings.given, "calibration": settings.calibration}
        del given["max_size"]
        settings = replace(settings, given=given)
        return make_plans(plain_graphs(self._bundle, settings), settings)

    def _mixed(self, losses: Losses) -> Choice:
        least = self.widths.total_bytes(self._smallest)
        spare = self._limit - self._least_size
        # Mixed formats need more nodes and longer rules, so only a trial tells the real size.
        while spare > 0:
            choice = choose_formats(losses, least + spare, self.widths.bytes)
            excess = self._file_size(choice) - self._limit
            if excess <= 0:
                return choice
            spare = self.widths.total_bytes(choice) - least - excess
        return self._smallest

    def _fits(self, choice: Choice) -> bool:
        limit = self._limit
        return self.widths.total_bytes(choice) < limit and self._file_size(choice) <= limit

    def _file_size(self, choice: Choice) -> int:
        """An upper bound, whichever inputs calibration goes on to scale."""
        scaled = self._trial(choice, scaled=True)
        size = scaled.total_size + _SLACK_BYTES_A_WEIGHT * len(self.widths.scale_types)
        has_functions = any(proto.functions for proto in scaled.graphs.values())
        if has_functions and any(plan.channel_scales for plan in self._plans):
            plain = self._trial(choice, scaled=False)
            size += sum(map(_further_function_bytes, scaled.graphs.values(), plain.graphs.values()))
        return size

    def _trial(self, choice: Choice, *, scaled: bool) -> SharedStore:
        """A rewrite with blank weights, whose bytes are counted and not written."""
        formats = {job: format for unit, format in choice.items() for job in unit}
        wide = {
            job.weight.name
            for job, types in self.widths.scale_types.items()
            if types[formats.get(job) or job.format] == np.float32
        }

        def blank(plan: Plan) -> Iterator[Quantized]:
            also_scaled = {*freely_scaled(plan, weighed_jobs(plan)), *smoothed_jobs(plan)}
            for job, weight, input_scale in blank_weights(plan, wide, also_scaled):
                if job.format.bounds_pairs:  # codes that suit int8 take more nodes than others
                    weight.codes[...] = weight.packing.middle
                yield job, weight, input_scale if scaled else None

        store, names = self._destination.unwritten_store(), self._destination.names
        emit(self._bundle, self.plans_for(choice), names, store, Calibration(Journal()), blank)
        return store
