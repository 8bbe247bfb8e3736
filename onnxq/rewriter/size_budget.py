"""Spend a size budget: choose each weight's format, as rules that a recipe can hold."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from onnxq.errors import InputError
from onnxq.graph.storage import all_nodes
from onnxq.model.bundle import DECODER, ENCODER, WITH_PAST, Bundle
from onnxq.model.shared_data import SharedStore
from onnxq.quant import WeightFormat
from onnxq.quant.format import BLOCK_SIZES
from onnxq.quant.quantizer import scale_types
from onnxq.rewriter.automatic import freely_scaled, weighed_jobs
from onnxq.rewriter.calibration import choose_formats, measure_losses
from onnxq.rewriter.calibration.encoder_effect import kl_per_squared_error
from onnxq.rewriter.calibration.stages import why_not_calibrated
from onnxq.rewriter.destination import Destination
from onnxq.rewriter.emitting import emit, plain_graphs
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.options import flag
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, WeightJob, make_plans
from onnxq.rewriter.plan.formats import TABLE_SITES, job_bytes
from onnxq.rewriter.quantizing import Calibration, blank_weights
from onnxq.rewriter.settings import Options, Rule, Settings
from onnxq.rewriter.sharing import weight_digests

# Jobs that get one format: those of one node, and their copies in the model's other graphs.
Unit = tuple[WeightJob, ...]
Choice = Mapping[Unit, WeightFormat]
Losses = dict[Unit, dict[WeightFormat, float]]

# Calibration writes the tensors in another order than the trial, which moves their padding.
_SLACK_BYTES_A_WEIGHT = 64
# The CPU kernel rounds activations in the weight's blocks, so long ones would spoil a fine width.
_BLOCK_CHOICES = {
    2: BLOCK_SIZES,
    3: BLOCK_SIZES,
    4: BLOCK_SIZES,
    5: (32, 64),
    6: (32, 64),
    8: (32,),
}


def spend_budget(
    bundle: Bundle, plans: list[Plan], destination: Destination, calibration: Calibration
) -> list[Plan]:
    """Plans that fit `max_size`, whose settings have rules in its place."""
    budget = Budget(bundle, plans, destination)
    if not any(plan.needs_data for plan in plans):  # it fits, and no format is open to choice
        return plans
    return budget.plans_for(budget.choose(budget.losses(calibration)))


def _candidate_formats(job: WeightJob, settings: Settings, own: Options) -> list[WeightFormat]:
    """The formats to choose among. They differ only in what the user left open."""
    if any(map(why_not_calibrated, job.uses)):  # its effect cannot be measured
        return [job.format]
    is_table = any(site.name in TABLE_SITES for site in job.sites)
    given = settings.given
    widths = [b for b in _BLOCK_CHOICES if settings.target.packing(WeightFormat(b)).bits == b]
    if "bits" in given and not is_table:
        widths = [job.format.bits]
    return [
        settings.weight_format({**own, "bits": bits, "block_size": size}, table=is_table)
        for bits in widths
        for size in ([given["block_size"]] if "block_size" in given else _BLOCK_CHOICES[bits])
    ]


def _units(plans: Sequence[Plan], digests: Mapping[WeightJob, bytes]) -> list[Unit]:
    """The jobs that are open to choice.

    Those of one node stay together, or it would fall apart. So do the copies of one weight, or each
    would be stored.
    """
    linked: dict[object, list[WeightJob]] = defaultdict(list)
    for plan in plans:
        group_of = {job: group for group in plan.groups for job in group.jobs}
        for job in (job for job in plan.jobs if not job.pinned):
            linked[job.uses[0].routed or group_of[job]].append(job)
            linked[digests.get(job, job)].append(job)
    unit_of: dict[WeightJob, Unit] = {}
    for jobs in linked.values():
        joined = tuple(dict.fromkeys(other for job in jobs for other in unit_of.get(job, (job,))))
        unit_of |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(unit_of.values()))


def _further_function_bytes(scaled: onnx.ModelProto, plain: onnx.ModelProto) -> int:
    """Like products share a function. If only some get scales, the others need one of their own."""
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
        self._digests = weight_digests(plans)
        picked = {site: own for plan in plans for site, own in plan.picked.items()}
        self._candidates = {}
        for unit in _units(plans, self._digests):
            sites = unit[0].sites
            own = {key: value for site in sites for key, value in picked.get(site, {}).items()}
            self._candidates[unit] = _candidate_formats(unit[0], settings, own)
        formats = {job: formats for unit, formats in self._candidates.items() for job in unit}
        self._scale_types = {
            job: scale_types(job.weight.values(), formats.get(job, [job.format]))
            for plan in plans
            for job in plan.jobs
        }
        self._smallest = {
            unit: min(formats, key=partial(self._bytes, unit))
            for unit, formats in self._candidates.items()
        }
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
        usual = {unit: unit[0].format for unit in losses}
        formats = dict.fromkeys(format for own in losses.values() for format in own)
        plain = [
            {
                unit: format if format in losses[unit] else mixed[unit]
                for unit, format in wish.items()
            }
            for wish in (usual, *(dict.fromkeys(losses, format) for format in formats))
        ]
        better = sorted((choice for choice in plain if loss(choice) < loss(mixed)), key=loss)
        return next(filter(self._fits, better), mixed)

    def plans_for(self, choice: Choice) -> list[Plan]:
        settings = self._settings.with_defaults()
        given = {**settings.given, "calibration": settings.calibration}
        del given["max_size"]
        rules = (*settings.rules, *self._rules(choice))
        settings = replace(settings, given=given, rules=rules, flags=frozenset())
        return make_plans(plain_graphs(self._bundle, settings), settings)

    def _mixed(self, losses: Losses) -> Choice:
        least = self._weight_bytes(self._smallest)
        spare = self._limit - self._least_size
        # Mixed formats need more nodes and longer rules, so only a trial tells the real size.
        while spare > 0:
            choice = choose_formats(losses, least + spare, self._bytes)
            excess = self._file_size(choice) - self._limit
            if excess <= 0:
                return choice
            spare = self._weight_bytes(choice) - least - excess
        return self._smallest

    def _fits(self, choice: Choice) -> bool:
        return self._weight_bytes(choice) < self._limit and self._file_size(choice) <= self._limit

    def _weight_bytes(self, choice: Choice) -> int:
        return sum(self._bytes(unit, format) for unit, format in choice.items())

    def losses(self, calibration: Calibration) -> Losses:
        """What each unit adds to the loss in each format, summed over the graphs that hold it."""
        losses = {unit: dict.fromkeys(own, 0.0) for unit, own in self._candidates.items()}
        first_with_role = {plan.role: plan for plan in reversed(self._plans)}
        # The decoder with a past repeats the one without, a token at a time.
        for plan in (plan for role, plan in first_with_role.items() if role != WITH_PAST):
            if not plan.needs_data:
                continue
            factor, decoder = 1.0, first_with_role.get(DECODER)
            if plan.role == ENCODER and decoder and decoder.needs_data:
                samples = calibration.samples(decoder)
                factor = kl_per_squared_error(decoder.model, samples, plan.settings.provider)
            for unit, format, loss in self._measured(plan, calibration):
                losses[unit][format] += factor * loss
        return losses

    def _measured(
        self, plan: Plan, calibration: Calibration
    ) -> Iterator[tuple[Unit, WeightFormat, float]]:
        """Each format's loss at one graph's own output."""
        jobs = set(plan.jobs)
        parts = {unit: tuple(filter(jobs.__contains__, unit)) for unit in self._candidates}
        candidates = {part: self._candidates[unit] for unit, part in parts.items() if part}
        samples = calibration.samples(plan)

        def measure() -> np.ndarray:
            losses = measure_losses(
                plan.model,
                candidates,
                samples,
                channel_scales=plan.channel_scales,
                provider=plan.settings.provider,
            )
            return np.array([loss for own in losses.values() for loss in own.values()])

        in_order = iter(calibration.journal_of(plan).array("losses", measure).tolist())
        for unit in (unit for unit, part in parts.items() if part):
            for format in dict.fromkeys(self._candidates[unit]):
                yield unit, format, next(in_order)

    def _bytes(self, unit: Unit, format: WeightFormat) -> int:
        stored = {self._digests.get(job, job): job for job in unit}.values()
        target = self._settings.target
        return sum(job_bytes(job, format, target, self._scale_types[job][format]) for job in stored)

    def _file_size(self, choice: Choice) -> int:
        """An upper bound, whichever inputs calibration goes on to scale."""
        scaled = self._trial(choice, scaled=True)
        size = scaled.total_size + _SLACK_BYTES_A_WEIGHT * len(self._scale_types)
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
            for job, types in self._scale_types.items()
            if types[formats.get(job, job.format)] == np.float32
        }

        def blank(plan: Plan) -> Iterator[Quantized]:
            also_scaled = freely_scaled(plan, weighed_jobs(plan))
            for job, weight, input_scale in blank_weights(plan, wide, also_scaled):
                yield job, weight, input_scale if scaled else None

        store, names = self._destination.unwritten_store(), self._destination.names
        emit(self._bundle, self.plans_for(choice), names, store, Calibration(Journal()), blank)
        return store

    def _rules(self, choice: Choice) -> Iterator[Rule]:
        """One for each format that is new to a graph."""
        selectors: dict[tuple[str, WeightFormat], dict[str, None]] = defaultdict(dict)
        for plan in self._plans:
            jobs, labels = set(plan.jobs), Counter(site.label for site in plan.sites)
            for unit, format in choice.items():
                part = [job for job in unit if job in jobs]
                if any(format != job.format for job in part):
                    own = Counter(site.label for job in part for site in job.sites)
                    is_exact = all(labels[label] == count for label, count in own.items())
                    names = own if is_exact else [f"weight:{job.weight.name}" for job in part]
                    selectors[plan.role, format] |= dict.fromkeys(names)
        for (role, format), sites in selectors.items():
            graph = {"graph": role} if len(self._plans) > 1 else {}
            width = {"bits": format.bits, "block_size": format.block_size}
            yield Rule({"sites": list(sites), **graph, **width, "symmetric": format.symmetric})
