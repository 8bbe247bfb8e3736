"""The one seeded list of cases that checks every kernel: CPU, emulated CUDA and a real GPU.

A case is a node of docs/ops.md with its inputs. Shapes are chosen; the other options are drawn,
so that a few hundred cases meet in many combinations.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from random import Random
from typing import Any, TypeVar

from onnxq.diagnosis.attention.cases import (
    attention_cases,
    cross_cases,
    guess_cases,
    int16_cases,
    sink_cases,
)
from onnxq.diagnosis.case import Case, some
from onnxq.diagnosis.elements import DTYPES
from onnxq.diagnosis.experts import expert_cases
from onnxq.quant.packing import COMMON_BITS, KERNEL_BITS

BLOCK_SIZES = (16, 32, 64, 128)
_OTHER_BITS = tuple(bits for bits in KERNEL_BITS if bits not in COMMON_BITS)
_ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh")

Item = TypeVar("Item")


@cache
def all_cases() -> tuple[Case, ...]:
    draw = Random(0)
    families = (
        _matmul_cases,
        _lookup_cases,
        _rounding_cases,
        _prologue_cases,
        attention_cases,
        _greedy_cases,
        _width_cases,
        _block_cases,
        expert_cases,
        sink_cases,
        int16_cases,
        cross_cases,
        guess_cases,
    )
    return tuple({case.name: case for family in families for case in family(draw)}.values())


def first_of_each(items: Iterable[Item], kind: Callable[[Item], Hashable]) -> list[Item]:
    found: dict[Hashable, Item] = {}
    for item in items:
        found.setdefault(kind(item), item)
    return list(found.values())


def session_cases() -> list[Case]:
    """A session's check is about the way to the kernels, so one of each op and type will do."""
    return first_of_each(all_cases(), lambda case: (case.op, case.dtype))


def _weight_traits(draw: Random) -> list[str]:
    return some(draw, "zeros") + [trait for trait in ("scales32",) if draw.random() < 0.3]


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
    extras = [*_weight_traits(draw), *some(draw, "bias"), *traits]
    if options["epilogue"] == "residual":
        extras.append("residual")
    elif options["epilogue"] == "split" and n > 2:
        grain = draw.choice((1, 32)) if n > 64 else 1
        cuts = sorted(draw.sample(range(grain, n, grain), draw.choice((1, 2))))
        attributes["split"] = [end - start for start, end in itertools.pairwise([0, *cuts, n])]
    elif options["epilogue"] not in ("", "split"):
        attributes |= {"N": n + n % 2, "gate": options["epilogue"]}
    op = f"Int{options['bits']}MatMul"
    if options["bits"] in _OTHER_BITS:
        op, attributes["bits"] = "QuantMatMul", options["bits"]
    return Case(op, options["dtype"], shape, attributes, tuple(extras))


def _matmul_cases(draw: Random) -> Iterator[Case]:
    # Regular shapes reach the fast paths: each format, for decode, a small batch and prefill.
    for bits, block_size, dtype in itertools.product((4, 8), BLOCK_SIZES, DTYPES):
        for m in (1, draw.choice((2, 3, 4, 5, 8)), draw.choice((9, 16, 17, 33, 70))):
            k, n = draw.choice((128, 256, 384, 640)), draw.choice((64, 96, 128))
            for compute in ("int8", "float"):
                fixed = {"bits": bits, "block_size": block_size, "dtype": dtype}
                yield _matmul(draw, (m,), k, n, *some(draw, "outliers"), compute=compute, **fixed)
    for _ in range(120):
        m = draw.choice((1, 1, 2, 3, 4, 6, 7, 8, 13, 16, 31, 65))
        k = draw.choice((1, 7, 16, 17, 31, 33, 48, 72, 96, 127, 129, 200, 257, 576))
        n = draw.choice((1, 2, 3, 7, 15, 17, 24, 33, 63, 100, 191))
        yield _matmul(draw, (m,), k, n, *some(draw, "outliers", "misaligned"))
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


def _after_norm(
    draw: Random, norm: str, m: int, k: int, n: int, *traits: str, **fixed: Any
) -> Case:
    channels = ("gain",) * (draw.random() < 0.8) + ("shift",) * (draw.random() < 0.3)
    plain = _matmul(draw, (m,), k, n, *channels, *some(draw, "constant"), *traits, **fixed)
    prologue = {"norm": norm, "epsilon": draw.choice((1e-6, 1e-5, 0.25))} if norm else {}
    return _general(plain, **prologue)


def _general(case: Case, **attributes: Any) -> Case:
    """The same product as a QuantMatMul, with more attributes."""
    return replace(
        case, op="QuantMatMul", attributes=case.attributes | {"bits": case.bits} | attributes
    )


def _width_cases(draw: Random) -> Iterator[Case]:
    """The widths that only QuantMatMul and the lookups have, where codes may straddle bytes."""
    for bits, block_size in itertools.product(_OTHER_BITS, BLOCK_SIZES):
        fixed: dict[str, Any] = {"bits": bits, "block_size": block_size}
        for m in (1, draw.choice((2, 3, 5, 8)), draw.choice((9, 17, 33, 70))):
            k, n = draw.choice((128, 256, 384, 640)), draw.choice((32, 64, 96))
            compute = draw.choice(("int8", "int8", "float"))
            yield _matmul(draw, (m,), k, n, *some(draw, "outliers"), compute=compute, **fixed)
        m, k = draw.choice((1, 3, 7, 20)), draw.choice((1, 17, 72, 129, 200, 577))
        norm, n = draw.choice(("", "rms", "layer")), draw.choice((1, 7, 33, 63))
        yield _after_norm(draw, norm, m, k + bool(norm), n, *some(draw, "misaligned"), **fixed)
        m = draw.choice((1, 4, 18))
        yield _matmul(draw, (m,), 256, 32, "saturated", compute="int8", epilogue="", **fixed)
        op, shape = draw.choice(
            (("QuantGather", (2, 7)), ("QuantGather", (1,)), ("Dequantize", ()))
        )
        yield _lookup(draw, op, draw.choice(DTYPES), shape, bits, block_size)


def _block_cases(draw: Random) -> Iterator[Case]:
    """What an encoder's block asks of a product: an activation, and the norm's own result."""
    widths = itertools.cycle(KERNEL_BITS)
    for activation, m in itertools.product(_ACTIVATIONS, (1, 5, 40)):
        k, n = draw.choice((72, 128, 256)), draw.choice((33, 64, 96))
        norm, traits = draw.choice(("", "layer")), some(draw, "outliers", "misaligned")
        case = _after_norm(draw, norm, m, k, n, *traits, bits=next(widths), epilogue="")
        yield _general(case, activation=activation, **({"normed": 1} if norm else {}))
    for m, activation in ((2, "relu"), (20, "relu"), (20, "gelu")):
        yield _general(_matmul(draw, (m,), 128, 32, "nan", epilogue=""), activation=activation)
    for m in (1, 19):  # narrow and deep: K is split, and the function must follow the whole sum
        yield _general(_matmul(draw, (m,), 2176, 32, epilogue=""), activation="gelu")
    for (m, k, n), epilogue in itertools.product(
        ((1, 256, 600), (7, 129, 24), (130, 384, 136), (0, 64, 8)), ("", "split", "silu")
    ):
        norm, traits = draw.choice(("layer", "layer", "rms", "")), some(draw, "misaligned")
        case = _after_norm(draw, norm, m, k, n, *traits, bits=next(widths), epilogue=epilogue)
        yield _general(case, normed=1)


def _prologue_cases(draw: Random) -> Iterator[Case]:
    case = partial(_after_norm, draw)
    norms = ("", "rms", "layer")
    for norm, dtype, m in itertools.product(norms, DTYPES, (1, 3, 8, 16, 40)):
        k, n = draw.choice((128, 256, 576)), draw.choice((64, 96, 128))
        yield case(norm, m, k, n, *some(draw, "outliers"), dtype=dtype)
    for _ in range(24):
        m = draw.choice((1, 2, 4, 7, 13, 33))
        k, n = draw.choice((2, 17, 48, 72, 129, 200)), draw.choice((1, 7, 24, 63))
        yield case(draw.choice(norms), m, k, n, *some(draw, "outliers", "misaligned"))
    for norm, (m, k, n) in itertools.product(
        norms[1:], ((1, 576, 960), (1, 4224, 48), (5, 2211, 32), (130, 320, 136), (0, 64, 8))
    ):
        yield case(norm, m, k, n)
    for m, dtype in itertools.product((1, 20), DTYPES):
        yield case("layer", m, 384, 32, "offset", dtype=dtype, compute="float")
        yield case("rms", m, 384, 32, "outliers", "loud", dtype=dtype)
    for m, norm, trait in itertools.product((2, 20), norms[1:], ("nan", "infinity", "flat")):
        yield case(norm, m, 128, 32, trait)


def _greedy_cases(draw: Random) -> Iterator[Case]:
    dtypes = itertools.cycle(DTYPES)
    for traits in ((), ("ties",), ("edges",), ("infinity",), ("nan",)):
        for shape in ((1, 1, 49152), (4, 1031), (2, 3, 7), (2, 20001)):
            yield Case("Greedy", next(dtypes), shape, {}, (*traits, *some(draw, "misaligned")))
    for extreme in ((1,), (300, 1), (0, 5), (1, 151936)):
        yield Case("Greedy", next(dtypes), extreme, {})


def _lookup(
    draw: Random, op: str, dtype: str, shape: tuple[int, ...], bits: int, size: int, *traits: str
) -> Case:
    k, n = draw.choice((1, 33, 128, 200, 256, 576)), draw.choice((1, 9, 50, 191))
    attributes = {"K": k, "N": n, "block_size": size, "bits": bits}
    extras = (*_weight_traits(draw), *some(draw, "misaligned"), *traits)
    return Case(op, dtype, shape, attributes, extras)


def _lookup_cases(draw: Random) -> Iterator[Case]:
    def case(op: str, shape: tuple[int, ...], bits: int, block_size: int, *traits: str) -> Case:
        return _lookup(draw, op, next(dtypes), shape, bits, block_size, *traits)

    dtypes = itertools.cycle(DTYPES)
    for bits, block_size in itertools.product((4, 8), BLOCK_SIZES):
        for shape in ((1,), (2, 7), (70,)):
            yield case("QuantGather", shape, bits, block_size, *some(draw, "int32"))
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
                yield case(options, shape, *some(draw, "outliers", "misaligned"), scope=scope)
        for trait in ("flat", "far", "tiny", "nan"):
            yield case(options, (5, 70), trait, scope="token")
            yield case(options, (3, 64), trait)
        yield case(
            options, (4, 50), "ties", scope="token", **({"bits": 4} if "grid" in options else {})
        )
        yield case(options, (2, 20011), "outliers", scope="token")  # no cap on a group's length
        yield case(options, (70, 1001), "outliers", scope="tensor")
        yield case(options, draw.choice(((), (1,), (0, 4), (3, 0), (300, 1))))
