"""Fit each activation's 8-bit grid: the range at which rounding and clipping lose least in all."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxq.graph import Tensor
from onnxq.graph.ir import only_reader, other_input
from onnxq.quant.static_grid import StaticGrid
from onnxq.rewriter.calibration.convolutions.equalizing import channel_factors, error_costs
from onnxq.rewriter.calibration.convolutions.profiles import Profile
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.plan.records import IntegerOp

_SHARES = np.geomspace(1, 1 / 8, 37)  # of the range that was seen
# Only each item's peak is known, so it stands for this many clipped values, and for this share of
# the item's positions besides.
_CLIPPED_VALUES, _CLIPPED_SHARE = 8, 0.01
_MOST_GROWTH = 3  # of a channel's peak, on inputs that calibration did not see
# Below these, the function is 0 or next to it.
_FLAT_BELOW = {"HardSwish": -3.0, "Gelu": -5.0, "Sigmoid": -10.0, "Mish": -10.0}


def fit_grids(plan: Plan, profiles: Mapping[Tensor, Profile]) -> dict[Tensor, StaticGrid]:
    ops, is_signed = plan.integer_ops, plan.settings.target.FOLLOWS_TENSORRT
    makers = {op.output: op for op in ops}
    profiles = _without_idle_lows(ops, profiles)
    costs = error_costs(ops, profiles)
    if plan.settings.channel_scales is False:
        factors = {tensor: np.ones_like(cost) for tensor, cost in costs.items()}
    else:
        factors = channel_factors(ops, profiles, costs)

    grids: dict[Tensor, StaticGrid] = {}
    for tensor, profile in profiles.items():  # in the order that they are computed
        maker, own = makers.get(tensor), factors[tensor]
        if maker and maker.keeps_grid:
            grids[tensor] = grids[maker.inputs[0]]
            continue
        low, high = _best_range(profile, own, costs[tensor], is_signed)
        if maker:
            high = min(high, maker.result.ceiling * own.min())
        grids[tensor] = StaticGrid.spanning(low, high, own, is_signed)
    return grids


def _without_idle_lows(
    ops: Sequence[IntegerOp], profiles: Mapping[Tensor, Profile]
) -> dict[Tensor, Profile]:
    """A tensor may be clipped at the value under which its readers give the same result."""
    least: dict[Tensor, float | np.ndarray] = {t: _flat_below(t) for t in profiles}
    for op in (op for op in ops if op.node.is_op("Add") and op.result.rectifier):
        for tensor in filter(only_reader, op.inputs):
            least[tensor] = -profiles[other_input(op.node, tensor)].highs.max(axis=0)
    return {t: replace(own, lows=np.maximum(own.lows, least[t])) for t, own in profiles.items()}


def _flat_below(tensor: Tensor) -> float:
    """Where the activation function that alone reads a tensor comes to 0; else minus infinity."""
    functions = [node for node in tensor.outputs if node.is_op(*_FLAT_BELOW, "HardSigmoid")]
    if len(functions) != 1 or tensor.is_output:
        return -np.inf
    (function,) = functions
    others = (node for node in tensor.outputs if node is not function)
    # SiLU and HardSwish are often spelled as a gate and a Mul.
    if not all(node.is_op("Mul") and function.outputs[0] in node.inputs for node in others):
        return -np.inf
    if not function.is_op("HardSigmoid"):
        return _FLAT_BELOW[function.op]
    slope, offset = function.attrs.get("alpha", 0.2), function.attrs.get("beta", 0.5)
    return min(-offset / slope, 0) if slope > 0 else -np.inf


def _with_unseen(peaks: np.ndarray) -> np.ndarray:
    """One more item, which beats each channel's record by as much as that beat the runner-up."""
    second, first = np.sort(peaks, axis=0)[[max(len(peaks) - 2, 0), -1]]
    growth = first / np.maximum(second, first / _MOST_GROWTH + np.finfo(float).tiny)
    return np.vstack([peaks, first * growth])


def _best_range(
    profile: Profile, factors: np.ndarray, costs: np.ndarray, is_signed: bool
) -> tuple[float, float]:
    """Of the values times their factors."""
    costs = costs / factors**2
    rounded = len(profile.highs) * profile.positions * (costs @ profile.nonzero)
    sides = [_with_unseen(-profile.lows) * factors, _with_unseen(profile.highs) * factors]
    ends = [side.max() * _SHARES for side in sides]
    below, above = (
        np.array([np.sum(np.maximum(side - end, 0) ** 2 @ costs) for end in own])
        for side, own in zip(sides, ends, strict=True)
    )
    spans = 2 * np.maximum.outer(*ends) if is_signed else np.add.outer(*ends)
    clipped = _CLIPPED_VALUES + _CLIPPED_SHARE * profile.positions
    losses = rounded * (spans / 255) ** 2 / 12 + clipped * np.add.outer(below, above)
    lower, upper = np.unravel_index(losses.argmin(), losses.shape)
    return -ends[0][lower], ends[1][upper]
