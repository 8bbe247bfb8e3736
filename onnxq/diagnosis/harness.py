"""Run a case through the C entry point, in guarded memory on the host or on a GPU."""

import math
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from onnxq.diagnosis import oracle
from onnxq.diagnosis.cases import TYPED_INPUTS, Case
from onnxq.diagnosis.checking import Judge, verify
from onnxq.diagnosis.elements import ONNX_TYPES, STORAGE, decode, encode
from onnxq.errors import CheckFailed
from onnxq.running import binding
from onnxq.running.binding import Context, KernelError, Library

_GUARD_BYTES = 256
_JUNK = 0xFF  # a NaN in every element type, so a value that is never written cannot pass
_READ_FROM_FILES = ("codes", "scales", "zeros", "bias")  # the CPU maps these at any byte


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
    verify(case, outputs, device=memory.device, judge=judge)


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
        for name, values in inputs.items():
            if values is not None:
                stored = encode(values, case.dtype) if name in TYPED_INPUTS else values
                any_byte = memory.device == "cpu" and name in _READ_FROM_FILES
                shift = misaligned * (1 if any_byte else stored.itemsize)
                addresses[name] = self._readable(name, stored, shift)
        element = np.dtype(STORAGE[case.dtype]).itemsize
        outputs = [
            self.writable(f"output {i}", math.prod(shape) * element, misaligned * element)
            for i, shape in enumerate(case.output_shapes())
        ]
        self.op = _describe(case, inputs, addresses, outputs)

    def writable(self, name: str, size: int, shift: int = 0) -> int:
        start = _GUARD_BYTES + shift
        data = np.full(start + size + _GUARD_BYTES, _JUNK, np.uint8)
        return self._place(name, data, slice(start, start + size)) + start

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
            decode(written[f"output {i}"].view(STORAGE[self._case.dtype])).reshape(shape)
            for i, shape in enumerate(self._case.output_shapes())
        ]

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


def _describe(
    case: Case, inputs: dict[str, Any], addresses: dict[str, int], outputs: list[int]
) -> binding.Op:
    attributes, element = case.attributes, ONNX_TYPES[case.dtype]
    if case.op == "QuantizeDequantize":
        return _describe_rounding(case, addresses["X"], outputs[0])
    weight = binding.Weight(
        *map(addresses.get, ("codes", "scales", "zeros")),
        n=attributes["N"],
        k=attributes["K"],
        bits=case.bits,
        block_size=attributes["block_size"],
        scale_type=ONNX_TYPES[inputs["scales"].dtype.name],
    )
    if case.op == "Dequantize":
        return binding.Gather(weight, output=outputs[0], count=weight.n, type=element)
    if case.op == "QuantGather":
        count, width = inputs["indices"].size, inputs["indices"].itemsize
        return binding.Gather(weight, addresses["indices"], outputs[0], count, width, element)
    return binding.MatMul(
        weight,
        *map(addresses.get, ("A", "bias", "residual")),
        outputs=tuple(outputs),
        widths=tuple(shape[-1] for shape in case.output_shapes()),
        m=math.prod(case.shape),
        type=element,
        compute=binding.COMPUTES.index(attributes["compute"]),
        gate=binding.GATES.index(attributes.get("gate", "")),
    )


def _describe_rounding(case: Case, source: int, output: int) -> binding.Round:
    attributes, count = case.attributes, math.prod(case.shape)
    columns = count if attributes["scope"] == "tensor" or not case.shape else case.shape[-1]
    return binding.Round(
        source,
        output,
        rows=count // max(columns, 1),
        columns=columns,
        group_size=min(attributes.get("group_size", columns), columns),
        bits=case.bits,
        type=ONNX_TYPES[case.dtype],
        format=binding.FORMATS.index(attributes.get("format", "int")),
        grid=binding.GRIDS.index(attributes.get("grid", "standard")),
        **{name: attributes.get(name, 0) for name in ("seed", "site", "asymmetric", "stochastic")},
    )
