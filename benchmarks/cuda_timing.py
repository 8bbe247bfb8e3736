"""What the GPU benchmarks share: random weights, calls into the library, and CUDA-graph timers.

Given the emulated library, they rehearse on the CPU, and their figures mean nothing.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

import onnxq
from onnxq.diagnosis.elements import ONNX_TYPES
from onnxq.errors import CheckFailed
from onnxq.quant import Packing
from onnxq.running import binding

ROUNDS = 15
TYPES = {getattr(torch, name): ONNX_TYPES[name] for name in ("float32", "float16", "bfloat16")}

# Runs some work, and returns the seconds that each unit of it took.
Timer = Callable[[], float]
Name = TypeVar("Name", bound=Hashable)


class Card:
    """The library, and the device that its CUDA kernels run on."""

    def __init__(self, path: str | None) -> None:
        self.library = binding.Library(path or onnxq.library_path())
        self.emulated = self.library.cuda_architectures() == ["emulated"]
        self.device = "cpu" if self.emulated else "cuda"
        self.name = "A rehearsal under emulation" if self.emulated else torch.cuda.get_device_name()
        self._workspaces = [torch.empty(0, dtype=torch.uint8, device=self.device)]

    def run(self, op: binding.Op) -> None:
        """Queues the op on torch's stream."""
        needed = self.library.workspace_bytes(op)
        if needed > self._workspaces[-1].nbytes:  # the smaller ones stay, for graphs that use them
            self._workspaces.append(self._workspaces[-1].new_empty(2 * needed))
        stream = None if self.emulated else torch.cuda.current_stream().cuda_stream
        cuda, workspace = binding.DEVICES.index("cuda"), self._workspaces[-1].data_ptr()
        self.library.run(op, binding.Context(cuda, 0, stream, workspace, needed))

    def timer(self, run: Callable[[], object], units: int = 1) -> Timer:
        """Replays `run` as a CUDA graph."""
        if self.emulated:
            return wall_timer(run, units)
        run()
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            run()
            graph.capture_end()

        def timer(_keep_alive: object = run) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # so that the timed one is queued behind work, and waits for no launch
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000 / units

        return timer

    def time_in_turns(
        self, timers: Mapping[Name, Timer], rounds: int = ROUNDS
    ) -> dict[Name, float]:
        """Each one's median, in microseconds. A rehearsal has one turn."""
        turns = range(1 if self.emulated else rounds)
        times = [{name: timer() for name, timer in timers.items()} for _ in turns]
        return {name: 1e6 * statistics.median(turn[name] for turn in times) for name in timers}

    def read_bandwidth(self) -> float:
        """Bytes a second, by a kernel that only reads."""
        source = torch.zeros(1 << (18 if self.emulated else 29), device=self.device)
        timer = self.timer(source.sum)
        return source.nbytes / min(timer() for _ in range(ROUNDS))


def wall_timer(run: Callable[[], object], units: int) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) / units

    return timer


def require_close(name: str, got: torch.Tensor, expected: torch.Tensor, limit: float) -> float:
    error = float((got.to(expected) - expected).norm() / expected.norm())
    if not error < limit:
        raise CheckFailed(f"{name} is wrong: its relative error is {error:.2g}")
    return error


@dataclass
class Weight:
    """The codes, scales and zeros of docs/ops.md."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    bits: int

    @classmethod
    def random(cls, n: int, k: int, device: str, block: int = 32, bits: int = 4) -> "Weight":
        """It keeps activations near 1. As in a default rewrite, 8 bits have no zero points."""

        def random_bytes(*shape: int) -> torch.Tensor:
            return torch.randint(0, 256, shape, dtype=torch.uint8, device=device)

        blocks = k // block
        scales = (torch.rand(n, blocks, device=device) + 0.5) / (2 ** (bits - 1) * k**0.5)
        zeros = random_bytes(n, Packing(bits).byte_count(blocks)) if bits < 8 else None
        return cls(random_bytes(n, blocks, block * bits // 8), scales.half(), zeros, bits)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor in (self.codes, self.scales, self.zeros) if tensor is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def unpacked(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes [N, blocks, block size] and the zeros [N, blocks], one to a byte."""
        if self.zeros is None:
            return self.codes, torch.full_like(self.scales, 128)
        zeros = self._unpack(self.zeros)[:, : self.scales.shape[1]]
        return self._unpack(self.codes), zeros

    def _unpack(self, packed: torch.Tensor) -> torch.Tensor:
        starts = torch.arange(8 * packed.shape[-1] // self.bits, device=packed.device) * self.bits
        low, high = (packed[..., bit // 8].int() for bit in (starts, starts + self.bits - 1))
        return ((low | high << 8) >> (starts % 8).int() & Packing(self.bits).top).byte()

    def rows(self, first: int, count: int) -> "Weight":
        own = slice(first, first + count)
        zeros = None if self.zeros is None else self.zeros[own]
        return Weight(self.codes[own], self.scales[own], zeros, self.bits)

    def dense(self) -> torch.Tensor:
        codes, zeros = self.unpacked()
        return ((codes.float() - zeros[..., None]) * self.scales[..., None]).flatten(1)

    def struct(self) -> binding.Weight:
        n, blocks, block_bytes = self.codes.shape
        block = block_bytes * 8 // self.bits
        pointers = map(address, (self.codes, self.scales, self.zeros))
        return binding.Weight(*pointers, n, blocks * block, self.bits, block, TYPES[torch.half])

    def product(self, a: torch.Tensor, y: torch.Tensor) -> binding.QuantMatMul:
        op = binding.QuantMatMul(self.struct(), address(a), m=len(a), type=TYPES[a.dtype])
        op.outputs, op.widths = (address(y),), (y.shape[1],)
        op.constant_weight = True
        return op


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def argument_parser(description: str | None, sweeps: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("library", nargs="?", help="by default, the installed one")
    parser.add_argument("--dtype", default="float16", choices=("float16", "bfloat16", "float32"))
    if sweeps:
        parser.add_argument(
            "--sweep", action="store_true", help="also time the other launch shapes"
        )
    parser.add_argument("--json", type=Path, help="a file for the figures")
    return parser


def print_row(*cells: object, header: bool = False) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("| --- " * len(cells) + "|")


def save(path: Path | None, figures: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(figures, indent=1))
