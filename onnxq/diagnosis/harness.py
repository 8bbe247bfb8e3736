"""Run a case through the C entry point, in guarded memory on the host or on a GPU."""

import math
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from onnxq.diagnosis import oracle
from onnxq.diagnosis.case import Case, is_typed
from onnxq.diagnosis.checking import Judge, verify
from onnxq.diagnosis.elements import STORAGE, decode, encode
from onnxq.diagnosis.structs import describe
from onnxq.errors import CheckFailed
from onnxq.running import binding
from onnxq.running.binding import Context, KernelError, Library

_GUARD_BYTES = 256
_JUNK = 0xFF  # a NaN in every element type, so a value that is never written cannot pass
# The CPU maps these at any byte.
_READ_FROM_FILES = {"codes", "scales", "zeros", "bias", "gain", "shift"}
_READ_FROM_FILES |= {"cos", "sin", "query_gain", "key_gain", "sinks"}
_PRESENTS = {"past_key": "output 1", "past_value": "output 2"}


class Memory(Protocol):
    """Where the kernels of `device` find their tensors. Data is a flat array of bytes."""

    device: str

    def upload(self, data: np.ndarray) -> int: ...
    def download(self, address: int, size: int) -> np.ndarray: ...
    def free(self, address: int) -> None: ...


class Host:
    """Host memory: for the CPU kernels, or with device="cuda" for the emulated ones."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self._held: dict[int, np.ndarray] = {}

    def upload(self, data: np.ndarray) -> int:
        held = data.copy()
        self._held[held.ctypes.data] = held
        return held.ctypes.data

    def download(self, address: int, size: int) -> np.ndarray:
        return self._held[address][:size]

    def free(self, address: int) -> None:
        del self._held[address]


def check_case(
    library: Library, case: Case, memory: Memory, *, threads: int = 1, judge: Judge = oracle.outputs
) -> None:
    """Raise CheckFailed unless the kernel does what docs/ops.md says."""
    must_refuse = "bad_index" in case.traits and memory.device == "cpu"
    try:
        outputs = run_case(library, case, memory, threads=threads)
    except KernelError as error:
        if must_refuse and "out of range" in str(error):
            return
        raise CheckFailed(f"{case.name}: {error}") from error
    if must_refuse:
        raise CheckFailed(f"{case.name}: an index out of range was accepted")
    verify(case, outputs, device=memory.device, judge=judge, in_place="in_place" in case.traits)


def run_case(
    library: Library, case: Case, memory: Memory, *, threads: int = 1, stream: int | None = None
) -> list[np.ndarray]:
    """The case's outputs as float32. Raises CheckFailed if the kernel wrote anywhere else."""
    with Buffers(case, memory) as buffers:
        context = Context(binding.DEVICES.index(memory.device), threads, stream)
        if memory.device == "cuda":
            context.workspace_bytes = library.workspace_bytes(buffers.op)
            context.workspace = buffers.writable("the workspace", context.workspace_bytes)
        library.run(buffers.op, context)
        return buffers.outputs()


class Buffers(ExitStack):
    """A case's tensors in memory, and the op that points at them."""

    def __init__(self, case: Case, memory: Memory) -> None:
        super().__init__()
        self._case, self._memory = case, memory
        self._placed: dict[str, tuple[int, np.ndarray, slice]] = {}  # start, bytes, writable part
        misaligned = "misaligned" in case.traits
        inputs: dict[str, Any] = case.inputs()
        addresses: dict[str, int] = {}
        outputs: dict[str, int] = {}
        for name, values in inputs.items():
            if values is None:
                continue
            stored = encode(values, case.dtype) if is_typed(name, values) else values
            any_byte = memory.device == "cpu" and name in _READ_FROM_FILES
            shift = misaligned * (1 if any_byte else stored.itemsize)
            if "in_place" in case.traits and name in _PRESENTS:
                present = _PRESENTS[name]
                addresses[name] = outputs[present] = self._holding(present, stored, shift)
            else:
                addresses[name] = self._readable(name, stored, shift)
        for name, shape, storage in self._outputs():
            if name not in outputs:
                element = storage.itemsize
                size = math.prod(shape) * element
                outputs[name] = self.writable(name, size, misaligned * element)
        self.op = describe(case, inputs, addresses, [outputs[name] for name in sorted(outputs)])

    def writable(self, name: str, size: int, shift: int = 0) -> int:
        return self._holding(name, np.full(size, _JUNK, np.uint8), shift)

    def outputs(self) -> list[np.ndarray]:
        written = {}
        for name, (address, before, writable) in self._placed.items():
            after = self._memory.download(address, before.size)
            changed = after != before
            changed[writable] = False
            if changed.any():
                place = "outside" if writable.stop else "into"
                raise CheckFailed(f"{self._case.name}: the kernel wrote {place} {name}")
            written[name] = after[writable]
        return [
            decode(written[name].view(storage)).reshape(shape)
            for name, shape, storage in self._outputs()
        ]

    def _outputs(self) -> list[tuple[str, tuple[int, ...], np.dtype]]:
        kinds = zip(self._case.output_shapes(), self._case.output_types(), strict=True)
        return [
            (f"output {i}", shape, np.dtype(STORAGE[kind])) for i, (shape, kind) in enumerate(kinds)
        ]

    def _holding(self, name: str, values: np.ndarray, shift: int) -> int:
        """Writable memory that starts with these values."""
        start = _GUARD_BYTES + shift
        data = np.pad(values.ravel().view(np.uint8), (start, _GUARD_BYTES), constant_values=_JUNK)
        return self._place(name, data, slice(start, start + values.nbytes)) + start

    def _readable(self, name: str, values: np.ndarray, shift: int) -> int:
        """An input ends where its allocation does, so that a sanitizer sees any read past it."""
        guard = np.full(_GUARD_BYTES + shift, _JUNK, np.uint8)
        data = np.concatenate([guard, values.ravel().view(np.uint8)])
        return self._place(name, data, slice(0)) + guard.size

    def _place(self, name: str, data: np.ndarray, writable: slice) -> int:
        address = self._memory.upload(data)
        self.callback(self._memory.free, address)
        self._placed[name] = (address, data, writable)
        return address
