"""Time the experts of one layer on a GPU: two ExpertMatMul nodes, through the C entry point.

    python benchmarks/cuda_experts.py [LIBRARY] [--models NAME ...] [--tokens M ...] [--bits B]

Weights are random, and tokens choose experts evenly. The result is first checked against float32.
A CUDA graph then replays several routings, so that L2 holds little of what a token needs. "Plain"
is a dense MLP as wide as one token's experts together: the same arithmetic with no routing, and for
one token the same bytes. Bandwidth counts the experts that were chosen.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import cuda_timing as timing
import torch
from cuda_timing import TYPES, Card, Weight, address, print_row
from torch.nn import functional

from onnxq.quant.packing import KERNEL_BITS
from onnxq.running import binding

SILU = binding.GATES.index("silu")


@dataclass(frozen=True)
class Shape:
    experts: int
    choices: int
    hidden: int
    mlp: int


SHAPES = {
    "tiny": Shape(8, 2, 64, 32),
    "Qwen3-30B-A3B": Shape(128, 8, 2048, 768),
    "Mixtral-8x7B": Shape(8, 2, 4096, 14336),
}


class Layer:
    def __init__(self, card: Card, shape: Shape, bits: int, a: torch.Tensor) -> None:
        self.card, self.shape, self.a = card, shape, a
        self.up = Weight.random(shape.experts * 2 * shape.mlp, shape.hidden, card.device, bits=bits)
        self.down = Weight.random(shape.experts * shape.hidden, shape.mlp, card.device, bits=bits)
        self.weights = torch.randn(len(a), shape.choices, device=card.device).softmax(-1).to(a)
        self.inner = a.new_empty(len(a), shape.choices * shape.mlp)
        self.y = torch.empty_like(a)

    def expert(self, stacked: Weight, first: int, count: int = 1) -> Weight:
        rows = len(stacked.codes) // self.shape.experts
        return stacked.rows(first * rows, count * rows)

    def route(self) -> torch.Tensor:
        scores = torch.rand(len(self.a), self.shape.experts, device=self.card.device)
        return scores.topk(self.shape.choices).indices

    def run(self, chosen: torch.Tensor) -> None:
        def node(stacked: Weight, a: torch.Tensor, y: torch.Tensor, **fields: Any) -> None:
            first = self.expert(stacked, 0).struct()
            op = binding.ExpertMatMul(first, address(a), address(chosen), **fields)
            op.tokens, op.choices, op.experts = *chosen.shape, self.shape.experts
            op.output, op.type = address(y), TYPES[a.dtype]
            self.card.run(op)

        node(self.up, self.a, self.inner, gate=SILU)
        node(self.down, self.inner, self.y, weights=address(self.weights), per_choice=True)

    def run_plain(self, turn: int) -> None:
        """On the bytes of some neighbouring experts, which differ from turn to turn."""
        shape = self.shape
        first = turn * shape.choices % (shape.experts - shape.choices + 1)
        up = self.expert(self.up, first, shape.choices).product(self.a, self.inner)
        up.gate = SILU
        down = self.expert(self.down, first, shape.choices).product(self.inner, self.y)
        down.weight.n, down.weight.k = shape.hidden, self.inner.shape[1]
        self.card.run(up)
        self.card.run(down)

    def expected(self, chosen: torch.Tensor) -> torch.Tensor:
        y = torch.zeros_like(self.y, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, choices = torch.where(chosen == expert)
            both = self.a[tokens].float() @ self.expert(self.up, expert).dense().T
            inner = functional.silu(both[:, 0::2]) * both[:, 1::2]
            rows = inner @ self.expert(self.down, expert).dense().T
            y.index_add_(0, tokens, rows * self.weights[tokens, choices, None])
        return y


def measure(layer: Layer) -> dict[str, float]:
    card = layer.card
    routings = [layer.route() for _ in range(2 if card.emulated else 16)]
    routed = card.timer(lambda: list(map(layer.run, routings)), len(routings))
    plain = card.timer(lambda: list(map(layer.run_plain, range(len(routings)))), len(routings))
    routings[-1].copy_(layer.route())  # a replay must follow a routing that it has not seen
    layer.y.fill_(torch.nan)
    routed()
    limit = 4 * max(torch.finfo(dtype).eps for dtype in (layer.y.dtype, torch.half))
    error = timing.require_close("the layer", layer.y, layer.expected(routings[-1]), limit)
    share = sum(len(chosen.unique()) for chosen in routings) / len(routings) / layer.shape.experts
    times = card.time_in_turns({"routed": routed, "plain": plain}, 5)
    return times | {"error": error, "bytes": share * (layer.up.nbytes + layer.down.nbytes)}


def main() -> None:
    parser = timing.argument_parser(__doc__, sweeps=False)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES)[1:])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 128, 512, 2048])
    parser.add_argument("--bits", type=int, choices=KERNEL_BITS, default=4)
    options = parser.parse_args()
    card = Card(options.library)
    torch.manual_seed(0)

    bandwidth = card.read_bandwidth()
    print(f"{card.name} reads {bandwidth / 1e9:.0f} GB/s.\n")
    print_row("Model", "Tokens", "µs", "Bandwidth", "TFLOP/s", "Plain, µs", header=True)
    layers = []
    for name, tokens in itertools.product(options.models, options.tokens):
        shape = SHAPES[name]
        a = torch.randn(tokens, shape.hidden, device=card.device).to(getattr(torch, options.dtype))
        figures = measure(Layer(card, shape, options.bits, a))
        layers.append({"model": name, "tokens": tokens, **figures})
        own, operations = figures["routed"], 6 * tokens * shape.choices * shape.hidden * shape.mlp
        share = figures["bytes"] / own * 1e6 / bandwidth
        cells = (f"{own:.1f}", f"{share:.0%}", f"{operations / own / 1e6:.1f}")
        print_row(name, tokens, *cells, f"{figures['plain']:.1f}")
    settings = {"card": card.name, "dtype": options.dtype, "bits": options.bits}
    timing.save(options.json, settings | {"bytes_per_second": bandwidth, "layers": layers})


if __name__ == "__main__":
    main()
