"""Cases that cross the CPU kernels' own seams: chunks, tiles, patches, stretches and windows."""

import itertools
from dataclasses import dataclass, field
from random import Random

from onnxq.diagnosis.attention.cases import CACHES, attention
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.cases import BLOCK_SIZES
from onnxq.diagnosis.elements import DTYPES


@dataclass(frozen=True)
class Given(Case):
    """A case with some of its inputs chosen."""

    chosen: dict = field(default_factory=dict)

    def inputs(self):
        return super().inputs() | self.chosen


def product(m, k, n, *traits, bits=4, block_size=32, compute="int8", dtype="float32", **more):
    attributes = {"K": k, "N": n, "block_size": block_size, "compute": compute, **more}
    return Case(f"Int{bits}MatMul", dtype, (m,), attributes, traits)


def row_ends():
    """Every number of blocks after the last long stretch, and every height of a tile."""
    heights = itertools.cycle(range(1, 14))
    for blocks in range(1, 36):
        yield product(1 + blocks % 4, 32 * blocks, 16, "zeros")
        yield product(next(heights), 32 * blocks - 5, 35, "zeros", "misaligned")
    for block_size, m, traits in itertools.product(
        (32, 64, 128), (1, 2, 3, 4), (("zeros",), (), ("scales32",), ("scales32", "zeros"))
    ):
        yield product(m, 1152 + block_size * (m - 1), 67, *traits, block_size=block_size)


def paired_runs():
    """One row of A reads W in two runs, of which the second may be short or missing."""
    for n in (64, 66, 128, 130, 254, 386):
        yield product(1, 352, n, "zeros", "bias", "residual")
        yield product(1, 1120, n, "bias", gate="silu", block_size=64)
        yield product(1, 256, n, "zeros", "misaligned", split=[n - 35, 2, 33])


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
    for bits in (4, 8):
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
    for tokens in (4, 5, 8, 9, 12, 13, 16, 17, 24, 25, 32, 33, 48, 49, 96, 97):
        yield attention((1, tokens), next(contexts), (1, 1, 20), causal=1, cache=next(caches))
