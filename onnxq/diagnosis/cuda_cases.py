"""CUDA cases on top of the shared list, for the paths that depend on the card and on a plan."""

import itertools
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from onnxq.diagnosis.attention.cases import attention, cross_attention
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.experts import expert_case
from onnxq.quant.packing import COMMON_BITS, KERNEL_BITS

_EPILOGUES = ("", "residual", "silu", "split", "gelu")
OTHER_BITS = [bits for bits in KERNEL_BITS if bits not in COMMON_BITS]


def matmul(
    m: int,
    k: int,
    n: int,
    *traits: str,
    dtype: str = "float16",
    bits: int = 4,
    block_size: int = 32,
    epilogue: str = "",
    norm: str = "",
) -> Case:
    attributes: dict[str, Any] = {"K": k, "N": n, "block_size": block_size, "compute": "float"}
    if epilogue == "residual":
        traits += ("residual",)
    elif epilogue == "split":
        attributes["split"] = [n - 24, 8, 16]
    elif epilogue == "relu":
        attributes["activation"] = epilogue
    elif epilogue:
        attributes["gate"] = epilogue
    if not norm and "constant" not in traits and bits in COMMON_BITS and epilogue != "relu":
        return Case(f"Int{bits}MatMul", dtype, (m,), attributes, traits)
    attributes |= {"bits": bits} | ({"norm": norm} if norm else {})
    return Case("QuantMatMul", dtype, (m,), attributes, traits)


def experts(
    shape: tuple[int, int], count: int, k: int, n: int, *traits: str, **options: Any
) -> Case:
    """`shape` is tokens and choices. The optional inputs that are not named are drawn."""
    options = {"dtype": "float16", "bits": 4, "block_size": 32, "epilogue": ""} | options
    draw = Random(f"{shape} {count} {k} {n} {options}")
    return expert_case(draw, shape, count, k, n, *traits, compute="float", **options)


def decode(context: int, heads: tuple[int, int, int], *traits: str, **options: Any) -> Case:
    return attention((1, 1), context, heads, "tables", "last", "in_place", *traits, **options)


def rounding(shape: tuple[int, ...], dtype: str = "float16", **attributes: Any) -> Case:
    return Case("QuantizeDequantize", dtype, shape, attributes, ("outliers",))


def planned_cases() -> Iterator[Case]:
    """Each tensor-core kernel in each format, with ragged ends and several turns of its loop.

    They are meant to be run in each of their plans.
    """
    shapes = [
        (1, 112, 6688),  # on a small card, rows that go round their ring of stages
        (5, 36, 6688),  # a GEMV whose warps take three slices or more
        (11, 36, 3360),
        (30, 70, 1056),
        (60, 200, 800),
        (250, 252, 672),  # large tiles, and on a small card several a block
    ]
    elements = [("float16", ()), ("float16", ("scales32",)), ("bfloat16", ()), ("float32", ())]
    epilogues, block_sizes = itertools.cycle(_EPILOGUES), itertools.cycle((32, 64, 128, 32, 128))
    optional = itertools.cycle(
        [
            ("zeros", "bias", "constant"),
            ("zeros",),
            ("bias", "constant"),
            ("zeros", "outliers"),
            ("zeros", "gain", "constant"),
            ("gain", "shift", "constant"),
            ("zeros", "constant"),
        ]
    )
    options: dict[str, Any]
    for (dtype, scales), bits, short in itertools.product(elements, (4, 8), (True, False)):
        if short and dtype == "float32":  # it is staged, and then just like float16
            continue
        options = {"dtype": dtype, "bits": bits, "block_size": 16 if short else next(block_sizes)}
        # The GEMMs take only float16, so one shape is enough to try another type's staging.
        for m, n, k in shapes if dtype == "float16" else shapes[:-2]:
            traits = next(optional)
            norm = "layer" if "shift" in traits else "rms" if "gain" in traits else ""
            yield matmul(m, k, n, *scales, *traits, epilogue=next(epilogues), norm=norm, **options)
    for m, n, block_size, traits in [
        (1, 37, 32, ("zeros", "bias", "constant")),
        (3, 74, 128, ("zeros", "outliers")),
        (5, 44, 128, ("gain", "constant")),
        (8, 68, 32, ("bias",)),
    ]:  # rows of whole slices, for the folded GEMV
        options = {"block_size": block_size, "norm": "rms" * ("gain" in traits)}
        yield matmul(m, 5120, n, *traits, epilogue=next(epilogues) * (n % 2 == 0), **options)
    for m in (1, 20):  # an activation, in every kernel
        yield matmul(m, 512, 48, "bias", epilogue="relu")
    yield matmul(40, 256, 37, "bias", epilogue="relu")
    yield from _planned_widths(elements[:3], epilogues)


def _planned_widths(
    elements: Sequence[tuple[str, tuple[str, ...]]], epilogues: Iterator[str]
) -> Iterator[Case]:
    """Rows of an odd number of steps start at every word of a chunk."""
    for bits in OTHER_BITS:  # the row GEMV is compiled for each
        yield matmul(1, 2080, 112, "zeros", "gain", bits=bits, norm="rms", epilogue=next(epilogues))
    widths = itertools.cycle((*OTHER_BITS, 3))
    for (dtype, scales), block_size in itertools.product(elements, (16, 32)):
        for m, n, k in [(5, 36, 1312), (11, 36, 800), (70, 44, 416)]:
            options: dict[str, Any] = {
                "dtype": dtype,
                "bits": next(widths),
                "block_size": block_size,
            }
            yield matmul(m, k, n, *scales, "zeros", epilogue=next(epilogues), **options)


def routed_cases() -> Iterator[Case]:
    """ExpertMatMul on each kernel, with choices that are sorted and that are not."""
    for bits, dtype, block_size in [(4, "float16", 32), (3, "bfloat16", 16), (8, "float32", 128)]:
        options = {"bits": bits, "dtype": dtype, "block_size": block_size}
        yield experts((2, 3), 16, 288, 44, "bad_index", epilogue="silu", **options)
        yield experts((1, 11), 32, 96, 132, "per_choice", epilogue="weights", **options)
        yield experts((21, 2), 5, 288, 36, "crowded", "bad_index", epilogue="weights", **options)
        yield experts((70, 2), 3, 160, 36, "crowded", epilogue="gelu", **options)
    yield experts((1, 2), 4, 8480, 8, epilogue="weights")  # K is split
    yield experts((50, 2), 2, 1312, 8, epilogue="silu")
    yield experts((2, 1), 4, 72, 1030, "misaligned")
    for epilogue, traits in [("weights", ()), ("silu", ("per_choice",))]:  # in two batches
        yield experts((343, 3), 2, 32, 8, *traits, epilogue=epilogue)


def split_cases() -> Iterator[Case]:
    """Work so narrow and deep that blocks share it: K, a group to round, or a context."""
    for m, dtype, epilogue in [
        (1, "float16", "residual"),
        (13, "bfloat16", "silu"),
        (3, "float32", "split"),
        (20, "float32", "gelu_tanh"),
    ]:
        yield matmul(m, 8480, 42, "zeros", "bias", dtype=dtype, epilogue=epilogue)
    yield matmul(260, 1312, 36, "zeros", "bias", epilogue="residual")
    for dtype, size in itertools.product(("float32", "float16", "bfloat16"), (64, 128, 256)):
        yield decode(600, (4, 2, size), dtype=dtype)
        # A prompt has kernels of its own, which are compiled for the same heads.
        yield attention((1, 9), 70, (2, 1, size), "tables", "last", "in_place", dtype=dtype)
    yield decode(600, (4, 2, 64), "sinks", dtype="float16")
    yield attention((1, 3), 600, (4, 2, 64), "tables", "last", "in_place", causal=1)
    yield cross_attention((1, 1), 600, (4, 2, 64), "mask64", dtype="float16")
    for dtype, columns in itertools.product(("float32", "float16", "bfloat16"), (40000, 40001)):
        noise: dict[str, Any] = {"stochastic": 1, "seed": 5, "site": 2}
        yield rounding((2, columns), dtype, scope="group", group_size=30000, **noise)
