"""Time Int4MatMul on a GPU against cuBLAS float16, torch's INT4 kernel and MatMulNBits.

    python benchmarks/cuda_matmul.py [LIBRARY] [--shapes KxN ...] [--rows M ...] [--blocks B ...]

Each contender is first checked against a float32 product. It then runs as a CUDA graph over enough
copies of its weight to push them out of L2, in turns with the others; figures are medians. Ours has
zero points and float16 scales. torch's kernel takes only bfloat16. Bandwidth is the bytes of our
weight a second, as a share of what a large device-to-device copy moves.

Given the emulated library, it rehearses on the CPU, and its figures mean nothing.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import torch

import onnxq
from onnxq.diagnosis.elements import ONNX_TYPES
from onnxq.errors import CheckFailed
from onnxq.running import binding

ROUNDS = 15
FLOAT16 = ONNX_TYPES["float16"]
RIVALS = ("cuBLAS", "torch INT4", "MatMulNBits")
AIMED_SHAPE = (4096, 12288)

# Runs one product on each copy of a weight, and returns the seconds that a product took.
Timer = Callable[[], float]


@dataclass
class Problem:
    a: torch.Tensor
    codes: torch.Tensor  # [N, G, block], one to a byte
    scales: torch.Tensor  # [N, G]
    zeros: torch.Tensor  # [N, G]

    @classmethod
    def random(cls, m: int, k: int, n: int, block: int, device: str) -> "Problem":
        def nibbles(*shape: int) -> torch.Tensor:
            return torch.randint(0, 16, shape, dtype=torch.uint8, device=device)

        scales = (torch.rand(n, k // block, device=device) + 0.5) / (8 * k**0.5)
        a = torch.randn(m, k, device=device)
        return cls(a.half(), nibbles(n, k // block, block), scales.half(), nibbles(n, k // block))

    def dense(self) -> torch.Tensor:
        centred = self.codes.float() - self.zeros.float()[..., None]
        return (centred * self.scales.float()[..., None]).flatten(1)

    def packed(self) -> list[torch.Tensor]:
        """The codes, scales and zeros of docs/ops.md."""
        zeros = torch.nn.functional.pad(self.zeros, (0, self.zeros.shape[1] % 2))
        codes, zeros = (x[..., 0::2] | x[..., 1::2] << 4 for x in (self.codes, zeros))
        return [codes.contiguous(), self.scales, zeros.contiguous()]

    def require_close(self, name: str, y: torch.Tensor) -> None:
        expected = self.a.float() @ self.dense().T
        error = float((y.to(expected) - expected).norm() / expected.norm())
        if not error < 4 * torch.finfo(y.dtype).eps:
            raise CheckFailed(f"{name} is wrong: its relative error is {error:.2g}")


def count_bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def make_copies(tensors: list[torch.Tensor], device: torch.device) -> list[list[torch.Tensor]]:
    count = 2
    if device.type == "cuda":
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        count = min(max(16, 4 * cache_bytes // count_bytes(tensors)), 512)
    return [[tensor.clone() for tensor in tensors] for _ in range(count)]


def wall_timer(run: Callable[[], object], products: int) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) / products

    return timer


def graph_timer(call: Callable[..., object], copies: list[list[torch.Tensor]]) -> Timer:
    def run() -> None:
        for copy in copies:
            call(*copy)

    if not copies[0][0].is_cuda:
        return wall_timer(run, len(copies))
    run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def timer(_keep_alive: object = run) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # so that the timed one is queued behind work, and waits for no launch
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / len(copies)

    return timer


def ours(problem: Problem, library: binding.Library) -> Timer:
    a, (n, _, block) = problem.a, problem.codes.shape
    y = a.new_empty(len(a), n)

    def describe(*weight: torch.Tensor) -> binding.MatMul:
        addresses = (tensor.data_ptr() for tensor in weight)
        op = binding.MatMul(binding.Weight(*addresses, n, a.shape[1], 4, block, FLOAT16))
        op.a, op.outputs, op.widths = a.data_ptr(), (y.data_ptr(),), (n,)
        op.m, op.type = len(a), FLOAT16
        return op

    copies = make_copies(problem.packed(), a.device)
    workspace = a.new_empty(library.workspace_bytes(describe(*copies[0])), dtype=torch.uint8)

    def call(*weight: torch.Tensor) -> None:
        stream = torch.cuda.current_stream().cuda_stream if a.is_cuda else None
        device = binding.DEVICES.index("cuda")
        context = binding.Context(device, 0, stream, workspace.data_ptr(), workspace.nbytes)
        library.run(describe(*weight), context)

    timer = graph_timer(call, copies)
    y.fill_(torch.nan)
    timer()  # so it is the graph's result that is checked
    problem.require_close("onnxq", y)
    return timer


def cublas(problem: Problem) -> Timer:
    def call(weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(problem.a, weight)

    weight = problem.dense().half()
    problem.require_close("cuBLAS", call(weight))
    return graph_timer(call, make_copies([weight], weight.device))


def torch_int4(problem: Problem) -> Timer:
    """Its weight is (code − 8) × scale + offset."""
    a, codes, block = problem.a.bfloat16(), problem.codes.flatten(1), problem.codes.shape[2]
    offsets = (8 - problem.zeros.float()) * problem.scales.float()
    pairs = torch.stack([problem.scales.float().T, offsets.T], -1).bfloat16().contiguous()
    if a.is_cuda:
        inner_tiles = next(tiles for tiles in (8, 4, 2) if a.shape[1] % (16 * tiles) == 0)
        high_first = (codes[:, 0::2] << 4 | codes[:, 1::2]).contiguous()
        packed = torch.ops.aten._convert_weight_to_int4pack(high_first, inner_tiles)
        multiply = torch.ops.aten._weight_int4pack_mm
    else:
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        multiply = torch.ops.aten._weight_int4pack_mm_for_cpu

    def call(packed: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        return multiply(a, packed, block, pairs)

    problem.require_close("torch INT4", call(packed, pairs))
    return graph_timer(call, make_copies([packed, pairs], a.device))


def matmul_nbits(problem: Problem) -> Timer:
    """One session with a node for each copy. Its time includes one graph launch, for all nodes."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise RuntimeError("needs onnx and onnxruntime-gpu")
    import onnxruntime
    from onnx import helper, numpy_helper

    device = problem.a.device.type
    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError("needs onnxruntime-gpu")
    (m, k), (n, _, block) = problem.a.shape, problem.codes.shape
    sizes = {"K": k, "N": n, "bits": 4, "block_size": block}
    nodes, weights = [], []
    for i, copy in enumerate(make_copies(problem.packed(), problem.a.device)):
        names = [f"{part}{i}" for part in ("codes", "scales", "zeros")]
        # Rolled, or ONNX Runtime might keep one copy of equal tensors.
        arrays = (tensor.roll(i, 0).cpu().numpy() for tensor in copy)
        weights += map(numpy_helper.from_array, arrays, names)
        node = helper.make_node("MatMulNBits", ["a", *names], [f"y{i}"], **sizes)
        node.domain = "com.microsoft"
        nodes.append(node)
    a = helper.make_tensor_value_info("a", FLOAT16, [m, k])
    outputs = [helper.make_tensor_value_info(node.output[0], FLOAT16, [m, n]) for node in nodes]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", [a], outputs, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    options = {"enable_cuda_graph": "1"} if device == "cuda" else {}
    session = onnxruntime.InferenceSession(model, providers=[(provider, options)])
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")

    bound, value = session.io_binding(), onnxruntime.OrtValue
    values = [value.ortvalue_from_numpy(problem.a.cpu().numpy(), device)]
    bound.bind_ortvalue_input("a", values[0])
    for output in outputs:
        values.append(value.ortvalue_from_shape_and_type([m, n], np.float16, device))
        bound.bind_ortvalue_output(output.name, values[-1])

    def run(_keep_alive: object = values) -> None:
        session.run_with_iobinding(bound)

    for _ in range(3):
        run()
    problem.require_close("MatMulNBits", torch.from_numpy(values[1].numpy()))
    return wall_timer(run, len(nodes))


def copy_bandwidth(device: str) -> float:
    """Bytes a second, read and written."""
    source = torch.zeros(1 << (29 if device == "cuda" else 20), dtype=torch.uint8, device=device)
    timer = graph_timer(torch.empty_like(source).copy_, [[source]] * 4)
    return 2 * source.nbytes / min(timer() for _ in range(ROUNDS))


def measure(problem: Problem, library: binding.Library, absent: dict[str, str]) -> dict[str, float]:
    """Each contender's seconds. Why a rival did not run goes into `absent`."""
    timers = {"onnxq": ours(problem, library)}
    for name, rival in zip(RIVALS, (cublas, torch_int4, matmul_nbits), strict=True):
        try:
            timers[name] = rival(problem)
        except Exception as error:  # whatever another library raises, ours is still timed
            absent[name] = str(error).strip().split("\n")[0]
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def aim(m: int, k: int, n: int, ratio: float | None) -> str:
    wanted = 3.0 if m <= 16 else 0.8 if m == 2048 else None
    if (k, n) != AIMED_SHAPE or wanted is None or ratio is None:
        return ""
    return f"{wanted}× {'met' if ratio >= wanted else 'missed'}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", help="by default, the installed one")
    parser.add_argument("--shapes", nargs="+", default=["4096x12288", "12288x4096", "4096x4096"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 8, 16, 32, 64, 256, 2048])
    parser.add_argument("--blocks", nargs="+", type=int, default=[32, 128])
    options = parser.parse_args(arguments)
    library = binding.Library(options.library or onnxq.library_path())
    device = "cpu" if library.cuda_architectures() == ["emulated"] else "cuda"
    torch.manual_seed(0)

    bandwidth = copy_bandwidth(device)
    card = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal under emulation"
    print(f"{card}; a copy moves {bandwidth / 1e9:.0f} GB/s. Ratios above 1 are in our favour.\n")
    header = ["K×N", "Block", "M", "µs", "Bandwidth", "TFLOP/s", *RIVALS, "Aim"]
    print("|", " | ".join(header), "|\n" + "| --- " * len(header) + "|")
    absent: dict[str, str] = {}
    for shape, block, m in itertools.product(options.shapes, options.blocks, options.rows):
        k, n = map(int, shape.split("x"))
        if k % block:
            parser.error(f"K={k} is not a multiple of the block size {block}")
        problem = Problem.random(m, k, n, block, device)
        seconds = measure(problem, library, absent)
        own = seconds["onnxq"]
        ratios = {name: seconds[name] / own for name in RIVALS if name in seconds}
        share = count_bytes(problem.packed()) / own / bandwidth
        cells = [f"{k}×{n}", block, m, f"{own * 1e6:.1f}", f"{share:.0%}"]
        cells += [f"{2 * m * k * n / own / 1e12:.1f}"]
        cells += [f"{ratios[name]:.2f}×" if name in ratios else "–" for name in RIVALS]
        print(
            "|", " | ".join(map(str, [*cells, aim(m, k, n, ratios.get("cuBLAS"))])), "|", flush=True
        )
    for name, reason in absent.items():
        print(f"\n{name} was left out: {reason}")


if __name__ == "__main__":
    main()
