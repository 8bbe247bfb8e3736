"""Produce each job's quantized weight: from the model, a checkpoint or calibration data."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model, Tensor
from onnxq.quant import QuantizedWeight, quantize_rows
from onnxq.quant.quantizer import NotFinite
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.automatic import channel_weights, provider_of
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.passes.activations import Ranges
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.terminal import progress

if TYPE_CHECKING:
    from onnxq.rewriter.calibration.channels import Channels

Statistics = dict[WeightJob, dict[str, Any]]

_SAMPLE_OPTIONS = ("tokenizer", "seed", "blend", "provider")


def load_calibration(
    model: Model, plan: Plan, *, check_only: bool = False, journal: Journal | None = None
) -> Any:
    """The calibration samples, or None if nothing in the plan needs any."""
    settings = plan.settings
    if settings.calibration is None or not plan.needs_data:
        return None
    from onnxq.rewriter.calibration import load_samples

    _check_finite(plan.jobs)  # else it would surface much later, as NaN in some activation
    given = {name: value for name, value in settings.options.items() if name in _SAMPLE_OPTIONS}
    return load_samples(
        model, settings.calibration, check_only=check_only, journal=journal, **given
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


def static_ranges(model: Model, plan: Plan, samples: Any) -> Ranges:
    """The range of each tensor that gets a static scale; a stand-in if there are no samples."""
    tensors = plan.static_tensors
    if not tensors or samples is None:
        return dict.fromkeys(tensors, (-1.0, 1.0))
    from onnxq.rewriter.calibration import activation_ranges

    return activation_ranges(model, tensors, samples, provider_of(plan))


def quantized_weights(
    model: Model, plan: Plan, samples: Any, statistics: Statistics, journal: Journal | None = None
) -> Iterator[Quantized]:
    """Each job's result, with its statistics recorded on the way."""
    for job, weight, input_scale in _results(model, plan, samples, journal or Journal()):
        statistics[job] = weight.statistics() | {
            "scale_type": weight.scales.dtype,
            "least_scale": float(weight.scales.min()),
        }
        yield job, weight, input_scale


def _results(model: Model, plan: Plan, samples: Any, journal: Journal) -> Iterator[Quantized]:
    weighed = channel_weights(model, plan, journal)
    jobs = [job for group in plan.groups for job in group.jobs if not job.calibrated]
    with progress("Quantizing", sum(job.weight.n * job.weight.k for job in jobs)) as advance:
        for job in jobs:
            weight = job.weight
            if job.ready:
                yield job, job.ready.load(), None
            else:
                yield _quantized(job, weighed.get(job))
            advance(weight.n * weight.k)
    calibrated = [job for job in plan.jobs if job.calibrated]
    if calibrated:
        from onnxq.rewriter.calibration import calibrated_weights

        yield from calibrated_weights(
            model,
            calibrated,
            samples,
            channel_scales=plan.channel_scales,
            provider=provider_of(plan),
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
    for job in (job for group in plan.groups for job in group.jobs):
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
