"""The one seeded list of cases that checks every kernel: CPU, emulated CUDA and a real GPU.

A case is a node of docs/ops.md with its inputs. Shapes are chosen; the other options are drawn,
so that a few hundred cases meet in many combinations.
"""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any

import numpy as np

from onnxq.diagnosis.elements import ONNX_TYPES, representable

DTYPES = tuple(ONNX_TYPES)
BLOCK_SIZES = (16, 32, 64, 128)
# These hold T, and travel as float32. The others keep their own type.
TYPED_INPUTS = ("A", "X", "like", "bias", "residual")

Inputs = dict[str, np.ndarray | None]


@dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    shape: tuple[int, ...]  # of X or the indices; of A without its last axis
    attributes: dict[str, Any]
    traits: tuple[str, ...] = ()  # optional inputs, and what is special about the data

    @property
    def name(self) -> str:
        values = (f"{key}={_text(value)}" for key, value in self.attributes.items())
        return "-".join([self.op, self.dtype, _text(self.shape) or "scalar", *values, *self.traits])

    @property
    def bits(self) -> int:
        return self.attributes.get("bits", 4 if self.op == "Int4MatMul" else 8)

    def inputs(self) -> Inputs:
        """The node's inputs in order, None where absent."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        inputs: Inputs
        if self.op == "QuantizeDequantize":
            inputs = {"X": _activations(rng, self.shape, self.traits)}
        elif self.op.endswith("MatMul"):
            n, k = self.attributes["N"], self.attributes["K"]
            inputs = {
                "A": _activations(rng, (*self.shape, k), self.traits),
                **_weight(rng, self),
                "bias": rng.normal(size=n) if "bias" in self.traits else None,
                "residual": rng.normal(size=(*self.shape, n))
                if "residual" in self.traits
                else None,
            }
        else:
            lookup = {"indices": _indices(rng, self)} if self.op == "QuantGather" else {}
            inputs = {"like": np.zeros(1), **lookup, **_weight(rng, self)}
        for name in TYPED_INPUTS:
            if (values := inputs.get(name)) is not None:
                inputs[name] = representable(values, self.dtype)
        return inputs

    def output_shapes(self) -> list[tuple[int, ...]]:
        if self.op == "QuantizeDequantize":
            return [self.shape]
        n, k = self.attributes["N"], self.attributes["K"]
        if self.op.endswith("MatMul"):
            widths = self.attributes.get("split", [n // 2 if "gate" in self.attributes else n])
            return [(*self.shape, width) for width in widths]
        return [(*self.shape, k) if self.op == "QuantGather" else (n, k)]


@cache
def all_cases() -> tuple[Case, ...]:
    draw = Random(0)
    cases = itertools.chain(_matmul_cases(draw), _lookup_cases(draw), _rounding_cases(draw))
    return tuple({case.name: case for case in cases}.values())


def _text(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _weight(rng: np.random.Generator, case: Case) -> Inputs:
    """Every byte is random, so the padding past K and past the last zero point holds junk."""
    n, k, block_size = (case.attributes[name] for name in ("N", "K", "block_size"))
    blocks = -(-k // block_size)
    codes = rng.integers(0, 256, (n, blocks, block_size * case.bits // 8), np.uint8)
    zeros = rng.integers(0, 256, (n, -(-blocks * case.bits // 8)), np.uint8)
    scales = rng.uniform(0.5, 2, (n, blocks)) / (2 ** (case.bits - 1) * k**0.5)
    if "saturated" in case.traits:  # the largest sums that an integer accumulator can meet
        codes[0::2], zeros[0::2], codes[1::2], zeros[1::2] = 255, 0, 0, 255
    else:
        scales *= rng.choice([1, -1, 0], scales.shape, p=[0.6, 0.38, 0.02])
    return {
        "codes": codes,
        "scales": scales.astype(np.float32 if "scales32" in case.traits else np.float16),
        "zeros": zeros if "zeros" in case.traits else None,
    }


def _indices(rng: np.random.Generator, case: Case) -> np.ndarray:
    n = case.attributes["N"]
    indices = np.asarray(rng.integers(-n, n, case.shape))
    edges = [n - 1, -n, 0, -1]
    if "bad_index" in case.traits:
        edges = [n, -n - 1, 2**31 - 1 if "int32" in case.traits else 2**32, 0]
    indices.flat[: len(edges)] = edges[: indices.size]
    return indices.astype(np.int32 if "int32" in case.traits else np.int64)


def _activations(
    rng: np.random.Generator, shape: tuple[int, ...], traits: tuple[str, ...]
) -> np.ndarray:
    x = np.asarray(rng.normal(size=shape))
    if x.size < 2:
        return x
    rows = x.reshape(-1, shape[-1])
    if "outliers" in traits:
        x.flat[rng.integers(0, x.size, 1 + x.size // 200)] *= 100
        rows[0, -1], rows[-1, 0] = 300, -300
    if "saturated" in traits:
        rows[0::2], rows[1::2] = 1, -1
    if "flat" in traits:  # groups with no range at all
        rows[0], rows[1:2], rows[2:, : shape[-1] // 2] = 0, 0.75, 0
    if "far" in traits:  # wholly beyond ±10000, where a careless min or max would start
        rows[:] = np.abs(rows) * 4000 + 12000
        rows[1::2] *= -1
    if "tiny" in traits:  # subnormal in float16, and below the deepspeed grid's epsilon
        rows *= 1e-6
    if "ties" in traits:  # the step is 1 at 4 symmetric bits, and values fall between its levels
        rows[:] = rng.integers(-14, 15, rows.shape) / 2
        rows[:, 0] = 7
    if "nan" in traits:
        rows[0, shape[-1] // 2] = np.nan
    if "infinity" in traits:
        rows[-1, -1] = np.inf
    return x


def _some(draw: Random, *traits: str) -> list[str]:
    return [trait for trait in traits if draw.random() < 0.5]


def _weight_traits(draw: Random) -> list[str]:
    return _some(draw, "zeros") + [trait for trait in ("scales32",) if draw.random() < 0.3]


def _matmul(
    draw: Random, shape: tuple[int, ...], k: int, n: int, *traits: str, **fixed: Any
) -> Case:
    """A product whose options are drawn, but for those in `fixed`."""
    drawn: dict[str, tuple[Any, ...]] = {
        "bits": (4, 4, 8),
        "dtype": DTYPES,
        "block_size": BLOCK_SIZES,
        "compute": ("int8", "float"),
        "epilogue": ("", "", "residual", "split", draw.choice(("silu", "gelu", "gelu_tanh"))),
    }
    options = {name: draw.choice(values) for name, values in drawn.items()} | fixed
    attributes = {"K": k, "N": n, **{name: options[name] for name in ("block_size", "compute")}}
    extras = [*_weight_traits(draw), *_some(draw, "bias"), *traits]
    if options["epilogue"] == "residual":
        extras.append("residual")
    elif options["epilogue"] == "split" and n > 2:
        grain = draw.choice((1, 32)) if n > 64 else 1
        cuts = sorted(draw.sample(range(grain, n, grain), draw.choice((1, 2))))
        attributes["split"] = [end - start for start, end in itertools.pairwise([0, *cuts, n])]
    elif options["epilogue"] not in ("", "split"):
        attributes |= {"N": n + n % 2, "gate": options["epilogue"]}
    op = f"Int{options['bits']}MatMul"
    return Case(op, options["dtype"], shape, attributes, tuple(extras))


def _matmul_cases(draw: Random) -> Iterator[Case]:
    # Regular shapes reach the fast paths: each format, for decode, a small batch and prefill.
    for bits, block_size, dtype in itertools.product((4, 8), BLOCK_SIZES, DTYPES):
        for m in (1, draw.choice((2, 3, 4, 5, 8)), draw.choice((9, 16, 17, 33, 70))):
            k, n = draw.choice((128, 256, 384, 640)), draw.choice((64, 96, 128))
            for compute in ("int8", "float"):
                fixed = {"bits": bits, "block_size": block_size, "dtype": dtype}
                yield _matmul(draw, (m,), k, n, *_some(draw, "outliers"), compute=compute, **fixed)
    for _ in range(120):
        m = draw.choice((1, 1, 2, 3, 4, 6, 7, 8, 13, 16, 31, 65))
        k = draw.choice((1, 7, 16, 17, 31, 33, 48, 72, 96, 127, 129, 200, 257, 576))
        n = draw.choice((1, 2, 3, 7, 15, 17, 24, 33, 63, 100, 191))
        yield _matmul(draw, (m,), k, n, *_some(draw, "outliers", "misaligned"))
    for m, epilogue in itertools.product(
        (1, 4, 19), ("", "residual", "split", "silu", "gelu", "gelu_tanh")
    ):
        yield _matmul(draw, (m,), 256, 96, "misaligned", epilogue=epilogue)
        yield _matmul(draw, (m,), 2176, 32, epilogue=epilogue)  # narrow and deep: K is split
    for m, k, n in ((1, 576, 1536), (1, 8320, 40), (130, 256, 264), (257, 192, 130), (3, 64, 2050)):
        for dtype in DTYPES:
            yield _matmul(draw, (m,), k, n, dtype=dtype)
    for m, bits, block_size in itertools.product((1, 4, 18), (4, 8), BLOCK_SIZES):
        fixed = {"bits": bits, "block_size": block_size, "compute": "int8", "epilogue": ""}
        yield _matmul(draw, (m,), 256, 32, "saturated", **fixed)
    for m, trait, compute in itertools.product(
        (1, 3, 20), ("nan", "infinity", "flat", "tiny"), ("int8", "float")
    ):
        yield _matmul(draw, (m,), draw.choice((100, 128)), 32, trait, compute=compute)
    for shape in ((), (0,), (2, 0), (2, 3), (2, 1, 5)):
        yield _matmul(draw, shape, 64, 24)
    for dtype in ("float16", "bfloat16"):  # enough outputs for a large card's largest tiles
        attributes = {"K": 160, "N": 4000, "block_size": 32, "compute": "float"}
        yield Case("Int4MatMul", dtype, (1000,), attributes, ("zeros",))


def _lookup_cases(draw: Random) -> Iterator[Case]:
    def case(op: str, shape: tuple[int, ...], bits: int, block_size: int, *traits: str) -> Case:
        k, n = draw.choice((1, 33, 128, 200, 256, 576)), draw.choice((1, 9, 50, 191))
        attributes = {"K": k, "N": n, "block_size": block_size, "bits": bits}
        extras = (*_weight_traits(draw), *_some(draw, "misaligned"), *traits)
        return Case(op, next(dtypes), shape, attributes, extras)

    dtypes = itertools.cycle(DTYPES)
    for bits, block_size in itertools.product((4, 8), BLOCK_SIZES):
        for shape in ((1,), (2, 7), (70,)):
            yield case("QuantGather", shape, bits, block_size, *_some(draw, "int32"))
        for _ in DTYPES:
            yield case("Dequantize", (), bits, block_size)
    yield case("QuantGather", (), 4, 32)
    yield case("QuantGather", (3, 0), 8, 32)
    yield case("QuantGather", (6,), 4, 32, "bad_index")
    yield case("QuantGather", (6,), 8, 64, "bad_index", "int32")


def _rounding_cases(draw: Random) -> Iterator[Case]:
    def case(grid: dict[str, Any], shape: tuple[int, ...], *traits: str, **fixed: Any) -> Case:
        attributes = {**grid, "scope": draw.choice(("token", "group", "tensor"))}
        if "format" not in grid:
            attributes["bits"] = draw.choice((2, 3, 4, 8, 8, 12, 16))
        if grid.get("stochastic"):
            attributes["seed"] = draw.choice((0, 7, 2**40 + 3, -5))
            attributes["site"] = draw.choice((0, 11, 2**32 - 1))
        attributes |= fixed
        if attributes["scope"] == "group":
            attributes.setdefault("group_size", draw.choice((1, 3, 7, 16, 32, 50, 128, 1000)))
        return Case("QuantizeDequantize", next(dtypes), shape, attributes, traits)

    dtypes = itertools.cycle(DTYPES)
    grids: list[dict[str, Any]] = [{"format": "e4m3"}, {"format": "e5m2"}]
    for grid, asymmetric, stochastic in itertools.product(
        ("standard", "deepspeed"), (0, 1), (0, 1)
    ):
        grids.append({"grid": grid, "asymmetric": asymmetric, "stochastic": stochastic})
    for options in grids:
        for scope in ("token", "group", "tensor"):
            # Widths that divide by neither 4 nor 8 leave some threads of a block with no work.
            for shape in ((4, 128), (2, 3, 37), (5, 1031)):
                yield case(options, shape, *_some(draw, "outliers", "misaligned"), scope=scope)
        for trait in ("flat", "far", "tiny", "nan"):
            yield case(options, (5, 70), trait, scope="token")
            yield case(options, (3, 64), trait)
        yield case(
            options, (4, 50), "ties", scope="token", **({"bits": 4} if "grid" in options else {})
        )
        yield case(options, (2, 20011), "outliers", scope="token")  # no cap on a group's length
        yield case(options, (70, 1001), "outliers", scope="tensor")
        yield case(options, draw.choice(((), (1,), (0, 4), (3, 0), (300, 1))))
