"""Time a whole step of a Llama with random weights on a GPU, through the C entry point.

    python benchmarks/cuda_step.py [LIBRARY] [--models 1B 8B] [--contexts 128 2048] [--sweep]

A step is the lookup, five ops a layer, the 8-bit head on the last token, and the greedy pick, as
one CUDA graph. Its logits are first checked against float32. This is the kernels alone: see
end_to_end.py for what `onnxq generate` takes.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import cuda_timing as timing
import torch
from cuda_timing import TYPES, Card, Timer, Weight, address, print_row
from torch.nn import functional

from onnxq.diagnosis.cuda_plans import Plan, forced_plan, list_plans
from onnxq.running import binding

EPSILON = 1e-5


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocabulary: int

    @property
    def hidden(self) -> int:
        return self.heads * self.head_size

    @property
    def qkv_heads(self) -> list[int]:
        return [self.heads, self.kv_heads, self.kv_heads]


SHAPES = {
    "tiny": Shape(2, 4, 2, 32, 256, 256),
    "135M": Shape(30, 9, 3, 64, 1536, 49152),
    "1B": Shape(16, 32, 8, 64, 8192, 128256),
    "8B": Shape(32, 32, 8, 128, 14336, 128256),
}


class Llama:
    def __init__(self, shape: Shape, slots: int, dtype: torch.dtype, device: str) -> None:
        self.shape, hidden = shape, shape.hidden
        sizes = {
            "qkv": (sum(shape.qkv_heads) * shape.head_size, hidden),
            "out": (hidden, hidden),
            "gate_up": (2 * shape.mlp, hidden),
            "down": (hidden, shape.mlp),
        }
        self.layers = [
            {name: Weight.random(*size, device) for name, size in sizes.items()}
            for _ in range(shape.layers)
        ]
        self.table = Weight.random(shape.vocabulary, hidden, device, bits=8)
        self.gains = torch.rand(2 * shape.layers + 1, hidden, device=device) + 0.5
        cache = (shape.layers, 2, shape.kv_heads, slots, shape.head_size)
        self.cache = torch.randn(cache, device=device, dtype=dtype)
        rates = 1e4 ** -torch.linspace(0, 1, shape.head_size // 2, device=device)
        angles = torch.arange(slots, device=device)[:, None] * rates
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def float_logits(self, ids: torch.Tensor, context: int) -> torch.Tensor:
        """Of the last of those tokens, when they follow `context` slots of the cache."""
        shape, table, end = self.shape, self.table.dense(), context + len(ids)
        cos, sin = self.cos[context:end].float(), self.sin[context:end].float()
        seen = torch.ones(len(ids), end, dtype=torch.bool, device=ids.device).tril(context)

        def norm(x: torch.Tensor, gain: int) -> torch.Tensor:
            return functional.rms_norm(x, [shape.hidden], self.gains[gain], EPSILON)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        x = table[ids]
        for i, layer in enumerate(self.layers):
            heads = (norm(x, 2 * i) @ layer["qkv"].dense().T).unflatten(1, (-1, shape.head_size))
            query, key, value = heads.transpose(0, 1).split(shape.qkv_heads)
            past = self.cache[i, :, :, :context].float()
            keys, values = torch.cat([past, torch.stack([rotate(key), value])], 2)
            attended = functional.scaled_dot_product_attention(
                rotate(query), keys, values, seen, enable_gqa=True
            )
            x = x + attended.transpose(0, 1).flatten(1) @ layer["out"].dense().T
            both = norm(x, 2 * i + 1) @ layer["gate_up"].dense().T
            x = x + (functional.silu(both[:, 0::2]) * both[:, 1::2]) @ layer["down"].dense().T
        return norm(x[-1:], -1) @ table.T


class Step:
    """The ops for some new tokens after `context` slots, each with the name of its kind."""

    def __init__(self, model: Llama, tokens: int, context: int) -> None:
        shape, like = model.shape, model.cache
        self._model, self._tensors = model, []
        self._ids = torch.randint(shape.vocabulary, (tokens,), device=like.device)
        self._last = like.new_tensor([context + tokens - 1], dtype=torch.int32)
        self._expected = model.float_logits(self._ids, context)
        x, between, attended = (self._rows(tokens, shape.hidden) for _ in range(3))
        qkv = self._rows(tokens, sum(shape.qkv_heads) * shape.head_size)
        gated, self._logits = self._rows(tokens, shape.mlp), self._rows(1, shape.vocabulary)
        self._picked = self._ids.new_empty(1)

        element, ids = TYPES[like.dtype], address(self._ids)
        lookup = binding.Gather(model.table.struct(), ids, address(x), tokens, 8, element)
        self.ops: list[tuple[str, binding.Op]] = [("lookup", lookup)]
        for i, layer in enumerate(model.layers):
            self._multiply("qkv", layer["qkv"], x, qkv, gain=model.gains[2 * i])
            self._attend(model.cache[i], qkv, attended)
            self._multiply("out", layer["out"], attended, between, residual=x)
            self._multiply("gate_up", layer["gate_up"], between, gated, gain=model.gains[2 * i + 1])
            self._multiply("down", layer["down"], gated, x, residual=between)
        self._multiply("head", model.table, x[-1:], self._logits, gain=model.gains[-1])
        pointers = map(address, (self._logits, self._picked))
        self.ops.append(("pick", binding.Greedy(*pointers, 1, shape.vocabulary, element)))

    def timer(self, card: Card, plans: dict[str, Plan]) -> tuple[Timer, float]:
        """With those plans for those kinds of product. Also gives the logits' relative error."""

        def run() -> None:
            for kind, op in self.ops:
                with forced_plan(plans[kind]) if kind in plans else nullcontext():
                    card.run(op)

        timer = card.timer(run)
        self._logits.fill_(torch.nan)
        timer()
        largest = self._logits.max().float()
        timing.require_close("the pick", self._logits[0, self._picked], largest, 1e-9)
        limit = 0.2 if self._logits.dtype == torch.bfloat16 else 0.03
        return timer, timing.require_close("the step", self._logits, self._expected, limit)

    def _rows(self, count: int, width: int) -> torch.Tensor:
        self._tensors.append(self._model.cache.new_empty(count, width))
        return self._tensors[-1]

    def _multiply(
        self,
        kind: str,
        weight: Weight,
        a: torch.Tensor,
        y: torch.Tensor,
        gain: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> None:
        op = weight.product(a, y)
        op.residual = address(residual)
        op.gate = binding.GATES.index("silu" if kind == "gate_up" else "")
        if gain is not None:
            op.gain, op.norm, op.epsilon = address(gain), binding.NORMS.index("rms"), EPSILON
        self.ops.append((kind, op))

    def _attend(self, cache: torch.Tensor, qkv: torch.Tensor, output: torch.Tensor) -> None:
        model, shape, slots = self._model, self._model.shape, cache.shape[2]
        op = binding.Attention(batch=1, tokens=len(qkv), causal=1, type=TYPES[qkv.dtype])
        parts = qkv.split([heads * shape.head_size for heads in shape.qkv_heads], 1)
        op.query, op.key, op.value = map(address, parts)
        op.query_stride = op.key_stride = op.value_stride = qkv.shape[1]
        op.output, op.last = address(output), address(self._last)
        op.past_key = op.present_key = address(cache[0])
        op.past_value = op.present_value = address(cache[1])
        op.past_slots = op.present_slots = op.total = op.rope_rows = slots
        op.cos, op.sin, op.rotary_size = address(model.cos), address(model.sin), shape.head_size
        op.heads, op.kv_heads, op.head_size = shape.heads, shape.kv_heads, shape.head_size
        op.scale = shape.head_size**-0.5
        self.ops.append(("attention", op))


def sweep(card: Card, step: Step) -> dict[str, dict[str, float]]:
    """The whole step's microseconds, when one kind of product takes each of its plans."""
    products = {kind: op for kind, op in step.ops if isinstance(op, binding.QuantMatMul)}
    times = {}
    for kind, op in products.items():
        plans = list_plans(card.library, op)
        timers = {str(plan): step.timer(card, {kind: plan})[0] for plan in plans}
        times[kind] = card.time_in_turns(timers, 5)
    return times


def measure(card: Card, model: Llama, context: int, sweeps: bool) -> dict[str, Any]:
    decode, prefill = Step(model, 1, context), Step(model, context, 0)
    figures: dict[str, Any] = {"context": context}
    for name, step in (("step", decode), ("prefill", prefill)):  # a prefill rewrites the cache
        timer, figures[f"{name}_error"] = step.timer(card, {})
        figures |= card.time_in_turns({f"{name}_microseconds": timer})
        if sweeps and step is decode:
            figures["sweep"] = sweep(card, step)
    return figures


def main() -> None:
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["1B", "8B"])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 2048])
    options = parser.parse_args()
    card = Card(options.library)
    torch.manual_seed(0)

    print(f"{card.name}, in {options.dtype}.\n")
    print_row("Model", "Context", "Step, µs", "Prefill, ms", "Error of the logits", header=True)
    rows = []
    for name in options.models:
        slots = 2 * max(options.contexts)
        model = Llama(SHAPES[name], slots, getattr(torch, options.dtype), card.device)
        for context in options.contexts:
            row = measure(card, model, context, options.sweep and context == options.contexts[0])
            rows.append({"model": name, **row})
            step, prefill = row["step_microseconds"], row["prefill_microseconds"] / 1000
            error = max(row["step_error"], row["prefill_error"])
            print_row(name, context, f"{step:.0f}", f"{prefill:.2f}", f"{error:.4f}")
    timing.save(options.json, {"card": card.name, "dtype": options.dtype, "steps": rows})


if __name__ == "__main__":
    main()
