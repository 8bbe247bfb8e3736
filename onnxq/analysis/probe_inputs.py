"""Made-up inputs for a graph.

Names and ranks only decide which sizes and values are tried. What an input means is read from the
results, and a wrong guess here leaves an attention as it was.
"""

from typing import NamedTuple, TypeGuard

import numpy as np

from onnxq.analysis.node_types import Type
from onnxq.graph import Model, Tensor
from onnxq.graph.evaluator import widened

_INDICES = 12  # token ids and positions are under this, since a table may be short
_CACHE_READERS = ("Concat", "Identity", "Attention", "GroupQueryAttention", "MultiHeadAttention")


class Sizes(NamedTuple):
    """For the axes that a graph leaves free."""

    batch: int
    tokens: int
    past: int
    padding: int = 0  # a mask's first row is whole, has holes, or is padded left or right


def is_mask(tensor: Tensor) -> bool:
    return "mask" in tensor.name.lower()


def is_size(dim: object) -> TypeGuard[int]:
    return isinstance(dim, int) and dim >= 0


def _is_encoders(tensor: Tensor) -> bool:
    return "encoder" in tensor.name


def _is_past(tensor: Tensor) -> bool:
    is_joined = any(reader.op in _CACHE_READERS for reader in tensor.outputs)
    return len(tensor.shape or ()) == 4 and is_joined and not is_mask(tensor)


def _are_tied(dims: list[object]) -> bool:
    free = [dim for dim in dims if not is_size(dim)]
    return len(free) <= 1 or (len(set(free)) == 1 and free[0] not in (None, "?", -1))


class Inputs:
    def __init__(self, model: Model) -> None:
        self.tensors = [t for t in model.graph.inputs if not model.constants.is_constant(t)]
        self.pasts = [tensor for tensor in self.tensors if _is_past(tensor)]
        self._growing = [tensor for tensor in self.pasts if not _is_encoders(tensor)]
        sequences = [t for t in self.tensors if not is_mask(t) and t not in self._growing]
        # A probe gives all these axes one size. Only if the graph ties them does that lose nothing.
        self.has_one_length = _are_tied([dim for t in sequences for dim in (t.shape or ())[1:]])
        self.has_one_batch = _are_tied([t.shape[0] for t in self.tensors if t.shape])
        texts = (t for t in sequences if len(t.shape or ()) in (2, 3) and not _is_encoders(t))
        self._tokens = next((text.shape[1] for text in texts), None)
        self._past = self._growing[0].shape[2] if self._growing else 0

    def type(self, tensor: Tensor, sizes: Sizes) -> Type | None:
        if tensor.dtype is None or tensor.shape is None:
            return None
        batch, tokens, past, _ = sizes
        rank, is_float = len(tensor.shape), tensor.dtype.kind not in "iub"
        free = [batch, *[tokens] * rank]
        if tensor in self.pasts:
            free = [batch, 1, past if tensor in self._growing else tokens, 1]
        elif is_mask(tensor) and rank > 1:
            free[1] = 1 if rank == 4 else tokens
            free[rank - 1] = tokens if _is_encoders(tensor) else self._slots(sizes)
        elif is_float and rank == 4:  # images
            free = [batch, 3, 32 * (tokens + 2), 32 * (tokens + 2)]
        elif is_float and rank == 2:  # sound
            free = [batch, 1000 * tokens]
        shape = (dim if is_size(dim) else free[axis] for axis, dim in enumerate(tensor.shape))
        return Type(np.dtype(tensor.dtype), tuple(shape))

    def _slots(self, sizes: Sizes) -> int:
        """The past and the new tokens together, either of which the graph may fix."""
        past = self._past if is_size(self._past) else sizes.past
        return past + (self._tokens if is_size(self._tokens) else sizes.tokens)

    def value(self, tensor: Tensor, type: Type, sizes: Sizes) -> np.ndarray:
        dtype, shape = type
        random = np.random.default_rng([*sizes, self.tensors.index(tensor)])
        if is_mask(tensor) and len(shape) == 2:
            slot, pad = np.arange(shape[1]), max(shape[1] // 4, 1)
            rows = [slot >= 0, random.random(shape[1]) < 0.7, slot >= pad, slot < shape[1] - pad]
            mask = np.stack([rows[(sizes.padding + row) % 4] for row in range(shape[0])])
            return widened(mask.astype(dtype))
        if dtype.kind not in "iub":
            return random.standard_normal(shape)
        if len(shape) < 2:
            return np.ones(shape, dtype)
        return random.integers(0, 2 if dtype.kind == "b" else _INDICES, shape, dtype)
