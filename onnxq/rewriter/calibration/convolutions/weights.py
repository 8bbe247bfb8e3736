"""Round a Conv's weight against the patches of input that it gets, and correct its bias."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxq.graph import Node
from onnxq.quant import QuantizedWeight, WeightFormat, quantize_rows
from onnxq.quant.gptq import factorize, gptq
from onnxq.quant.static_grid import StaticGrid
from onnxq.quant.weight import stack_rows
from onnxq.rewriter.calibration.moments import measure
from onnxq.rewriter.passes.convolutions import FittedConv
from onnxq.rewriter.plan import WeightJob

_PATCHES, _MOST_PATCH_VALUES = 6144, 25_000_000
_FEWEST_FITTED_INPUTS = 32  # to a channel; a depthwise Conv's few have little to make up with


def fit_conv(job: WeightJob, grid: StaticGrid, inputs: Sequence[np.ndarray]) -> FittedConv:
    """`inputs` has the Conv's input for each sample, which will be rounded to `grid`."""
    (use,), factors = job.uses, _by_row(job, grid.factors)
    groups, kernel = use.node.attrs.get("group", 1), use.shape[2:]
    count = math.ceil(min(_PATCHES, _MOST_PATCH_VALUES / (groups * use.k)) / len(inputs))
    parts = [_patches(x, use.node, kernel, count, seed) for seed, x in enumerate(inputs)]
    exact = np.concatenate(parts)
    rounded = grid.round(exact)

    original = job.weight.values().astype(np.float32)
    rows = original / factors
    # With fewer patches than inputs, they say too little to be worth the time.
    if job.format.needs_data and _FEWEST_FITTED_INPUTS <= use.k <= len(exact) and groups < use.n:
        scaled = rounded * grid.factors.astype(np.float32)[:, None]
        by_group = scaled.reshape(len(scaled), groups, -1).swapaxes(0, 1)
        pairs = zip(np.split(rows, groups), by_group, strict=True)
        codes = stack_rows([_fitted(own, patches, job.format) for own, patches in pairs])
    else:
        codes = quantize_rows(rows, _unclipped(job.format))
    effective = codes.dequantize() * factors

    def mean_output(weight: np.ndarray, patches: np.ndarray) -> np.ndarray:
        means = patches.mean(axis=0, dtype=np.float64).reshape(groups, -1)
        return np.einsum("gnk,gk->gn", weight.reshape(groups, -1, use.k), means).ravel()

    shift = mean_output(original, exact) - mean_output(effective, rounded)
    error, norm = (float(np.square(a, dtype=float).sum()) for a in (effective - original, original))
    return FittedConv(replace(codes, squared_error=error, squared_norm=norm), shift)


def trial_weight(job: WeightJob, grid: StaticGrid, means: np.ndarray) -> np.ndarray:
    """An [N, K] weight with about the error that `fit_conv` will leave, found quickly.

    It lacks the part of the error that the bias will take back, which acts on the input's `means`.
    """
    factors, original = _by_row(job, grid.factors), job.weight.values().astype(np.float32)
    rows = original / factors
    error = quantize_rows(rows, _unclipped(job.format)).dequantize() - rows
    along = _by_row(job, means) * factors
    along /= np.maximum(np.linalg.norm(along, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    error -= along * np.sum(error * along, axis=1, keepdims=True)
    return original + error * factors


def _by_row(job: WeightJob, channels: np.ndarray) -> np.ndarray:
    """A number for each input channel, laid out as the [N, K] weight is."""
    (use,) = job.uses
    groups = use.node.attrs.get("group", 1)
    columns = np.repeat(channels.astype(np.float32), math.prod(use.shape[2:]))
    return np.repeat(columns.reshape(groups, -1), use.n // groups, axis=0)


def _unclipped(format: WeightFormat) -> WeightFormat:
    """A grid that clips has less squared error, but weakens a channel's strongest responses."""
    return replace(format, method="rtn")


def _fitted(rows: np.ndarray, patches: np.ndarray, format: WeightFormat) -> QuantizedWeight:
    """The bias will take back the mean of the error, so the patches' mean does not count."""
    moments = measure([[patches - patches.mean(axis=0)]], len(patches), rows, hold_out=False)
    factors = factorize(moments.hessian, None, moments.damping)
    return gptq(rows, factors, _unclipped(format), np.dtype(np.float32))


def _patches(
    x: np.ndarray, conv: Node, kernel: tuple[int, ...], count: int, seed: int
) -> np.ndarray:
    """What the Conv multiplies at up to `count` random positions, as [count, channels, taps]."""
    rank = len(kernel)
    strides, dilations = (conv.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    extents = (np.array(kernel) - 1) * dilations + 1
    pads = _padding(conv, np.array(x.shape[2:]), extents, np.array(strides))
    padded = np.pad(x, [(0, 0), (0, 0), *pads.T]) if pads.any() else x
    windows = sliding_window_view(padded, tuple(extents), tuple(range(2, 2 + rank)))
    steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
    windows = np.moveaxis(windows[tuple(steps)], 1, 1 + rank)  # [items, *output, channels, *kernel]
    places = windows.shape[: 1 + rank]
    chosen = np.random.default_rng(seed).permutation(math.prod(places))[:count]
    patches = windows[np.unravel_index(np.sort(chosen), places)]
    return patches.reshape(len(chosen), x.shape[1], math.prod(kernel)).astype(np.float32)


def _padding(conv: Node, sizes: np.ndarray, extents: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """[2, axes]: before and after."""
    mode = conv.attrs.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return np.reshape(conv.attrs.get("pads", [0] * 2 * len(sizes)), (2, -1))
    total = np.maximum((-(-sizes // strides) - 1) * strides + extents - sizes, 0)
    halves = [total // 2, total - total // 2]
    return np.stack(halves if mode == "SAME_UPPER" else halves[::-1])
