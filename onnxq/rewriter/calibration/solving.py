"""Quantize the weights that read one input, given its moments, and keep what does better."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from onnxq.quant import QuantizedWeight, WeightFormat, quantize_rows
from onnxq.quant.gptq import Factors, channel_scales, expected_cost, factorize, gptq, searched_block
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.calibration.moments import Moments
from onnxq.rewriter.plan import WeightJob

# Channel scales cost a multiplication at run time, so they must take this share off the error.
_LEAST_SCALING_GAIN = 0.03
_SCALING_ROWS = 1024  # of a weight, that its columns' sizes are taken from


class Calibrated(NamedTuple):
    job: WeightJob
    weight: QuantizedWeight
    input_scale: np.ndarray | None = None  # [K]; the weight expects its input multiplied by this

    def effective(self) -> np.ndarray:
        """The [N, K] float weight that does the same."""
        matrix = self.weight.dequantize()
        return matrix if self.input_scale is None else matrix * self.input_scale


def uncalibrated(job: WeightJob) -> Calibrated:
    name = f"'{job.weight.name}'"
    return Calibrated(job, quantize_rows(job.weight.values(), job.format, name=name))


def solve(
    jobs: list[WeightJob], rows: np.ndarray, moments: Moments, may_scale: bool
) -> tuple[list[Calibrated], bool]:
    """The jobs' results, and whether calibration won. `rows` is their weights, stacked."""
    plain = [uncalibrated(job) for job in jobs]
    # Sizes are planned from the float weights, so their scales' type holds whatever drift does.
    scale_types = [result.weight.scales.dtype for result in plain]
    fitted = fit_weights(jobs, rows, moments, scale_types, may_scale)
    wins = _held_out_loss(fitted, rows, moments) <= _held_out_loss(plain, rows, moments)
    return (fitted if wins else plain), wins


@np.errstate(over="ignore", invalid="ignore")
def _held_out_loss(results: list[Calibrated], rows: np.ndarray, moments: Moments) -> float:
    """Infinite or NaN if a weight leaves the range of the model's type."""
    loss, first = 0.0, 0
    for result in results:
        for chunk in row_chunks(result.weight.n, result.weight.k):
            outputs = slice(first + chunk.start, first + chunk.stop)
            stored = result.weight.dequantize_rows(chunk).astype(result.job.uses[0].dtype)
            scale = 1 if result.input_scale is None else result.input_scale
            change = stored.astype(np.float32) * scale - rows[outputs]
            misses = moments.held_inputs @ change.T - moments.held_errors[:, outputs]
            loss += float(np.square(misses, dtype=np.float64).sum())
        first += result.weight.n
    return loss


def fit_weights(
    jobs: list[WeightJob],
    rows: np.ndarray,
    moments: Moments,
    scale_types: list[np.dtype],
    may_scale: bool,
    quick: bool = False,
) -> list[Calibrated]:
    if moments.correction is not None:
        rows = rows + moments.correction
    parts = np.split(rows, np.cumsum([job.weight.n for job in jobs])[:-1])
    factor = cache(partial(factorize, moments.hessian, damping=moments.damping))
    factors = [factor(searched_block(job.format, job.weight.n, job.weight.k)) for job in jobs]

    input_scale = None
    if may_scale and all(job.can_scale for job in jobs):
        input_scale = paying_input_scale([job.format for job in jobs], parts, factors)
    results = []
    for job, part, own, dtype in zip(jobs, parts, factors, scale_types, strict=True):
        if input_scale is not None:
            scales = 1 / input_scale.astype(np.float32)
            part, own = part * scales, own.scaled(scales)
        round_to = partial(gptq, quick=True) if quick else gptq
        results.append(Calibrated(job, round_to(part, own, job.format, dtype), input_scale))
    return results


def paying_input_scale(
    formats: list[WeightFormat], parts: list[np.ndarray], factors: list[Factors]
) -> np.ndarray | None:
    """A factor for the input that these weights share, if it is worth its multiplication."""
    if all(format.is_fine for format in formats):
        return None
    step = max(sum(map(len, parts)) // _SCALING_ROWS, 1)
    parts = [part[::step] for part in parts]
    whole_rows = formats[0].block_size in ("channel", "tensor")
    scales = channel_scales(np.concatenate(parts), factors[0], whole_rows=whole_rows)
    plain = scaled = 0.0
    for format, part, own in zip(formats, parts, factors, strict=True):
        plain += expected_cost(part, own, format)
        scaled += expected_cost(part * scales, own.scaled(scales), format)
    return (1 / scales).astype(np.float16) if scaled < (1 - _LEAST_SCALING_GAIN) * plain else None
