"""What each channel of the tensors around the Convs holds, on the calibration data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Tensor
from onnxq.model.interface import Sample
from onnxq.rewriter.calibration.ranges import tensor_values
from onnxq.rewriter.plan import Plan

# The samples that are used: about 64 photos' worth, which is more of smaller inputs.
_INPUT_VALUES, _FEWEST_SAMPLES, _MOST_SAMPLES = 10_000_000, 16, 256


@dataclass
class Profile:
    lows: np.ndarray  # [items, channels]: each item's extremes, widened to hold 0
    highs: np.ndarray
    means: np.ndarray  # [channels]
    energy: np.ndarray  # [channels]: the mean square
    nonzero: np.ndarray  # [channels]: the share of values, which are those that rounding moves
    positions: float  # in one channel of an item

    @property
    def peaks(self) -> np.ndarray:
        return np.maximum(self.highs, -self.lows).max(axis=0)


def enough_samples(samples: Sequence[Sample]) -> Sequence[Sample]:
    values = sum(np.size(array) for array in samples[0].values())
    return samples[: np.clip(_INPUT_VALUES // max(values, 1), _FEWEST_SAMPLES, _MOST_SAMPLES)]


def measure_profiles(plan: Plan, samples: Sequence[Sample]) -> dict[Tensor, Profile]:
    tensors = [tensor for op in plan.integer_ops for tensor in (*op.inputs, op.output)]
    found = tensor_values(plan.model, tensors, samples, plan.settings.provider)
    return {tensor: _profile(tensor, arrays) for tensor, arrays in found}


def _by_channel(array: np.ndarray) -> np.ndarray:
    """[items, channels, positions], in float32."""
    return array.reshape(*array.shape[:2], -1).astype(np.float32, copy=False)


def _profile(tensor: Tensor, arrays: Iterable[np.ndarray]) -> Profile:
    lows, highs, sums, squares, nonzero, count = [], [], [], [], [], 0
    for values in (_by_channel(array) for array in arrays if array.size):
        lows.append(values.min(axis=2, initial=0))
        highs.append(values.max(axis=2, initial=0))
        sums.append(np.einsum("icp->c", values))
        squares.append(np.einsum("icp,icp->c", values, values))
        nonzero.append(np.count_nonzero(values, axis=(0, 2)))
        count += len(values) * values.shape[2]
    if not count:
        raise InputError(f"'{tensor.name}' is empty on the calibration data")
    low, high = (np.concatenate(ends, dtype=np.float64) for ends in (lows, highs))
    means, energy, share = np.array([sums, squares, nonzero], np.float64).sum(axis=1) / count
    if not np.isfinite(energy).all():
        raise InputError(f"'{tensor.name}' holds NaN or infinity on the calibration data")
    return Profile(low, high, means, energy, share, count / len(low))
