"""Cases that cross the CPU kernels' own seams: chunks, tiles, patches, stretches and windows."""

import itertools
from dataclasses import dataclass, field
from random import Random

import numpy as np

from onnxq.diagnosis.attention.case import AttentionCase
from onnxq.diagnosis.attention.cases import CACHES, attention
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.cases import BLOCK_SIZES
from onnxq.diagnosis.elements import DTYPES
from onnxq.quant import Packing


@dataclass(frozen=True)
class Given(Case):
    """A case with some of its inputs chosen."""

    chosen: dict = field(default_factory=dict)

    def inputs(self):
        return super().inputs() | self.chosen


@dataclass(frozen=True)
class GivenAttention(Given, AttentionCase):
    pass


def product(m, k, n, *traits, bits=4, block_size=32, compute="int8", dtype="float32", **more):
    attributes = {"K": k, "N": n, "block_size": block_size, "compute": compute, **more}
    if bits in (4, 8) and not {"activation", "normed"} & set(more):
        return Case(f"Int{bits}MatMul", dtype, (m,), attributes, traits)
    return Case("QuantMatMul", dtype, (m,), {"bits": bits, **attributes}, traits)


def row_ends():
    """Rows that end at every lane of a stretch, and every height of a tile."""
    heights = itertools.cycle(range(1, 14))
    for blocks in range(1, 36):
        yield product(1 + blocks % 4, 32 * blocks, 32, "zeros")
        yield product(1 + blocks // 2 % 4, 32 * blocks - 3, 32, "zeros", bits=8)
        yield product(next(heights), 32 * blocks - 5, 35, "zeros", "misaligned")
    for bits, block_size, m, traits in itertools.product(
        (4, 8), (32, 64, 128), (1, 2, 3, 4), (("zeros",), (), ("scales32",), ("scales32", "zeros"))
    ):
        k, n = 1152 + block_size * (m - 1), 64 if "zeros" in traits else 67
        yield product(m, k, n, *traits, bits=bits, block_size=block_size)


def widened_rows():
    """The same for widths that are widened, whose loads must stop at the last byte of W."""
    heights, blocks = itertools.cycle((1, 1, 2, 3, 4, 5, 6)), itertools.cycle(range(8, 35))
    for bits, block_size, traits in itertools.product(
        (2, 3, 5, 6), BLOCK_SIZES, (("zeros",), ("zeros", "scales32"), ())
    ):
        for n in (32, 35):
            k = block_size * next(blocks)
            yield product(next(heights), k, n, *traits, bits=bits, block_size=block_size)
    # Rows that end at every lane of a stretch, in runs that reach the last row or leave some over.
    for bits, count in itertools.product((2, 3, 5, 6), range(1, 33)):
        yield product(1 + count % 4, 32 * count, 64 + count % 2, "zeros", bits=bits)


def rows_in_company():
    """Every format and epilogue, with K in one chunk or several, and some columns left over."""
    draw = Random(0)
    endings = [
        (("bias",), {}),
        (("bias", "residual"), {}),
        ((), {"gate": "silu"}),
        (("bias",), {"activation": "gelu"}),
    ]
    for bits, block_size, compute in itertools.product(
        (2, 3, 4, 5, 6, 8), BLOCK_SIZES, ("int8", "float")
    ):
        traits, more = draw.choice(endings)
        traits += draw.choice((("zeros",), ("zeros", "scales32"), ()))
        k, n = draw.choice((70, 576, 1100)), draw.choice((32, 50))
        yield product(7, k, n, *traits, bits=bits, block_size=block_size, compute=compute, **more)


def largest_sums():
    """Sums in int16 wrap around on their way, and must come to rest within its range."""
    for bits, block_size, m in itertools.product((2, 3, 4, 5, 6, 8), (16, 32, 128), (1, 3, 6)):
        yield product(m, 512, 32, "saturated", "zeros", bits=bits, block_size=block_size)


def lone_overflows():
    """In a quiet panel, one half of one lane's sum is on either side of the range of int16."""
    draw = Random(0)
    for bits, block_size, size in itertools.product((5, 6), BLOCK_SIZES, (15, 17, 31)):
        m, k, n, sign = 7, 2 * block_size, 32, draw.choice((1, -1))
        first = draw.randrange(0, k, min(block_size, 32)) + draw.choice((0, 8))
        loud = [first + i for i in range(min(block_size, 32)) if i % 16 < 8]
        a = np.zeros((m, k), np.float32)
        a[:, ::block_size] = 1
        a[draw.randrange(m), loud] = 1
        zero = 0 if sign > 0 else 2**bits - 1
        codes = np.full((n, k), zero, np.uint8)
        codes[draw.randrange(n), loud] = zero + sign * min(size * 32 // len(loud) // 2, 2**bits - 1)
        chosen = {
            "A": a,
            "codes": Packing(bits).pack(codes).reshape(n, 2, -1),
            "zeros": Packing(bits).pack(np.full((n, 2), zero, np.uint8)),
            "scales": np.ones((n, 2), np.float16),
        }
        yield Given(**vars(product(m, k, n, bits=bits, block_size=block_size)), chosen=chosen)


def paired_runs():
    """One row of A reads W in two runs, which may leave some rows over."""
    for n in (38, 64, 96, 130, 254, 386):
        yield product(1, 544, n, "zeros", "bias", "residual")
        yield product(1, 1120, n, "bias", gate="silu", block_size=64)
        yield product(1, 544, n, "zeros", "bias", gate="gelu", bits=5)
        yield product(1, 576, n, "zeros", "misaligned", split=[n - 35, 2, 33])


def several_chunks():
    draw = Random(0)
    for bits, block_size, compute, m in itertools.product(
        (4, 8), BLOCK_SIZES, ("int8", "float"), (1, 4, 7)
    ):
        options = {
            "bits": bits,
            "block_size": block_size,
            "compute": compute,
            "dtype": draw.choice(DTYPES),
        }
        k = draw.choice((1024, 1025, 2048, 2211))
        yield product(
            m, k, draw.choice((32, 37)), "zeros", *draw.choice(((), ("scales32",))), **options
        )
        yield product(m, 1024, 32, "saturated", "zeros", **options)
        yield product(m, k, 37, "zeros", **options | {"bits": draw.choice((2, 3, 5, 6))})


def several_tasks():
    yield product(1, 8448, 150, "zeros", "bias", gate="silu")
    yield product(3, 576, 200, "zeros", "residual", dtype="float16")
    yield product(139, 96, 130, "bias", split=[63, 2, 65])
    yield product(71, 4160, 40, "zeros", "residual")
    yield product(137, 64, 70, "zeros", compute="float", gate="gelu")
    for stochastic, (shape, scope) in itertools.product(
        (0, 1),
        (
            ((9, 4097), {"scope": "token"}),
            ((61, 1023), {"scope": "group", "group_size": 100}),
            ((2, 70001), {"scope": "group", "group_size": 66001}),
        ),
    ):
        attributes = {"bits": 8, "asymmetric": 1, "stochastic": stochastic, **scope}
        yield Case("QuantizeDequantize", DTYPES[stochastic], shape, attributes, ("outliers",))
    for m, n, bits in ((2, 71, 5), (140, 70, 6), (137, 96, 3)):
        yield product(m, 1100, n, "bias", "gain", bits=bits, activation="gelu", normed=1)
    yield product(137, 64, 160, "bias", "misaligned", split=[32, 96, 32])
    yield attention((2, 197), None, (2, 2, 32), "packed", "mask32")
    yield attention((2, 70), None, (4, 2, 24), "misaligned", dtype="float16", causal=1)
    for bits in (2, 3, 4, 5, 6, 8):
        attributes = {"K": 2211, "N": 19, "block_size": 16, "bits": bits}
        yield Case("Dequantize", "float32", (), attributes, ("zeros",))
    for tokens, context in ((1, 1300), (2, 500), (150, 100)):
        yield attention((2, tokens), context, (6, 2, 64), "tables", "mask32", causal=1)


def query_counts():
    """Numbers of queries on either side of each kernel limit, and each end of a tile of slots."""
    caches, contexts = itertools.cycle(CACHES), itertools.cycle(range(58, 71))
    for group in range(1, 11):
        for size in (32, 80):
            yield attention((1, 1), next(contexts), (group, 1, size), "tables", cache=next(caches))
    for tokens in (4, 5, 8, 9, 12, 13, 16, 17, 24, 25, 32, 33, 48, 49, 192, 193):
        yield attention((1, tokens), next(contexts), (1, 1, 20), causal=1, cache=next(caches))


def extreme_sums():
    """Equal magnitudes give 16-bit pairs their largest sums. A key of zeros shows a wrong score."""
    for size, sign in itertools.product((2, 64, 256), (1, -1)):
        case = attention((1, 130), 0, (1, 1, size), cache="float16")
        ones = np.ones((1, 130, size), np.float32)
        first_is_zero = ones * (np.arange(130) > 0)[:, None]
        chosen = {"query": ones * sign / size, "key": first_is_zero, "value": first_is_zero * sign}
        yield GivenAttention(**vars(case), chosen=chosen)
