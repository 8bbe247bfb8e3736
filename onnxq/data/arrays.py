"""Samples for any model: from named arrays, or seeded at random."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from onnxq.data.npz import StoredArray, open_npz
from onnxq.data.parts import Part, items_in
from onnxq.errors import InputError, suggestion, warn
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.model.ports import Port

Arrays = str | os.PathLike[str] | Mapping[str, ArrayLike]
Array = np.ndarray | StoredArray

_WANTED_BATCHES = 64
_LARGEST_BATCH_EXAMPLES, _LARGEST_BATCH_BYTES = 256, 1 << 22


@dataclass(frozen=True)
class ArraySamples:
    """Each sample is read and checked when it is asked for, so a file may be of any size."""

    interface: Interface
    ports: dict[str, Port]
    constant: Sample  # what every sample shares
    cut: dict[str, Array]
    batch: int | None  # examples a sample; None if the first axis counts whole samples
    chosen: Sequence[int]  # the numbers of the samples that are offered

    def __len__(self) -> int:
        return len(self.chosen)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        size = self.batch or 1
        start = self.chosen[index] * size
        parts = {key: array[start : start + size] for key, array in self.cut.items()}
        if self.batch is None:
            parts = {key: part[0, ...] for key, part in parts.items()}
        arrays = self.constant | parts
        return {key: _checked(arrays[key], self.ports[key], self.interface) for key in arrays}


def array_samples(source: Arrays, interface: Interface, part: Part = "all") -> ArraySamples:
    """Cut named arrays into samples, along the batch axis or along one extra axis in front."""
    ports = {interface.sample_key(name): port for name, port in interface.ports.items()}
    if interface.tokens:  # a mask marks padding even for a model that takes none
        ports.setdefault(MASK, Port(MASK, np.dtype(np.int64), interface.tokens.ids.shape))
    arrays = _by_key(source, ports, interface)
    for key, array in arrays.items():
        is_empty_cache = array.ndim > 1 and array.shape[0]
        if not math.prod(array.shape) and not is_empty_cache:
            raise InputError(f"the array '{ports[key].name}' is empty")

    constant, cut, batch = _layout(arrays, ports)
    numbers = range(math.ceil(_common_length(cut) / (batch or 1)))
    samples = ArraySamples(interface, ports, constant, cut, batch, numbers)
    first = next(iter(samples))
    for key, array in first.items():
        _check_shape(array, ports[key], arrays[key].shape)
    interface.feeds(first)  # refuses missing inputs
    return samples if part == "all" else replace(samples, chosen=list(items_in(part, numbers)))


def array_names(source: Arrays) -> list[str]:
    return list(source if isinstance(source, Mapping) else open_npz(source))


def _by_key(source: Arrays, ports: dict[str, Port], interface: Interface) -> dict[str, Array]:
    given: Mapping[str, Array]
    if isinstance(source, Mapping):
        given = {str(name): _as_array(name, value) for name, value in source.items()}
    else:
        given = open_npz(source)
    unknown = [name for name in given if interface.sample_key(name) not in ports]
    if len(unknown) == len(given):
        hint = suggestion(unknown[0], interface.ports) if unknown else ""
        raise InputError(
            f"the arrays ({', '.join(unknown) or 'none'}) are not named after the model's inputs "
            f"({', '.join(interface.ports)}).{hint}"
        )
    for name in unknown:
        warn(f"the model has no input '{name}'; ignoring it.{suggestion(name, interface.ports)}")
    return {interface.sample_key(name): given[name] for name in given if name not in unknown}


def _layout(
    arrays: dict[str, Array], ports: dict[str, Port]
) -> tuple[Sample, dict[str, Array], int | None]:
    """The arrays that every sample shares, those that are cut, and the batch size."""
    ranks = {key: len(ports[key].shape) for key in arrays}
    cut = {key: array for key, array in arrays.items() if 0 < ranks[key] == array.ndim - 1}
    batch = None
    if not cut:
        # A single example may come without its batch axis.
        arrays = {k: _whole(a)[None] if a.ndim == ranks[k] - 1 else a for k, a in arrays.items()}
        batched = {key: array for key, array in arrays.items() if array.ndim}
        if IDS in arrays or len({array.shape[0] for array in batched.values()}) == 1:
            cut, batch = batched, _batch_size(batched, ports)
    return {key: _whole(array) for key, array in arrays.items() if key not in cut}, cut, batch


def _batch_size(arrays: dict[str, Array], ports: dict[str, Port]) -> int:
    count = _common_length(arrays)
    fixed = max((ports[key].size(0) or 0 for key in arrays), default=0)
    if fixed and count % fixed:
        raise InputError(f"the model takes batches of {fixed}; the arrays have {count} rows")
    if fixed or IDS in arrays:
        return fixed or 1
    example_bytes = sum(array.nbytes for array in arrays.values()) // count
    fitting = _LARGEST_BATCH_BYTES // max(example_bytes, 1)
    return max(min(-(-count // _WANTED_BATCHES), _LARGEST_BATCH_EXAMPLES, fitting), 1)


def _as_array(name: object, value: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the input '{name}' is not an array: {error}") from error


def _whole(array: Array) -> np.ndarray:
    return array.whole if isinstance(array, StoredArray) else array


def _checked(array: np.ndarray, port: Port, interface: Interface) -> np.ndarray:
    if not array.size or port.dtype.kind == "O":
        return array
    if array.dtype.kind not in "biuf" and array.dtype != port.dtype:
        raise InputError(f"the array '{port.name}' holds {array.dtype}, not {port.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(port.dtype, copy=False)
    if port.dtype.kind in "biu" and not np.array_equal(converted, array):
        raise InputError(f"the array '{port.name}' has values that do not fit {port.dtype}")
    if np.isnan(converted).any():
        raise InputError(f"the array '{port.name}' holds NaN")
    rows = interface.limits.get(interface.sample_key(port.name))
    if rows and not -rows <= array.min() <= array.max() < rows:
        raise InputError(f"the array '{port.name}' has ids outside the model's 0 to {rows - 1}")
    return converted


def _common_length(arrays: dict[str, Array]) -> int:
    lengths = {key: arrays[key].shape[0] for key in sorted(arrays)}
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        raise InputError(f"the arrays hold different numbers of samples: {listing}")
    return max(lengths.values(), default=1)


def _check_shape(array: np.ndarray, port: Port, given: tuple[int, ...]) -> None:
    fits = array.ndim == len(port.shape) and all(
        port.size(axis) in (None, size) for axis, size in enumerate(array.shape)
    )
    if port.shape and not fits:  # no shape at all may mean any rank
        raise InputError(
            f"the array '{port.name}' has shape {list(given)}; the model takes {list(port.shape)}"
        )


def random_samples(
    interface: Interface, count: int, length: int, seed: int, batch: int = 1
) -> Iterator[Sample]:
    """Normal floats and valid indices. A free first axis is `batch`, and any other `length`."""
    random = np.random.default_rng(seed)
    tokens = interface.tokens
    ports = [tokens.ids, *tokens.others] if tokens else list(interface.ports.values())
    for _ in range(count):
        sizes: dict[object, int] = {}  # axes of one name agree
        sample = {}
        for port in ports:
            shape = [
                port.size(axis)
                or sizes.setdefault(
                    name or object(), length if axis or len(port.shape) < 2 else batch
                )
                for axis, name in enumerate(port.shape)
            ]
            sample[interface.sample_key(port.name)] = _random(port, shape, interface, random)
        yield sample


def _random(
    port: Port, shape: list[int], interface: Interface, random: np.random.Generator
) -> np.ndarray:
    if port.dtype.kind == "O":
        raise InputError(f"cannot make up the input '{port.name}'; give it with --inputs")
    if port.dtype.kind == "b" or "mask" in port.name:
        return np.ones(shape, port.dtype)
    if port.dtype.kind in "iu":
        unknown = 256 if port.dtype == np.uint8 else 2
        limit = interface.limits.get(interface.sample_key(port.name), unknown)
        return random.integers(limit, size=shape).astype(port.dtype)
    return random.standard_normal(shape).astype(port.dtype)
