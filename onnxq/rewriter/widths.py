"""The choice of a format for each weight: what there is to choose from, and its price and loss.

A size budget, a limit on the loss and the default all choose through this, and all end in rules
that a recipe can hold.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from onnxq.model.bundle import DECODER, EMBED, ENCODER, VISION, WITH_PAST
from onnxq.model.interface import Sample
from onnxq.quant import WeightFormat
from onnxq.rewriter.calibration.encoder_effect import kl_per_squared_error
from onnxq.rewriter.calibration.sensitivity import Format, Losses, Unit, measure_losses
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.rewriter.plan.formats import is_table, job_bytes
from onnxq.rewriter.settings import Options, Rule
from onnxq.rewriter.sharing import weight_digests

Choice = Mapping[Unit, Format]
Blocks = Mapping[int, Sequence[int]]  # for each width, its block sizes


def find_units(plans: Sequence[Plan], digests: Mapping[WeightJob, bytes]) -> list[Unit]:
    """The jobs that must get one format.

    Those of one node stay together, or it would fall apart. So do the copies of one weight in a
    model's graphs, or each would be stored.
    """
    linked: dict[object, list[WeightJob]] = defaultdict(list)
    for plan in plans:
        group_of = {job: group for group in plan.groups for job in group.jobs}
        for job in plan.jobs:
            linked[job.uses[0].routed or group_of[job]].append(job)
            linked[digests.get(job, job)].append(job)
    unit_of: dict[WeightJob, Unit] = {}
    for jobs in linked.values():
        joined = tuple(dict.fromkeys(other for job in jobs for other in unit_of.get(job, (job,))))
        unit_of |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(unit_of.values()))


def rules_for(plans: Sequence[Plan], wanted: Mapping[Unit, Options]) -> Iterator[Rule]:
    """The fewest rules that give each unit these options."""
    selectors: dict[tuple[str, tuple], dict[str, None]] = defaultdict(dict)
    for plan in plans:
        jobs, labels = set(plan.jobs), Counter(site.label for site in plan.sites)
        for unit, options in wanted.items():
            if part := [job for job in unit if job in jobs]:
                own = Counter(site.label for job in part for site in job.sites)
                is_exact = all(labels[label] == count for label, count in own.items())
                names = own if is_exact else [f"weight:{job.weight.name}" for job in part]
                selectors[plan.role, tuple(options.items())] |= dict.fromkeys(names)
    for (role, items), sites in selectors.items():
        graph = {"graph": role} if len(plans) > 1 else {}
        yield Rule({"sites": list(sites), **graph, **dict(items)})


class Widths:
    """The formats that are open to each unit, which differ only in what the user did not give.

    With `float_filters`, a Conv's or RNN's weight may also stay in float, which is the format None.
    """

    def __init__(self, plans: Sequence[Plan], blocks: Blocks, *, float_filters: bool) -> None:
        self._plans, self._settings = plans, plans[0].settings
        self._digests = weight_digests(plans)
        self._picked = {site: own for plan in plans for site, own in plan.picked.items()}
        # By default, scales are taken to fit in float16.
        self.scale_types: dict[WeightJob, dict[WeightFormat, np.dtype]] = {}
        self.candidates: dict[Unit, Sequence[Format]] = {}
        for unit in find_units(plans, self._digests):
            if unit[0].is_filter and float_filters:
                self.candidates[unit] = [unit[0].format, None]
            elif unpinned := tuple(job for job in unit if not job.pinned):
                self.candidates[unpinned] = self._formats(unpinned[0], blocks)

    def _formats(self, job: WeightJob, blocks: Blocks) -> list[WeightFormat]:
        settings, table = self._settings, is_table(job)
        own = {key: value for site in job.sites for key, value in self._picked[site].items()}
        given = settings.given
        widths = [b for b in blocks if settings.target.packing(WeightFormat(b)).bits == b]
        if "bits" in given and not table:
            widths = [job.format.bits]
        return [
            settings.weight_format({**own, "bits": bits, "block_size": size}, table=table)
            for bits in widths
            for size in ([given["block_size"]] if "block_size" in given else blocks.get(bits, [32]))
        ]

    @property
    def usual(self) -> Choice:
        """What the plans have now."""
        return {unit: unit[0].format for unit in self.candidates}

    def extreme(self, pick: Callable[..., Format]) -> Choice:
        """Each unit's smallest format if `pick` is `min`, or its largest if it is `max`."""
        return {u: pick(own, key=partial(self.bytes, u)) for u, own in self.candidates.items()}

    def bytes(self, unit: Unit, format: Format) -> int:
        stored = {self._digests.get(job, job): job for job in unit}.values()
        if format is None:
            return sum(job.weight.stored_bytes for job in stored)
        half, target = np.dtype(np.float16), self._settings.target
        types = (self.scale_types.get(job, {}).get(format, half) for job in stored)
        return sum(job_bytes(j, format, target, t) for j, t in zip(stored, types, strict=True))

    def total_bytes(self, choice: Choice) -> int:
        return sum(self.bytes(unit, format) for unit, format in choice.items())

    def rules(self, choice: Choice) -> Iterator[Rule]:
        changed = {u: f for u, f in choice.items() if any(f != job.format for job in u)}
        return rules_for(self._plans, {unit: _options(format) for unit, format in changed.items()})

    def losses(
        self,
        samples_of: Callable[[Plan], Sequence[Sample]],
        journal: Journal,
        *,
        quick: bool = False,
    ) -> Losses:
        """What each unit adds to the loss in each format, summed over the graphs that hold it."""
        losses = {unit: dict.fromkeys(own, 0.0) for unit, own in self.candidates.items()}
        first_with_role = {plan.role: plan for plan in reversed(self._plans)}
        # The decoder with a past repeats the one without, a token at a time.
        for plan in (plan for role, plan in first_with_role.items() if role != WITH_PAST):
            if not (samples := samples_of(plan)):
                continue
            factor, decoder = 1.0, first_with_role.get(DECODER)
            if plan.role in (ENCODER, EMBED, VISION) and decoder and (texts := samples_of(decoder)):
                factor = kl_per_squared_error(
                    plan.role, decoder.model, texts, plan.settings.provider
                )
            for unit, format, loss in self._measured(plan, samples, journal.part(plan.name), quick):
                losses[unit][format] += factor * loss
        return losses

    def _measured(
        self, plan: Plan, samples: Sequence[Sample], journal: Journal, quick: bool
    ) -> Iterator[tuple[Unit, Format, float]]:
        """Each format's loss at one graph's own output."""
        jobs = set(plan.jobs)
        parts = {unit: tuple(filter(jobs.__contains__, unit)) for unit in self.candidates}
        candidates = {part: self.candidates[unit] for unit, part in parts.items() if part}

        def measure() -> np.ndarray:
            losses = measure_losses(plan, candidates, samples, quick=quick)
            return np.array([loss for own in losses.values() for loss in own.values()])

        in_order = iter(journal.array("losses", measure).tolist())
        for unit in (unit for unit, part in parts.items() if part):
            for format in dict.fromkeys(self.candidates[unit]):
                yield unit, format, next(in_order)


def _options(format: Format) -> Options:
    if format is None:
        return {"skip": True}
    return {"bits": format.bits, "block_size": format.block_size, "symmetric": format.symmetric}
