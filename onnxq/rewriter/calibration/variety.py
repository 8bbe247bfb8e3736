"""How much of the calibration data is new, and how much only repeats the rest."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import entr

from onnxq.errors import InputError
from onnxq.model.interface import IDS, MASK, Sample

_CONTEXT = 16  # a token is a repeat if it has been seen after the same so many
_FEWEST_TOKENS = 8  # that a text must in effect use, unless the vocabulary is tiny


def novel_share(samples: Sequence[Sample], vocabulary: int | None) -> float:
    """The share of tokens, or of the most varied input's rows, that repeat no other."""
    first = samples[0]
    if IDS not in first:
        return max((_novel_rows(samples, key) for key in first), default=1.0)
    # Beside tokens, other integers are masks, positions and types, which say nothing new.
    features = [key for key, array in first.items() if array.dtype.kind == "f" and key != MASK]
    return max([_novel_tokens(samples, vocabulary), *(_novel_rows(samples, k) for k in features)])


def _novel_tokens(samples: Sequence[Sample], vocabulary: int | None) -> float:
    texts = [text for sample in samples for text in _texts(sample) if len(text)]
    if not texts:
        raise InputError("the calibration data is all padding: its attention_mask is 0 throughout")
    padded = (np.pad(text, (_CONTEXT, 0), constant_values=-1) for text in texts)
    contexts = np.concatenate([sliding_window_view(text, _CONTEXT + 1) for text in padded])
    # A few tokens in any order, or unmarked padding, still show the model next to nothing.
    _, counts = np.unique(contexts[:, -1], return_counts=True)
    in_effect = float(np.exp(entr(counts / len(contexts)).sum()))
    if in_effect < min(_FEWEST_TOKENS, (vocabulary or np.inf) / 8):
        return in_effect / len(contexts)
    return _distinct_share([contexts])


def _texts(sample: Sample) -> list[np.ndarray]:
    ids, mask = sample[IDS].astype(np.int64), sample.get(MASK)
    if mask is None or mask.shape != ids.shape:
        return list(ids)
    return [row[real != 0] for row, real in zip(ids, mask, strict=True)]


def _novel_rows(samples: Sequence[Sample], key: str) -> float:
    """Rows are runs of the last axes, long enough that two agree by no accident."""
    matrices = []
    for array in (sample[key] for sample in samples if sample[key].size):
        rows = np.atleast_2d(array)
        while rows.ndim > 2 and rows.shape[-1] < _CONTEXT:
            rows = rows.reshape(*rows.shape[:-2], -1)
        matrices.append(rows.reshape(-1, rows.shape[-1]))
    return _distinct_share(matrices) if matrices else 0.0


def _distinct_share(matrices: Sequence[np.ndarray]) -> float:
    distinct = {hash(row.tobytes()) for matrix in matrices for row in matrix}
    return len(distinct) / sum(map(len, matrices))
