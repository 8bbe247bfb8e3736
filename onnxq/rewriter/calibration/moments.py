"""What a linear layer's inputs say about how its weight should be rounded.

X is the layer's input in the float model and X̂ its input in the model quantized so far. GPTQ
needs the Hessian X̂ᵀX̂. Drift correction first moves the weight so that X̂ gives the output that
X gave, which takes the correlation of X̂ with the error that has built up.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

_RIDGES = (0.01, 0.1, 1.0)
_FOLDS = 4  # one is held out
_CHUNK_ROWS = 2048
_JUDGED_OUTPUTS = 192


@dataclass
class Moments:
    """Sums over rows, with the held-out fold apart from the rest: the first axis has length 2."""

    rows: int
    hessians: np.ndarray  # X̂ᵀX̂
    errors: np.ndarray  # X̂ᵀE, where E is what the layer's output lacks

    @property
    def hessian(self) -> np.ndarray:
        return self.hessians.sum(axis=0)

    @property
    def damping(self) -> float:
        """The fewer rows there are for each channel, the less the Hessian is to be trusted."""
        return 0.005 + 0.4 * len(self.hessians[0]) / max(self.rows, 1)


def measure(batches: Iterable[list[np.ndarray]], rows: int, weight: np.ndarray) -> Moments:
    """Each batch is [X̂], [X̂, X − X̂] or [X̂, X − X̂, R − R̂], with `rows` rows in all.

    R is a tensor that the output is added to: its error, too, is for this layer to take back.
    """
    n, k = weight.shape
    hessians, crossed = np.zeros((2, k, k), np.float32), np.zeros((2, k, k), np.float32)
    errors = np.zeros((2, k, n), np.float32)
    size = int(np.clip(rows // (2 * _FOLDS), 1, _CHUNK_ROWS))
    for index, (inputs, *drifts) in enumerate(_chunks(batches, size)):
        fold = int(index % _FOLDS == _FOLDS - 1)
        hessians[fold] += inputs.T @ inputs
        if len(drifts) == 2:
            errors[fold] += inputs.T @ (drifts[0] @ weight.T + drifts[1])
        elif drifts:  # multiplying by the weight once, at the end, is cheaper for a wide layer
            crossed[fold] += inputs.T @ drifts[0]
    if crossed.any():
        errors += crossed @ weight.T
    return Moments(rows, hessians, errors)


def _chunks(batches: Iterable[list[np.ndarray]], size: int) -> Iterator[list[np.ndarray]]:
    """The same rows, regrouped `size` at a time."""
    pending: list[list[np.ndarray]] = []
    count = 0
    for batch in batches:
        pending.append(batch)
        count += len(batch[0])
        if count >= size:
            joined = [np.concatenate(parts) for parts in zip(*pending, strict=True)]
            whole = count - count % size
            for start in range(0, whole, size):
                yield [part[start : start + size] for part in joined]
            pending, count = [[part[whole:] for part in joined]], count - whole
    if count:
        yield [np.concatenate(parts) for parts in zip(*pending, strict=True)]


def drift_correction(moments: Moments) -> np.ndarray:
    """The [N, K] change to the weight that best takes the error back, by ridge regression.

    Much of that error is noise, and a layer that learns it passes more on. So the ridge and the
    length of the step are those that do best on the held-out rows; with no gain there, it is zero.
    """
    (fitted, held_out), errors = moments.hessians, moments.errors
    if not errors.any() or not fitted.any():
        return np.zeros_like(errors[0].T)
    judged = errors[:, :, :: max(errors.shape[2] // _JUDGED_OUTPUTS, 1)]
    best_gain, best_ridge, best_step = 0.0, _RIDGES[-1], 0.0
    for ridge in _RIDGES:
        change = _ridge_solve(fitted, judged[0], ridge)
        slope = float(np.vdot(change, judged[1]))
        curvature = float(np.vdot(change, held_out @ change))
        step = min(max(slope / curvature, 0.0), 1.0) if curvature > 0 else 0.0
        gain = step * (2 * slope - step * curvature)
        if gain > best_gain:
            best_gain, best_ridge, best_step = gain, ridge, step
    return best_step * _ridge_solve(moments.hessian, errors.sum(axis=0), best_ridge).T


def _ridge_solve(hessian: np.ndarray, right: np.ndarray, ridge: float) -> np.ndarray:
    # The typical channel's share keeps a nearly dead one from getting huge weights.
    energy = np.diag(hessian)
    damped = hessian + np.diag(ridge * (energy + np.median(energy[energy > 0])))
    return linalg.cho_solve(linalg.cho_factor(damped, overwrite_a=True), right)
