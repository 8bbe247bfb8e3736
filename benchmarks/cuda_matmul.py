"""Time QuantMatMul on a GPU against cuBLAS float16, torch's INT4 kernel and MatMulNBits.

    python benchmarks/cuda_matmul.py [LIBRARY] [--shapes KxN ...] [--rows M ...] [--bits B ...]

Each contender is first checked against a float32 product. It then runs as a CUDA graph over enough
copies of its weight to push them out of L2, in turns with the others; figures are medians. Ours has
zero points below 8 bits, float16 scales and a constant weight. torch's kernel takes only bfloat16,
and like MatMulNBits is timed only at 4 bits. Bandwidth is the bytes of our weight a second, as a
share of what a large sum reads.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import cuda_timing as timing
import numpy as np
import torch
from cuda_timing import TYPES, Card, Timer, Weight, print_row, wall_timer

from onnxq.diagnosis.cuda_plans import Plan, forced_plan, list_plans
from onnxq.quant.packing import KERNEL_BITS

RIVALS = ("cuBLAS", "torch INT4", "MatMulNBits")


@dataclass
class Problem:
    a: torch.Tensor
    weight: Weight
    block: int

    @cached_property
    def expected(self) -> torch.Tensor:
        return self.a.float() @ self.weight.dense().T

    @cached_property
    def copies(self) -> list[Weight]:
        return [
            Weight(codes, scales, zeros[0] if zeros else None, self.weight.bits)
            for codes, scales, *zeros in make_copies(self.weight.tensors)
        ]

    def require_close(self, name: str, y: torch.Tensor) -> None:
        epsilon = max(torch.finfo(dtype).eps for dtype in (y.dtype, torch.half))
        timing.require_close(name, y, self.expected, 4 * epsilon)


def make_copies(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    count = 2
    if tensors[0].is_cuda:
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        count = min(max(16, 4 * cache_bytes // sum(tensor.nbytes for tensor in tensors)), 512)
    return [[tensor.clone() for tensor in tensors] for _ in range(count)]


def time_copies(card: Card, call: Callable[..., object], tensors: list[torch.Tensor]) -> Timer:
    copies = make_copies(tensors)

    def run() -> None:
        for copy in copies:
            call(*copy)

    return card.timer(run, len(copies))


def ours(card: Card, problem: Problem, plan: Plan) -> Timer:
    y = torch.empty_like(problem.expected, dtype=problem.a.dtype)

    def run() -> None:
        with forced_plan(plan):
            for copy in problem.copies:
                card.run(copy.product(problem.a, y))

    timer = card.timer(run, len(problem.copies))
    y.fill_(torch.nan)
    timer()  # so it is the graph's result that is checked
    problem.require_close(f"onnxq's plan {plan}", y)
    return timer


def cublas(card: Card, problem: Problem) -> Timer:
    a, weight = problem.a.half(), problem.weight.dense().half()

    def call(weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(a, weight)

    problem.require_close("cuBLAS", call(weight))
    return time_copies(card, call, [weight])


def torch_int4(card: Card, problem: Problem) -> Timer:
    """Its weight is (code − 8) × scale + offset."""
    a, scales = problem.a.bfloat16(), problem.weight.scales.float()
    blocks, zeros = problem.weight.unpacked()
    codes, offsets = blocks.flatten(1), (8 - zeros.float()) * scales
    pairs = torch.stack([scales.T, offsets.T], -1).bfloat16().contiguous()
    if a.is_cuda:
        inner_tiles = next(tiles for tiles in (8, 4, 2) if a.shape[1] % (16 * tiles) == 0)
        high_first = (codes[:, 0::2] << 4 | codes[:, 1::2]).contiguous()
        packed = torch.ops.aten._convert_weight_to_int4pack(high_first, inner_tiles)
        multiply = torch.ops.aten._weight_int4pack_mm
    else:
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        multiply = torch.ops.aten._weight_int4pack_mm_for_cpu

    def call(packed: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        return multiply(a, packed, problem.block, pairs)

    problem.require_close("torch INT4", call(packed, pairs))
    return time_copies(card, call, [packed, pairs])


def matmul_nbits(card: Card, problem: Problem) -> Timer:
    """One session with a node for each copy. Its time includes one graph launch, for all nodes."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise RuntimeError("needs onnx and onnxruntime-gpu")
    import onnxruntime
    from onnx import helper, numpy_helper

    device = card.device
    provider = f"{device.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError("needs onnxruntime-gpu")
    (m, k), n, block = problem.a.shape, len(problem.weight.codes), problem.block
    sizes = {"K": k, "N": n, "bits": 4, "block_size": block}
    nodes, weights = [], []
    for i, copy in enumerate(make_copies(problem.weight.tensors)):
        names = [f"{part}{i}" for part in ("codes", "scales", "zeros")]
        # Rolled, or ONNX Runtime might keep one copy of equal tensors.
        arrays = (tensor.roll(i, 0).cpu().numpy() for tensor in copy)
        weights += map(numpy_helper.from_array, arrays, names)
        node = helper.make_node("MatMulNBits", ["a", *names], [f"y{i}"], **sizes)
        node.domain = "com.microsoft"
        nodes.append(node)
    a = helper.make_tensor_value_info("a", TYPES[torch.half], [m, k])
    outputs = [
        helper.make_tensor_value_info(node.output[0], TYPES[torch.half], [m, n]) for node in nodes
    ]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", [a], outputs, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    options = {"enable_cuda_graph": "1"} if device == "cuda" else {}
    session = onnxruntime.InferenceSession(model, providers=[(provider, options)])
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")

    bound, value = session.io_binding(), onnxruntime.OrtValue
    values = [value.ortvalue_from_numpy(problem.a.half().cpu().numpy(), device)]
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


def measure(
    card: Card, problem: Problem, rivals: list[str], sweep: bool, absent: dict[str, str]
) -> dict[str, Any]:
    """Microseconds, by plan and by rival. Why a rival did not run goes into `absent`."""
    plans = list_plans(card.library, problem.weight.product(problem.a, problem.expected))
    plans = plans if sweep else plans[:1]
    timers = {str(plan): ours(card, problem, plan) for plan in plans}
    for name, rival in zip(RIVALS, (cublas, torch_int4, matmul_nbits), strict=True):
        try:
            if name in rivals and (rival is cublas or problem.weight.bits == 4):
                timers[name] = rival(card, problem)
        except Exception as error:  # whatever another library raises, ours is still timed
            absent[name] = str(error).strip().split("\n")[0]
    times = card.time_in_turns(timers, 5 if sweep else timing.ROUNDS)
    return {"plans": {name: times.pop(name) for name in map(str, plans)}, "rivals": times}


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", default=["4096x12288", "12288x4096", "4096x4096"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 16, 32, 64, 128, 256, 2048])
    parser.add_argument("--blocks", nargs="+", type=int, default=[32])
    parser.add_argument("--bits", nargs="+", type=int, choices=KERNEL_BITS, default=[4])
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    options = parser.parse_args()
    card = Card(options.library)
    torch.manual_seed(0)

    bandwidth = card.read_bandwidth()
    print(f"{card.name} reads {bandwidth / 1e9:.0f} GB/s. Ratios above 1 are in our favour.\n")
    columns = ["K×N", "Bits", "Block", "M", "µs", "Bandwidth", "TFLOP/s", *options.rivals, "Plan"]
    print_row(*columns, *["Best plan"] * options.sweep, header=True)
    rows, absent = [], {}
    sizes = itertools.product(options.shapes, options.bits, options.blocks, options.rows)
    for shape, bits, block, m in sizes:
        k, n = map(int, shape.split("x"))
        if k % block:
            parser.error(f"K={k} is not a multiple of the block size {block}")
        a = torch.randn(m, k, device=card.device).to(getattr(torch, options.dtype))
        problem = Problem(a, Weight.random(n, k, card.device, block, bits), block)
        times = measure(card, problem, options.rivals, options.sweep, absent)
        rows.append({"k": k, "n": n, "bits": bits, "block_size": block, "m": m, **times})

        plans, rivals = times["plans"], times["rivals"]
        (chosen, own), best = next(iter(plans.items())), min(plans, key=plans.get)
        share = problem.weight.nbytes / own * 1e6 / bandwidth
        cells = [f"{k}×{n}", bits, block, m, f"{own:.1f}", f"{share:.0%}"]
        cells += [f"{2 * m * k * n / own / 1e6:.1f}"]
        cells += [
            f"{rivals[name] / own:.2f}×" if name in rivals else "–" for name in options.rivals
        ]
        print_row(*cells, chosen, *[f"{best}: {plans[best]:.1f}"] * options.sweep)
    for name, reason in absent.items():
        print(f"\n{name} was left out: {reason}")
    figures = {"card": card.name, "dtype": options.dtype, "bytes_per_second": bandwidth}
    timing.save(options.json, figures | {"microseconds": rows, "left_out": absent})


if __name__ == "__main__":
    main()
