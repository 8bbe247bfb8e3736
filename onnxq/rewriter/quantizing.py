"""Produce each job's quantized weight: from the model, a checkpoint or calibration data."""

from __future__ import annotations

import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Tensor
from onnxq.model.interface import Sample
from onnxq.quant import QuantizedWeight, quantize_rows
from onnxq.quant.quantizer import NotFinite
from onnxq.quant.static_grid import StaticGrid
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.automatic import channel_weights
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.passes.activations import Ranges
from onnxq.rewriter.passes.convolutions import FittedConv, FittedOps
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.rewriter.recipes import recipe_text
from onnxq.rewriter.settings import BUILT_IN, Settings
from onnxq.terminal import progress

if TYPE_CHECKING:
    from onnxq.rewriter.calibration.channels import Channels

Statistics = dict[WeightJob, dict[str, Any]]


class Calibration:
    """Each graph's samples and journal. Samples are loaded once, when a plan first needs them."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._samples: dict[str, list[Sample]] = {}

    def journal_of(self, plan: Plan) -> Journal:
        """For choosing its codes. The steps are its own, since the check may discard the result."""
        return self.journal_of_attempt(plan.settings).part(plan.name)

    def journal_of_attempt(self, settings: Settings) -> Journal:
        journal = self.journal.part(f"{zlib.crc32(recipe_text(settings).encode()):08x}")
        journal.steps = []
        return journal

    def samples(self, plan: Plan) -> list[Sample]:
        """Empty if nothing in the plan needs any."""
        if plan.needs_data and plan.name not in self._samples:
            self._samples[plan.name] = self._load(plan, check_only=False)
        return self._samples.get(plan.name, [])

    def check(self, plan: Plan) -> None:
        """Refuse the data that `samples` would, without the slow work."""
        if plan.needs_data and plan.name not in self._samples:
            self._load(plan, check_only=True)

    def _load(self, plan: Plan, *, check_only: bool) -> list[Sample]:
        from onnxq.rewriter.calibration import load_samples
        from onnxq.rewriter.calibration.quick import built_in_samples

        settings = plan.settings
        assert settings.calibration is not None
        _check_finite(plan.jobs)  # else it would surface much later, as NaN in some activation
        if settings.calibration == BUILT_IN:
            return built_in_samples(plan.model, settings.tokenizer)
        return load_samples(
            plan.model,
            settings.calibration,
            tokenizer=settings.tokenizer,
            seed=settings.seed,
            check_only=check_only,
            blend=settings.blend,
            provider=settings.provider,
            journal=self.journal.part(plan.name),
            part="fitted" if settings.hold_out else "all",
        )


def _check_finite(jobs: Iterable[WeightJob]) -> None:
    for job in (job for job in jobs if not job.ready):
        values = job.weight.values()
        if not all(np.isfinite(values[rows]).all() for rows in row_chunks(*values.shape)):
            raise _not_finite(job)


def _not_finite(job: WeightJob) -> InputError:
    name = job.weight.name
    return InputError(
        f"weight '{name}' holds NaN or infinity. To leave it as it is: --exclude 'weight:{name}'"
    )


def static_ranges(plan: Plan, samples: Sequence[Sample] = ()) -> Ranges:
    """The range of each tensor that gets a static scale; a stand-in if there are no samples."""
    tensors = plan.static_tensors
    if not tensors or not samples:
        return dict.fromkeys(tensors, (-1.0, 1.0))
    from onnxq.rewriter.calibration import activation_ranges

    return activation_ranges(plan.model, tensors, samples, plan.settings.provider)


def fitted_convolutions(plan: Plan, samples: Sequence[Sample], statistics: Statistics) -> FittedOps:
    """The integer ops' grids and weights; stand-ins of the same size if there are no samples."""
    if not plan.integer_ops or not samples:
        return _blank_convolutions(plan)
    from onnxq.rewriter.calibration.convolutions import fit_convolutions

    fitted = fit_convolutions(plan, samples)
    for job, conv in fitted.convs.items():
        statistics[job] = conv.weight.statistics() | {"least_scale": 1.0}
    return fitted


def _blank_convolutions(plan: Plan) -> FittedOps:
    """Of random numbers, as equal tensors would be stored once."""
    random, is_signed = np.random.default_rng(0), plan.settings.target.FOLLOWS_TENSORRT
    grids, convs = {}, {}
    for op in plan.integer_ops:
        for tensor in (*op.inputs, op.output):
            size = (tensor.shape or (None, None))[1]
            factors = 1 + random.random(size if isinstance(size, int) else 1)
            grids[tensor] = StaticGrid.spanning(-1, 1, factors, is_signed)
        if op.job:
            n, k, bits = op.job.weight.n, op.job.weight.k, op.job.format.bits
            codes = random.integers(2**bits, size=(n, k), dtype=np.uint8)
            weight = QuantizedWeight(codes, 1 + random.random((n, 1)), None, bits, k, k)
            convs[op.job] = FittedConv(weight, np.zeros(n))
    return FittedOps(grids, convs)


def quantized_weights(
    plan: Plan, samples: Sequence[Sample], statistics: Statistics, journal: Journal
) -> Iterator[Quantized]:
    """Each job's result, with its statistics recorded on the way."""
    for job, weight, input_scale in _results(plan, samples, journal):
        statistics[job] = weight.statistics() | {
            "scale_type": weight.scales.dtype,
            "least_scale": float(weight.scales.min()),
        }
        yield job, weight, input_scale


def _streamed_jobs(plan: Plan) -> list[WeightJob]:
    """Those that are stored one by one. An integer Conv's weight is written with its grids."""
    return [job for group in plan.groups for job in group.jobs if not job.integer]


def _results(plan: Plan, samples: Sequence[Sample], journal: Journal) -> Iterator[Quantized]:
    weighed = channel_weights(plan, journal)
    jobs = [job for job in _streamed_jobs(plan) if not job.calibrated]
    with progress("Quantizing", sum(job.weight.n * job.weight.k for job in jobs)) as advance:
        for job in jobs:
            weight = job.weight
            if job.ready:
                yield job, job.ready.load(), None
            else:
                yield _quantized(job, weighed.get(job))
            advance(weight.n * weight.k)
    calibrated = [job for job in plan.matrix_jobs if job.calibrated]
    if quick := [job for job in calibrated if job.format.method == "quick"]:
        from onnxq.rewriter.calibration.quick import quickly_fitted

        source = "built-in" if plan.settings.calibration == BUILT_IN else "calibration"
        journal.note(f"Fitted the codes to the {source} text, by the quick method.")
        provider = plan.settings.provider
        yield from quickly_fitted(
            plan.model, quick, samples, channel_scales=plan.channel_scales, provider=provider
        )
    if calibrated := [job for job in calibrated if job.format.method != "quick"]:
        from onnxq.rewriter.calibration import calibrated_weights

        yield from calibrated_weights(
            plan.model,
            calibrated,
            samples,
            channel_scales=plan.channel_scales,
            provider=plan.settings.provider,
            journal=journal,
        )


def _quantized(job: WeightJob, channels: Channels | None) -> Quantized:
    values = job.weight.values()
    costs, input_scale = channels or (None, None)
    if input_scale is not None:
        values = np.divide(values, input_scale, dtype=np.float32, casting="unsafe")
    try:
        return job, quantize_rows(values, job.format, costs=costs), input_scale
    except NotFinite:
        raise _not_finite(job) from None


def blank_weights(
    plan: Plan, wide_scales: Container[str] = (), also_scaled: Container[WeightJob] = ()
) -> Iterator[Quantized]:
    """Results of the right sizes, to measure the output without reading the weights.

    `wide_scales` names the weights whose scales are float32. Every input that calibration might
    scale is taken to be scaled, and so are those of `also_scaled`.
    """
    inputs: dict[Tensor, int] = {}
    for job in _streamed_jobs(plan):
        format, n, k = job.format, job.weight.n, job.weight.k
        length, packing = format.block_length(n, k), format.packing
        grid = (1, 1) if format.block_size == "tensor" else (n, -(-k // length))
        codes = np.zeros((n, packing.byte_count(k)), np.uint8)
        scales = np.zeros(grid, np.float32 if job.weight.name in wide_scales else np.float16)
        zeros = None if format.symmetric else np.zeros(grid, np.uint8)
        input_scale = None
        if job in also_scaled or (plan.channel_scales and job.calibrated and job.can_scale):
            # Distinct for each input, as equal vectors would be stored once.
            number = inputs.setdefault(job.uses[0].input, len(inputs))
            input_scale = np.full(k, number % 2**16, np.uint16).view(np.float16)
        weight = QuantizedWeight(codes, scales, zeros, format.bits, length, k, packing.shares_bytes)
        yield job, weight, input_scale
