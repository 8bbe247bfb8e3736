"""What a linear layer's inputs say about how its weight should be rounded.

X is the layer's input in the float model and X̂ its input in the model quantized so far. GPTQ
needs the Hessian X̂ᵀX̂. Drift correction first moves the weight so that X̂ gives the output that
X gave, which takes the correlation of X̂ with the error that has built up.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, repeat

import numpy as np
from scipy import linalg
from scipy.linalg import blas

_RIDGES = (0.01, 0.1, 1.0)
_FOLDS = 4  # the last chooses the ridge
_CHUNK_ROWS = 2048
_JUDGED_OUTPUTS = 192
_HELD_OUT_SHARE, _MOST_HELD_OUT = 8, 512  # an eighth of the rows
_MIRRORED_ROWS = 256


@dataclass
class Moments:
    """Sums over a layer's inputs. E is the float model's output less that of X̂ times the weight."""

    rows: int
    hessian: np.ndarray  # X̂ᵀX̂
    held_inputs: np.ndarray  # the rows of X̂ that are in no sum, and judge the result
    held_errors: np.ndarray  # the same rows of E
    correction: np.ndarray | None = None  # [N, K], to add to the weight, if drift is worth that

    @property
    def damping(self) -> float:
        """The fewer rows there are for each channel, the less the Hessian is to be trusted."""
        return 0.005 + 0.4 * len(self.hessian) / max(self.rows, 1)


def measure(
    batches: Iterable[list[np.ndarray]], rows: int, weight: np.ndarray, hold_out: bool = True
) -> Moments:
    """Each batch is [X̂], [X̂, X − X̂] or [X̂, X − X̂, R − R̂], with `rows` rows in all.

    R is a tensor that the output is added to: its error, too, is for this layer to take back.
    Raises FloatingPointError if a value is not finite.
    """
    n, k = weight.shape
    held = min(rows // _HELD_OUT_SHARE, _MOST_HELD_OUT) if hold_out else 0
    size = int(np.clip((rows - held) // (2 * _FOLDS), 1, _CHUNK_ROWS))
    chunks = _chunks(batches, chain([held], repeat(size)))

    def lacking(inputs: np.ndarray, *drifts: np.ndarray) -> np.ndarray:
        if not drifts or not len(inputs):
            return np.zeros((len(inputs), n), np.float32)
        output = _times(drifts[0], weight)
        return output + drifts[1] if len(drifts) == 2 else output

    held_out = [part.copy() for part in next(chunks)]
    has_drift = len(held_out) > 1
    # For a layer with many outputs, it is cheaper to multiply by the weight once, at the end.
    defers = len(held_out) == 2 and k < 2 * n
    # A wide layer's sums take a gigabyte each, so they grow in place. The last fold is apart.
    hessians = [np.zeros((k, k), np.float32, "F") for _ in range(1 + has_drift)]
    errors = [np.zeros((k, k if defers else n), np.float32, "F") for _ in range(2 * has_drift)]
    for index, (inputs, *drifts) in enumerate(chunks):
        fold = int(has_drift and index % _FOLDS == _FOLDS - 1)
        blas.ssyrk(1, inputs.T, 1, hessians[fold], overwrite_c=True)
        if has_drift:
            right = drifts[0] if defers else lacking(inputs, *drifts)
            blas.sgemm(1, inputs.T, right.T, 1, errors[fold], trans_b=True, overwrite_c=True)
    held_errors = lacking(*held_out)
    totals = (*map(np.diag, hessians), *errors, held_out[0], held_errors)
    if not all(np.isfinite(total).all() for total in totals):
        raise FloatingPointError
    hessians = list(map(_mirrored, hessians))
    moments = Moments(rows, hessians[0], held_out[0], held_errors)
    if has_drift:
        judged = slice(None, None, max(n // _JUDGED_OUTPUTS, 1))
        some = [_times(part, weight[judged]) if defers else part[:, judged] for part in errors]
        ridge, step = _best_ridge(*hessians, *some)
        moments.hessian += hessians.pop()
        errors[0] += errors[1]
        if step:
            change = step * _ridge_solve(moments.hessian.copy(), errors[0], ridge)
            moments.correction = _times(weight, change) if defers else change.T
    return moments


def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ right.T in SciPy's BLAS. NumPy has its own, and taking turns halves the speed."""
    return blas.sgemm(1, right.T, left.T, trans_a=True).T


def _mirrored(upper: np.ndarray) -> np.ndarray:
    """Fill in a symmetric matrix of Fortran order, in place, and return it in C order."""
    for first in range(0, len(upper), _MIRRORED_ROWS):
        band, later = slice(first, first + _MIRRORED_ROWS), slice(first + _MIRRORED_ROWS, None)
        upper[band, band] += np.triu(upper[band, band], 1).T
        upper[later, band] = upper[band, later].T
    return upper.T


def pooled(parts: Sequence[Moments], n: int) -> Moments:
    """For a weight of `n` outputs that meets all these inputs, and corrects no drift."""
    hessian = reduce(np.add, (part.hessian for part in parts))
    inputs = np.concatenate([part.held_inputs for part in parts])
    no_errors = np.zeros((len(inputs), n), np.float32)
    return Moments(sum(part.rows for part in parts), hessian, inputs, no_errors)


def _chunks(
    batches: Iterable[list[np.ndarray]], sizes: Iterator[int]
) -> Iterator[list[np.ndarray]]:
    """The same rows, regrouped in these sizes. The last group may be short."""
    pending: list[list[np.ndarray]] = []
    count, size = 0, next(sizes)
    for batch in batches:
        pending.append(batch)
        count += len(batch[0])
        if count >= size:
            joined = [np.concatenate(parts) for parts in zip(*pending, strict=True)]
            while count >= size:
                yield [part[:size] for part in joined]
                joined, count, size = [part[size:] for part in joined], count - size, next(sizes)
            pending = [joined]
    if count:
        yield [np.concatenate(parts) for parts in zip(*pending, strict=True)]


def _best_ridge(
    hessian: np.ndarray, fold_hessian: np.ndarray, errors: np.ndarray, fold_errors: np.ndarray
) -> tuple[float, float]:
    """The ridge and the step length with which the other folds best predict the last one.

    Much of the error is noise, and a layer that learns it passes more on. With no gain on the last
    fold, the step is zero.
    """
    best_gain, best = 0.0, (0.0, 0.0)
    if not errors.any() or not np.diag(hessian).any():
        return best
    for ridge in _RIDGES:
        change = _ridge_solve(hessian.copy(), errors, ridge)
        slope = float(np.sum(change * fold_errors))
        curvature = float(np.sum(change * _times(fold_hessian, change.T)))
        step = min(max(slope / curvature, 0.0), 1.0) if curvature > 0 else 0.0
        gain = step * (2 * slope - step * curvature)
        if gain > best_gain:
            best_gain, best = gain, (ridge, step)
    return best


def _ridge_solve(hessian: np.ndarray, right: np.ndarray, ridge: float) -> np.ndarray:
    """Overwrites the Hessian."""
    # The typical channel's share keeps a nearly dead one from getting huge weights.
    energy = np.diag(hessian)
    hessian[np.diag_indices_from(hessian)] += ridge * (energy + np.median(energy[energy > 0]))
    factor = linalg.cho_factor(hessian.T, lower=True, overwrite_a=True, check_finite=False)
    return linalg.cho_solve(factor, right, check_finite=False)
