"""Time our products against ONNX Runtime's symmetric MatMulNBits.

    python benchmarks/cpu_matmul.py [CASE ...] [--threads 2]

Each graph holds enough different copies of its weight to push them out of the cache. Ours are
mapped from a file, as in a rewritten model, and have zero points unless they are 8-bit. At M=1 the
bytes that we read a second are also set against a plain streaming read on the same threads.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from cpu_sessions import bound_run, median_ratio, open_session, read_shares, time_in_turns
from onnx import helper

import onnxq
from onnxq.quant import Packing
from onnxq.running.binding import Library


@dataclass(frozen=True)
class Case:
    k: int
    n: int
    rows: tuple[int, ...]
    bits: int = 4
    block_size: int = 32
    dtype: str = "float32"
    compute: str = "int8"
    gate: str = ""  # only ours does the work of the gate, or of the split
    split: tuple[int, ...] = ()

    @property
    def widths(self) -> tuple[int, ...]:
        return self.split or (self.n // 2 if self.gate else self.n,)


CASES = {
    "default": Case(4096, 4096, (1, 4, 16, 256)),
    "batches": Case(4096, 4096, (2, 3, 5, 6, 8)),
    "block128": Case(4096, 4096, (1, 4, 16, 256), block_size=128),
    "float16": Case(4096, 4096, (1, 4, 16, 256), dtype="float16"),
    "float": Case(4096, 4096, (1, 4, 16, 256), compute="float"),
    # The shapes of SmolLM2-135M.
    "qkv": Case(576, 960, (1, 4, 16, 128), split=(576, 192, 192)),
    "proj": Case(576, 576, (1, 4, 16, 128)),
    "gate_up": Case(576, 3072, (1, 4, 16, 128), gate="silu"),
    "down": Case(1536, 576, (1, 4, 16, 128)),
    "head": Case(576, 49152, (1, 4, 16, 128), bits=8),
    # MatMulNBits lacks these widths, so it has 8 bits.
    "head6": Case(576, 49152, (1,), bits=6),
    "head5": Case(576, 49152, (1,), bits=5),
}


def random_weight(case: Case, rng: np.random.Generator, ours: bool) -> list[np.ndarray]:
    blocks = case.k // case.block_size
    packing = Packing(case.bits)
    codes = rng.integers(0, 256, (case.n, blocks, packing.byte_count(case.block_size)), np.uint8)
    scales = rng.uniform(0.005, 0.01, (case.n, blocks)).astype("float16" if ours else case.dtype)
    zeros = rng.integers(0, 256, (case.n, packing.byte_count(blocks)), np.uint8)
    return [codes, scales, zeros] if ours and case.bits < 8 else [codes, scales]


def append_tensor(data: BinaryIO, name: str, values: np.ndarray) -> onnx.TensorProto:
    data.write(bytes(-data.tell() % 64))
    tensor = onnx.TensorProto(
        name=name,
        dims=values.shape,
        data_type=helper.np_dtype_to_tensor_dtype(values.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    place = {"location": Path(data.name).name, "offset": data.tell(), "length": values.nbytes}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    data.write(values.data)
    return tensor


def product_node(case: Case, weight: list[str], name: str, ours: bool) -> onnx.NodeProto:
    shape: dict = {"K": case.k, "N": case.n, "block_size": case.block_size}
    if not ours:
        shape |= {"bits": case.bits, "accuracy_level": 4 if case.compute == "int8" else 0}
        return helper.make_node(
            "MatMulNBits", ["x", *weight], [name], domain="com.microsoft", **shape
        )
    shape |= {"compute": case.compute, "gate": case.gate or None, "split": case.split or None}
    outputs = [f"{name}.{i}" for i in range(len(case.widths))]
    return helper.make_node(
        "QuantMatMul", ["x", *weight], outputs, domain="ai.onnxq", bits=case.bits, **shape
    )


class Contender:
    """A session that multiplies one input by each copy of a weight."""

    def __init__(self, case: Case, copies: int, threads: int, folder: Path, ours: bool) -> None:
        if not ours and case.bits in (5, 6):
            case = replace(case, bits=8)
        weight = random_weight(case, np.random.default_rng(0), ours)
        self.weight_bytes = copies * sum(part.nbytes for part in weight)
        self.widths = case.widths if ours else (case.n,)
        path = folder / ("ours.onnx" if ours else "theirs.onnx")
        nodes, initializers = [], []
        with open(f"{path}.data", "wb") as data:
            for copy in range(copies):
                weight[0].flat[:8] = list(copy.to_bytes(8, "little"))  # so that none is shared
                parts = [append_tensor(data, f"w{copy}.{i}", part) for i, part in enumerate(weight)]
                nodes.append(product_node(case, [part.name for part in parts], f"y{copy}", ours))
                initializers += parts
            data.flush()
            os.fsync(data.fileno())  # or the disk would be busy during the timing
        outputs = [output for node in nodes for output in node.output]
        self.session = open_session(
            nodes, initializers, outputs, np.dtype(case.dtype), threads, str(path)
        )

    def runner(self, x: np.ndarray) -> Callable[[], object]:
        self.results = [np.empty((len(x), width), x.dtype) for width in self.widths]
        return bound_run(self.session, x, self.results)


def run_case(
    name: str, options: argparse.Namespace, folder: Path, pool: ThreadPoolExecutor
) -> None:
    case = CASES[name]
    copies = -(-options.megabytes * 10**6 * 8 // (case.k * case.n * case.bits))
    ours, theirs = (
        Contender(case, copies, options.threads, folder, side) for side in (True, False)
    )
    shares = np.array_split(np.ones(ours.weight_bytes // 4, np.int32), options.threads)
    for m in options.rows or case.rows:
        x = np.random.default_rng(m).normal(size=(m, case.k)).astype(case.dtype)
        runs = [ours.runner(x), theirs.runner(x)]
        if m == 1:
            runs.append(lambda: read_shares(shares, pool))
        times = time_in_turns(runs, options.seconds)
        our_time, their_time = map(statistics.median, times[:2])
        line = (
            f"{name:9} {case.k:5} {case.n:6} {m:4} {our_time / copies * 1e6:9.1f} "
            f"{their_time / copies * 1e6:11.1f} {median_ratio(times[1], times[0]):6.2f} "
            f"{2e-9 * m * case.k * case.n * copies / our_time:6.0f} "
            f"{1e-9 * ours.weight_bytes / our_time:5.1f}"
        )
        print(line + (f" {median_ratio(times[2], times[0]):12.2f}" if m == 1 else ""), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all of: {', '.join(CASES)}")
    parser.add_argument("--rows", type=int, nargs="+", help="values of M, instead of the case's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1, help="for each line")
    parser.add_argument(
        "--megabytes", type=int, default=128, help="of weights; well over the cache"
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    print(f"{Library(onnxq.library_path()).instruction_set()}, {options.threads} threads")
    print("case          K      N    M  onnxq µs  MatMulNBits  ratio  GOP/s  GB/s  of streaming")
    with ThreadPoolExecutor(options.threads) as pool:
        for name in options.cases or CASES:
            with tempfile.TemporaryDirectory() as folder:
                run_case(name, options, Path(folder), pool)


if __name__ == "__main__":
    main()
