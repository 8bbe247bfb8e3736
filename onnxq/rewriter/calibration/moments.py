"""What a linear layer's inputs say about how its weight should be rounded.

X is the layer's input in the float model and X̂ its input in the model quantized so far. GPTQ
needs the Hessian X̂ᵀX̂. Drift correction first moves the weight so that X̂ gives the output that
X gave, which takes the correlation of X̂ with the error that has built up.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np
from scipy import linalg

_RIDGES = (0.01, 0.1, 1.0)
_FOLDS = 4  # the last chooses the ridge
_CHUNK_ROWS = 2048
_JUDGED_OUTPUTS = 192
_HELD_OUT_SHARE, _MOST_HELD_OUT = 8, 512  # an eighth of the rows


@dataclass
class Moments:
    """Sums over rows, with the last fold apart from the rest: their first axis has length 2."""

    rows: int
    hessians: np.ndarray  # X̂ᵀX̂
    errors: np.ndarray  # X̂ᵀE, where E is what the layer's output lacks
    held_inputs: np.ndarray  # the rows of X̂ that are in no sum, and judge the result
    held_errors: np.ndarray  # the same rows of E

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
    held = min(rows // _HELD_OUT_SHARE, _MOST_HELD_OUT)
    size = int(np.clip((rows - held) // (2 * _FOLDS), 1, _CHUNK_ROWS))
    chunks = _chunks(batches, chain([held], repeat(size)))

    def lacking(inputs: np.ndarray, *drifts: np.ndarray) -> np.ndarray:
        output = drifts[0] @ weight.T if drifts else np.zeros((len(inputs), n), np.float32)
        return output + drifts[1] if len(drifts) == 2 else output

    held_out = next(chunks)
    for index, (inputs, *drifts) in enumerate(chunks):
        fold = int(index % _FOLDS == _FOLDS - 1)
        hessians[fold] += inputs.T @ inputs
        if len(drifts) == 2:
            errors[fold] += inputs.T @ lacking(inputs, *drifts)
        elif drifts:  # multiplying by the weight once, at the end, is cheaper for a wide layer
            crossed[fold] += inputs.T @ drifts[0]
    if crossed.any():
        errors += crossed @ weight.T
    return Moments(rows, hessians, errors, held_out[0].copy(), lacking(*held_out))


def pooled(parts: Sequence[Moments], n: int) -> Moments:
    """For a weight of `n` outputs that meets all these inputs, and corrects no drift."""
    hessians = np.sum([part.hessians for part in parts], axis=0)
    inputs = np.concatenate([part.held_inputs for part in parts])
    rows, no_errors = sum(part.rows for part in parts), np.zeros((len(inputs), n), np.float32)
    return Moments(rows, hessians, np.zeros((2, 0, 0)), inputs, no_errors)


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


def drift_correction(moments: Moments) -> np.ndarray:
    """The [N, K] change to the weight that best takes the error back, by ridge regression.

    Much of that error is noise, and a layer that learns it passes more on. So the ridge and the
    length of the step are those that do best on the last fold; with no gain there, it is zero.
    """
    (fitted, last_fold), errors = moments.hessians, moments.errors
    if not errors.any() or not fitted.any():
        return np.zeros_like(errors[0].T)
    judged = errors[:, :, :: max(errors.shape[2] // _JUDGED_OUTPUTS, 1)]
    best_gain, best_ridge, best_step = 0.0, _RIDGES[-1], 0.0
    for ridge in _RIDGES:
        change = _ridge_solve(fitted, judged[0], ridge)
        slope = float(np.vdot(change, judged[1]))
        curvature = float(np.vdot(change, last_fold @ change))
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
