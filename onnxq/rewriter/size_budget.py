"""Spend a size budget: choose each weight's format, as rules that a recipe can hold."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx

from onnxq.errors import InputError
from onnxq.graph import Model
from onnxq.graph.save import Store
from onnxq.graph.storage import all_nodes
from onnxq.model.interface import Sample
from onnxq.quant import WeightFormat
from onnxq.quant.format import BLOCK_SIZES
from onnxq.quant.quantizer import scale_types
from onnxq.rewriter import quantizing
from onnxq.rewriter.automatic import freely_scaled, provider_of, weighed_jobs
from onnxq.rewriter.calibration import choose_formats, measure_losses
from onnxq.rewriter.calibration.stages import why_not_calibrated
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.options import flag
from onnxq.rewriter.passes.pipeline import apply_plan
from onnxq.rewriter.plan import Plan, WeightJob, make_plan
from onnxq.rewriter.plan.formats import TABLE_SITES, job_bytes, stored_packing
from onnxq.rewriter.plan.selection import pick_sites
from onnxq.rewriter.settings import Options, Rule, Settings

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


def _candidate_formats(job: WeightJob, settings: Settings, own: Options) -> list[WeightFormat]:
    """The formats to choose among. They differ only in what the user left open."""
    if any(map(why_not_calibrated, job.uses)):  # its effect cannot be measured
        return [job.format]
    is_table = any(site.name in TABLE_SITES for site in job.sites)
    given = settings.options
    widths = [
        b for b in _BLOCK_CHOICES if stored_packing(WeightFormat(b), settings.target).bits == b
    ]
    if "bits" in given and not is_table:
        widths = [job.format.bits]
    return [
        settings.weight_format({**own, "bits": bits, "block_size": size}, table=is_table)
        for bits in widths
        for size in ([given["block_size"]] if "block_size" in given else _BLOCK_CHOICES[bits])
    ]


def _units(plan: Plan) -> list[Unit]:
    """The jobs that are open to choice. Those of one node stay together, or it would fall apart."""
    group_of = {job: group for group in plan.groups for job in group.jobs}
    units = defaultdict(list)
    for job in (job for job in plan.jobs if not job.pinned):
        units[job.uses[0].routed or group_of[job]].append(job)
    return list(map(tuple, units.values()))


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

    def __init__(self, model: Model, plan: Plan, data_name: str | None) -> None:
        self._model, self._plan, self._data_name = model, plan, data_name
        self._limit: int = plan.settings.options["max_size"]
        picked, _ = pick_sites(model, plan.sites, plan.settings)
        self._candidates = {}
        for unit in _units(plan):
            sites = unit[0].sites
            own = {key: value for site in sites for key, value in picked.get(site, {}).items()}
            self._candidates[unit] = _candidate_formats(unit[0], plan.settings, own)
        formats = {job: formats for unit, formats in self._candidates.items() for job in unit}
        self._scale_types = {
            job: scale_types(job.weight.values(), formats.get(job, [job.format]))
            for job in plan.jobs
        }
        self._smallest = {
            unit: min(formats, key=partial(self._bytes, unit))
            for unit, formats in self._candidates.items()
        }
        self._least_size = self._file_size(self._smallest)
        if self._least_size > self._limit:
            given = [flag(name) for name in ("bits", "block_size") if name in plan.settings.options]
            condition = f" with this {' and '.join(given)}" if given else ""
            raise InputError(
                f"--max-size cannot be met{condition}: the smallest size possible is "
                f"{-(-self._least_size // 1000) / 1000} MB ({self._least_size:,} bytes)"
            )

    def spend(self, samples: list[Sample], journal: Journal) -> tuple[Model, Plan]:
        """A plan that fits, whose settings have rules in place of the budget."""
        losses = self._losses(samples, journal)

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
        choice = next(filter(self._fits, better), mixed)
        return make_plan(self._model, self._settings(choice))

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

    def _losses(self, samples: list[Sample], journal: Journal) -> Losses:
        def measure() -> np.ndarray:
            losses = measure_losses(
                self._model,
                self._candidates,
                samples,
                channel_scales=self._plan.channel_scales,
                provider=provider_of(self._plan),
            )
            return np.array([loss for own in losses.values() for loss in own.values()])

        in_order = iter(journal.array("losses", measure).tolist())
        return {unit: {f: next(in_order) for f in own} for unit, own in self._candidates.items()}

    def _bytes(self, unit: Unit, format: WeightFormat) -> int:
        target = self._plan.settings.target
        return sum(job_bytes(job, format, target, self._scale_types[job][format]) for job in unit)

    def _file_size(self, choice: Choice) -> int:
        """An upper bound, whichever inputs calibration goes on to scale."""
        scaled, size = self._trial(choice, scaled=True)
        if self._plan.channel_scales and scaled.functions:
            size += _further_function_bytes(scaled, self._trial(choice, scaled=False)[0])
        return size

    def _trial(self, choice: Choice, *, scaled: bool) -> tuple[onnx.ModelProto, int]:
        """A rewrite with blank weights, and its bytes, which are counted and not written."""
        model, trial = make_plan(Model(self._model.proto), self._settings(choice))
        formats = {job: format for unit, format in choice.items() for job in unit}
        wide = {
            job.weight.name
            for job in self._plan.jobs
            if self._scale_types[job][formats.get(job, job.format)] == np.float32
        }
        data = Store(self._data_name)
        results = quantizing.blank_weights(
            trial, wide, freely_scaled(trial, weighed_jobs(model, trial))
        )
        if not scaled:
            results = ((job, weight, None) for job, weight, _ in results)
        proto = apply_plan(
            model, trial, results, quantizing.static_ranges(model, trial, None), data
        )
        return proto, proto.ByteSize() + data.size + _SLACK_BYTES_A_WEIGHT * len(trial.jobs)

    def _settings(self, choice: Choice) -> Settings:
        labels = Counter(site.label for site in self._plan.sites)
        selectors: dict[WeightFormat, list[str]] = defaultdict(list)
        for unit, format in choice.items():
            if any(format != job.format for job in unit):
                own = Counter(site.label for job in unit for site in job.sites)
                is_exact = all(labels[label] == count for label, count in own.items())
                selectors[format] += own if is_exact else [f"weight:{j.weight.name}" for j in unit]
        rules = [
            Rule(
                {
                    "sites": sites,
                    "bits": f.bits,
                    "block_size": f.block_size,
                    "symmetric": f.symmetric,
                }
            )
            for f, sites in selectors.items()
        ]
        settings = self._plan.settings.with_defaults()
        options = {**settings.options, "calibration": settings.calibration}
        del options["max_size"]
        return Settings(options, (*settings.rules, *rules))
