"""Made-up inputs for a graph, and their shapes as symbols.

Names and ranks say which axes are the batch, the new tokens and the past. A wrong guess leaves an
attention as it was, or has the op refuse inputs whose lengths differ from the guess.
"""

import re
from typing import NamedTuple, TypeGuard

import numpy as np

from onnxq.analysis.node_types import Type
from onnxq.analysis.symbolic.polynomials import Shape, Size, size_symbol
from onnxq.graph import Model, Tensor
from onnxq.graph.evaluator import widened

_INDICES = 5  # token ids and positions are under this, since a table may be cut to a probe's length
_TOKEN_INPUTS = ("position_ids", "token_type_ids")
_NUMBERED_AXIS = re.compile(r"(_dynamic_axes_|^unk__)\d+$")
_KEYS_OR_VALUES = re.compile(r"past|key|value$")
_CACHE_READERS = ("Concat", "Identity", "Attention", "GroupQueryAttention", "MultiHeadAttention")


class Sizes(NamedTuple):
    """For the axes that a graph leaves free."""

    batch: int
    tokens: int
    past: int


def is_mask(tensor: Tensor) -> bool:
    return "mask" in tensor.name.lower()


def is_size(dim: object) -> TypeGuard[int]:
    return isinstance(dim, int) and dim >= 0


def _is_encoders(tensor: Tensor) -> bool:
    return "encoder" in tensor.name or "cross" in tensor.name


def _is_past(tensor: Tensor) -> bool:
    is_joined = any(reader.op in _CACHE_READERS for reader in tensor.outputs)
    # Cross-attention's keys and values are joined to nothing.
    is_crossed = _is_encoders(tensor) and bool(_KEYS_OR_VALUES.search(tensor.name))
    return len(tensor.shape or ()) == 4 and (is_joined or is_crossed) and not is_mask(tensor)


def _is_named(dim: object) -> bool:
    """Exporters number each axis that has no name, which says nothing of its length."""
    return isinstance(dim, str) and dim != "?" and not _NUMBERED_AXIS.search(dim)


def _own_length(tensor: Tensor, axis: int) -> Size:
    dim = tensor.shape[axis]
    if is_size(dim):
        return dim
    return size_symbol(f"'{dim}'" if _is_named(dim) else f"{tensor.name}[{axis}]")


def _past_length(past: Tensor) -> Size:
    dim = past.shape[2]
    return dim if is_size(dim) else size_symbol(f"past {dim if _is_named(dim) else ''}", least=0)


class Inputs:
    def __init__(self, model: Model) -> None:
        self.tensors = [t for t in model.graph.inputs if not model.constants.is_constant(t)]
        self.pasts = [tensor for tensor in self.tensors if _is_past(tensor)]
        self._growing = [tensor for tensor in self.pasts if not _is_encoders(tensor)]
        sequences = [t for t in self.tensors if not is_mask(t) and t not in self._growing]
        texts = (t for t in sequences if len(t.shape or ()) in (2, 3) and not _is_encoders(t))
        self._text = next(texts, None)
        self._tokens = self._text.shape[1] if self._text else None
        self._past = self._growing[0].shape[2] if self._growing else 0

    def symbolic_shapes(self) -> dict[Tensor, Shape]:
        """Axes of one name have one length. Masks, positions and pasts go with the tokens too."""
        shapes = {
            tensor: tuple(_own_length(tensor, axis) for axis in range(len(tensor.shape)))
            for tensor in self.tensors
            if tensor.shape is not None
        }
        if self._text is None:
            return shapes
        batch, tokens = shapes[self._text][:2]
        names = {dim for t in shapes if not self._goes_with_tokens(t) for dim in t.shape}
        pasts = {tensor: _past_length(tensor) for tensor in self._growing}
        source_length = self._source_length()
        for tensor in filter(self._goes_with_tokens, list(shapes)):
            last = len(tensor.shape) - 1
            implied: dict[int, Size] = {0: batch}
            if tensor not in self.pasts and last > 0 and not _is_encoders(tensor):
                implied |= dict.fromkeys(range(max(last - 1, 1), last + 1), tokens)
            # A name that another input has too says more than the guess.
            lengths = {
                axis: length
                for axis, length in implied.items()
                if not (_is_named(tensor.shape[axis]) and tensor.shape[axis] in names)
            }
            if tensor in pasts:
                lengths[2] = pasts[tensor]
            elif tensor in self.pasts and source_length is not None:
                lengths[2] = source_length
            elif pasts and last in implied and last > 0 and is_mask(tensor):
                lengths[last] = pasts[self._growing[0]] + tokens
            shapes[tensor] = tuple(
                own if isinstance(own, int) else lengths.get(axis, own)
                for axis, own in enumerate(shapes[tensor])
            )
        return shapes

    def _source_length(self) -> Size | None:
        """Of the encoder's input, which optimum names differently in the mask and the cache."""
        for tensor in self.tensors:
            if is_mask(tensor) and _is_encoders(tensor) and len(tensor.shape or ()) == 2:
                return _own_length(tensor, 1)
        return next((_own_length(t, 2) for t in self.pasts if t not in self._growing), None)

    def _goes_with_tokens(self, tensor: Tensor) -> bool:
        is_known = is_mask(tensor) or tensor in self.pasts or tensor.name in _TOKEN_INPUTS
        return is_known and tensor is not self._text and bool(tensor.shape)

    def type(self, tensor: Tensor, sizes: Sizes) -> Type | None:
        if tensor.dtype is None or tensor.shape is None:
            return None
        batch, tokens, past = sizes
        rank, is_float = len(tensor.shape), tensor.dtype.kind not in "iub"
        free = [batch, *[tokens] * rank]
        if tensor in self.pasts:
            free = [batch, 1, past if tensor in self._growing else tokens, 1]
        elif is_mask(tensor) and rank > 1:
            free[1] = 1 if rank == 4 else tokens
            free[rank - 1] = tokens if _is_encoders(tensor) else self._slots(sizes)
        elif is_float and rank == 4:  # images
            free = [batch, 3, 32 * (tokens + 2), 32 * (tokens + 2)]
        elif is_float and rank == 5:  # tiles of images, one a row as in their mask of rank 4
            free[1] = 1
        elif is_float and rank == 2:  # sound
            free = [batch, 1000 * tokens]
        elif tensor.name == "position_ids" and rank == 3:  # Qwen-VL's time, row and column
            free = [3, batch, tokens]
        shape = (dim if is_size(dim) else free[axis] for axis, dim in enumerate(tensor.shape))
        return Type(np.dtype(tensor.dtype), tuple(shape))

    def _slots(self, sizes: Sizes) -> int:
        """The past and the new tokens together, either of which the graph may fix."""
        past = self._past if is_size(self._past) else sizes.past
        return past + (self._tokens if is_size(self._tokens) else sizes.tokens)

    def value(self, tensor: Tensor, type: Type, sizes: Sizes) -> np.ndarray:
        dtype, shape = type
        random = np.random.default_rng([*sizes, self.tensors.index(tensor)])
        if is_mask(tensor):
            return widened(np.ones(shape, dtype))
        if dtype.kind not in "iub":
            return random.standard_normal(shape)
        if len(shape) < 2:
            return np.ones(shape, dtype)
        return random.integers(0, 2 if dtype.kind == "b" else _INDICES, shape, dtype)
