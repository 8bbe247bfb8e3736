"""Samples for any model: from named arrays, or seeded at random."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from onnxq.errors import InputError, suggestion, warn
from onnxq.running.inputs import Port
from onnxq.running.interface import IDS, MASK, Interface, Sample

Arrays = str | os.PathLike[str] | Mapping[str, ArrayLike]

_MOST_BATCHES = 64


def array_samples(source: Arrays, interface: Interface) -> list[Sample]:
    """Cut named arrays into samples, along the batch axis or along one extra axis in front."""
    given = source if isinstance(source, Mapping) else _read_npz(source)
    by_key = {interface.sample_key(name): port for name, port in interface.ports.items()}
    if interface.tokens:  # a mask marks padding even for a model that takes none
        by_key.setdefault(MASK, Port(MASK, np.dtype(np.int64), interface.tokens.ids.shape))

    arrays, unknown = {}, []
    for name, array in given.items():
        if (key := interface.sample_key(name)) in by_key:
            arrays[key] = _checked(np.asarray(array), by_key[key], interface)
        else:
            unknown.append(name)
    if not arrays:
        hint = suggestion(unknown[0], interface.ports) if unknown else ""
        raise InputError(
            f"the arrays ({', '.join(unknown) or 'none'}) are not named after the model's inputs "
            f"({', '.join(interface.ports)}).{hint}"
        )
    for name in unknown:
        warn(f"the model has no input '{name}'; ignoring it.{suggestion(name, interface.ports)}")

    samples = _split(arrays, by_key)
    for key, array in samples[0].items():
        _check_shape(array, by_key[key], arrays[key].shape)
    interface.feeds(samples[0])  # refuses missing inputs
    return samples


def _read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such file")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .npz file; write one with numpy.savez(path, name=array)")
    try:
        with np.load(path) as file:
            return dict(file)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} does not hold plain numeric arrays: {error}") from error


def _checked(array: np.ndarray, port: Port, interface: Interface) -> np.ndarray:
    if not array.size:
        if array.ndim > 1 and len(array):  # an empty cache
            return array
        raise InputError(f"the array '{port.name}' is empty")
    if port.dtype.kind == "O":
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


def _split(arrays: Sample, ports: dict[str, Port]) -> list[Sample]:
    ranks = {key: len(ports[key].shape) for key in arrays}
    stacked = {key for key, array in arrays.items() if ranks[key] and array.ndim == ranks[key] + 1}
    if stacked:
        return [
            arrays | {key: arrays[key][index] for key in stacked}
            for index in range(_common_length(arrays, stacked))
        ]
    # A single example may come without its batch axis.
    arrays = {k: a[None] if a.ndim == ranks[k] - 1 else a for k, a in arrays.items()}
    batched = {key for key, array in arrays.items() if array.ndim}
    if len({len(arrays[key]) for key in batched}) != 1 and IDS not in arrays:
        return [arrays]
    count = _common_length(arrays, batched)
    fixed = max((ports[key].size(0) or 0 for key in batched), default=0)
    size = fixed or (1 if IDS in arrays else -(-count // _MOST_BATCHES))
    if fixed and count % fixed:
        raise InputError(f"the model takes batches of {fixed}; the arrays have {count} rows")
    return [
        arrays | {key: arrays[key][start : start + size] for key in batched}
        for start in range(0, count, size)
    ]


def _common_length(arrays: Sample, keys: set[str]) -> int:
    lengths = {key: len(arrays[key]) for key in sorted(keys)}
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        raise InputError(f"the arrays hold different numbers of samples: {listing}")
    return max(lengths.values())


def _check_shape(array: np.ndarray, port: Port, given: tuple[int, ...]) -> None:
    fits = array.ndim == len(port.shape) and all(
        port.size(axis) in (None, size) for axis, size in enumerate(array.shape)
    )
    if port.shape and not fits:  # no shape at all may mean any rank
        raise InputError(
            f"the array '{port.name}' has shape {list(given)}; the model takes {list(port.shape)}"
        )


def random_samples(interface: Interface, count: int, length: int, seed: int) -> Iterator[Sample]:
    """Normal floats and valid indices. A free first axis is 1, and other free axes `length`."""
    random = np.random.default_rng(seed)
    tokens = interface.tokens
    ports = [tokens.ids, *tokens.others] if tokens else list(interface.ports.values())
    for _ in range(count):
        sizes: dict[object, int] = {}  # axes of one name agree
        sample = {}
        for port in ports:
            shape = [
                port.size(axis)
                or sizes.setdefault(name or object(), length if axis or len(port.shape) < 2 else 1)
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
