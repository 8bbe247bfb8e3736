"""From a checkpoint's packed tensors to quantized weights. No code, scale or zero is changed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from onnxq import layouts
from onnxq.errors import InputError, warn
from onnxq.exporting.checkpoints.formats import (
    AWQ,
    COMPRESSED_TENSORS,
    GPTQ,
    GPTQ_V2,
    MXFP4,
    Format,
)
from onnxq.exporting.checkpoints.mxfp4 import read_mxfp4
from onnxq.exporting.checkpoints.shards import map_tensors
from onnxq.quant import QuantizedWeight

_SYMMETRIC_ZERO = 8
_ONE_IN_EACH_NIBBLE = np.uint32(0x11111111)
_SUSPECT_MEAN = 0.85  # steps; a trained weight's mean is near 0, and a misread zero moves it by 1

# The tensors of one linear layer: codes, scales, zeros, each column's group, and its shape.
_PARTS = ("qweight", "scales", "qzeros", "g_idx", "shape")
_COMPRESSED_PARTS = tuple(
    f"weight_{part}" for part in ("packed", "scale", "zero_point", "g_idx", "shape")
)
_STACK_PARTS = ("blocks", "scales")


@dataclass(frozen=True, eq=False)
class OrderedWeight:
    """Column j of `weight` is input feature `order[j]`; None means that they are in sequence."""

    weight: QuantizedWeight
    order: np.ndarray | None


class Checkpoint:
    """Holds only memory maps.

    `layers` are the quantized modules, `stacks` the quantized parameters that hold all of a layer's
    experts, and `floats` every other tensor.
    """

    def __init__(self, source: str, format: Format) -> None:
        self.format = format
        self.floats = map_tensors(source)
        self._warned = False
        self._means: dict[str, float] = {}  # of each layer read so far, in steps of its grids
        names: tuple[str, ...] = _COMPRESSED_PARTS if format.name == COMPRESSED_TENSORS else _PARTS
        names, joint = (_STACK_PARTS, "_") if format.name == MXFP4 else (names, ".")
        suffix = joint + names[0]
        found = [name.removesuffix(suffix) for name in self.floats if name.endswith(suffix)]
        if not found:
            raise InputError(f"{source} says it is {format.name}, but has no {names[0]} tensors")
        self.layers, self.stacks = ([], found) if format.name == MXFP4 else (found, [])
        self._parts = {
            layer: [self.floats.pop(layer + joint + name, None) for name in names]
            for layer in found
        }

    def read_expert(self, stack: str, expert: int, n: int, k: int) -> OrderedWeight:
        blocks, exponents = (_array(part) for part in self._parts[stack])
        with self._reading(stack):
            if blocks is None or exponents is None or expert >= min(len(blocks), len(exponents)):
                raise InputError(f"it lacks the blocks or the scales of expert {expert}")
            weight = read_mxfp4(blocks[expert], exponents[expert], n, k)
        return OrderedWeight(replace(weight, scales=_narrowed(weight.scales)), None)

    def read(self, layer: str, n: int, k: int) -> OrderedWeight:
        """The weight of a layer with `n` outputs and `k` inputs."""
        codes, scales, zeros, groups, _ = (_array(part) for part in self._parts[layer])
        with self._reading(layer):
            assert codes is not None
            if scales is None:
                raise InputError("it has no scales")
            _check_width(codes, n, k)
            unpacked = self._unpack(codes, scales, zeros, n, k)
            if unpacked.codes.shape != (n, k):
                raise InputError(f"it is {list(unpacked.codes.shape)}; the model needs {[n, k]}")
            if unpacked.scales.dtype.kind != "f" or not np.isfinite(unpacked.scales).all():
                raise InputError("its scales are not all finite numbers")
            if layer not in self._means:
                self._means[layer] = float(unpacked.codes.mean() - unpacked.zeros.mean())
            unpacked = unpacked._replace(scales=_narrowed(unpacked.scales))
            return _in_blocks(unpacked, groups, self.format.group_sizes)

    @contextmanager
    def _reading(self, layer: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(
                f"cannot read the {self.format.name} weight {layer}: {error}"
            ) from None

    def warn_if_off_centre(self) -> None:
        """The export's check compares with this same reading, so it cannot see a wrong one."""
        mean = float(np.mean(list(self._means.values()) or 0))
        if self.format.name in (GPTQ, GPTQ_V2) and abs(mean) > _SUSPECT_MEAN:
            other = GPTQ_V2 if self.format.name == GPTQ else GPTQ
            warn(
                f"read as {self.format.name}, the weights average {mean:+.1f} steps and not 0. If "
                f"the model talks nonsense, the config's checkpoint_format should be '{other}'"
            )

    def _unpack(
        self, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, n: int, k: int
    ) -> layouts.Unpacked:
        if self.format.name == AWQ:
            return layouts.unpack_awq(codes, scales, zeros)
        if self.format.name == COMPRESSED_TENSORS:
            return _unpack_compressed(codes, scales, zeros, n, k)
        if zeros is None:
            raise InputError("it has no qzeros")
        stored = layouts.unpack_nibbles(zeros)
        # Published symmetric files hold 7 or 8, whichever version they claim. Both mean 8.
        if self.format.symmetric and (stored == _SYMMETRIC_ZERO - 1).all():
            return layouts.unpack_gptq(codes, scales, zeros, version=1)
        is_eight = self.format.symmetric and (stored == _SYMMETRIC_ZERO).all()
        if is_eight or self.format.name != GPTQ:
            return layouts.unpack_gptq(codes, scales, zeros, version=2)
        if not self._warned and (stored == 15).any():
            self._warned = True
            way = "GPTQModel writes it" if self.format.borrows else "a zero of 0"
            warn(
                "this asymmetric GPTQ v1 file stores a zero point as 15, on which writers "
                f"disagree. It is read as {way}; the gptq_v2 format has no such doubt"
            )
        if self.format.borrows:
            restored = zeros.view(np.uint32) + _ONE_IN_EACH_NIBBLE
            return layouts.unpack_gptq(codes, scales, restored, version=2)
        return layouts.unpack_gptq(codes, scales, zeros, version=1)


def _array(tensor: torch.Tensor | None) -> np.ndarray | None:
    if tensor is None:
        return None
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32):
        tensor = tensor.float()  # exact for bfloat16, in which the kernels take no scales
    return tensor.numpy()


def _narrowed(scales: np.ndarray) -> np.ndarray:
    """Scales in float16 if that is exact, since float32 ones make the products run in float32."""
    with np.errstate(over="ignore"):
        narrow = scales.astype(np.float16)
    return narrow if np.array_equal(narrow, scales) else scales


def _check_width(codes: np.ndarray, n: int, k: int) -> None:
    """A config can give single layers another width; their size gives them away."""
    bits, rest = divmod(8 * codes.nbytes, n * k)
    if rest == 0 and bits in (2, 3, 5, 6, 8):
        raise InputError(f"its size is that of {bits}-bit codes, and only 4 bits are supported")


def _unpack_compressed(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, n: int, k: int
) -> layouts.Unpacked:
    if scales.size == 1:  # one for the whole tensor
        scales = np.full((n, 1), scales.item(), scales.dtype)
    if zeros is not None and zeros.dtype == np.int8:  # per tensor, or from an early writer
        shifted = zeros.astype(int) + _SYMMETRIC_ZERO
        shifted = np.full(scales.shape, shifted.item()) if zeros.size == 1 else shifted
        zeros = layouts.pack_nibbles(shifted, axis=0)
    return layouts.unpack_compressed_tensors(codes, scales, zeros, (n, k))


def _in_blocks(
    unpacked: layouts.Unpacked, groups: np.ndarray | None, named_sizes: tuple[int, ...]
) -> OrderedWeight:
    """Activation order scatters each group along K; sorting the columns gathers it again."""
    codes, scales, zeros = unpacked
    k, count = codes.shape[1], scales.shape[1]
    order = None
    if groups is not None and (groups >= 0).any():  # compressed-tensors leaves an unused one at -1
        in_order = np.sort(groups.ravel())
        size = max(int((groups == 0).sum()), 1)
        is_even = np.array_equal(in_order, np.arange(k) // size) and -(-k // size) == count
        if groups.ndim != 1 or not is_even:
            raise InputError(f"its g_idx does not cut {k} inputs into {count} equal groups")
        if not np.array_equal(groups, in_order):
            order = np.argsort(groups, kind="stable")
            codes = np.take(codes, order, axis=1)
    else:
        size = _group_size(k, count, named_sizes)
    symmetric = (zeros == _SYMMETRIC_ZERO).all()
    weight = QuantizedWeight(codes, scales, None if symmetric else zeros, 4, size, k)
    return OrderedWeight(weight, order)


def _group_size(k: int, count: int, named_sizes: tuple[int, ...]) -> int:
    """The size that cuts `k` inputs into `count` groups, of which the last may be short."""

    def fitting(sizes: Iterable[int]) -> set[int]:
        return {min(size, k) for size in sizes if size and -(-k // size) == count}

    usual_sizes = [k // max(count, 1), *(2**power for power in range(k.bit_length()))]
    sizes = fitting(named_sizes) or fitting(usual_sizes)
    if len(sizes) != 1:
        raise InputError(f"the config gives no one group size for {count} scales over {k} inputs")
    return sizes.pop()
