"""Cases on top of the shared list, for the paths that depend on the size of the card."""

import itertools

from onnxq.diagnosis.cases import Case

_EPILOGUES = ("", "residual", "silu", "split", "gelu")


def product(m, k, n, *traits, dtype="float16", bits=4, block_size=32, epilogue=""):
    attributes = {"K": k, "N": n, "block_size": block_size, "compute": "float"}
    if epilogue == "residual":
        traits += ("residual",)
    elif epilogue == "split":
        attributes["split"] = [n - 24, 8, 16]
    elif epilogue:
        attributes["gate"] = epilogue
    return Case(f"Int{bits}MatMul", dtype, (m,), attributes, traits)


def rounding(shape, dtype="float16", **attributes):
    return Case("QuantizeDequantize", dtype, shape, attributes, ("outliers",))


def card_cases(multiprocessors):
    """Each tensor-core kernel in each format, with ragged ends and several turns of its loop."""
    wide = 256 * max(1, multiprocessors // 2) - 4
    shapes = [
        (5, 32 * multiprocessors + 4, 6688),  # a GEMV whose warps take three slices or more
        (11, 36, 3360),
        (257, 100, 544 if multiprocessors > 1 else 288),  # small tiles
        (250, wide, 672),  # large tiles
    ]
    elements = [("float16", ()), ("float16", ("scales32",)), ("bfloat16", ())]
    epilogues, block_sizes = itertools.cycle(_EPILOGUES), itertools.cycle((32, 64, 128, 32))
    optional = itertools.cycle([("zeros", "bias"), ("zeros",), ("bias",), ("zeros", "outliers")])
    for (dtype, scales), bits, short in itertools.product(elements, (4, 8), (True, False)):
        block_size = 16 if short else next(block_sizes)
        next(optional)  # so that each shape meets each
        for m, n, k in shapes:
            options = {"dtype": dtype, "bits": bits, "block_size": block_size}
            yield product(m, k, n, *scales, *next(optional), epilogue=next(epilogues), **options)


def split_cases():
    """Products so narrow and deep that K is split between blocks, and groups cut into parts."""
    for m, dtype, epilogue in [
        (1, "float16", "residual"),
        (13, "bfloat16", "silu"),
        (3, "float32", "split"),
        (20, "float32", "gelu_tanh"),
    ]:
        yield product(m, 8480, 42, "zeros", "bias", dtype=dtype, epilogue=epilogue)
    yield product(260, 1312, 36, "zeros", "bias", epilogue="residual")
    for dtype, columns in itertools.product(("float32", "float16", "bfloat16"), (40000, 40001)):
        noise = {"stochastic": 1, "seed": 5, "site": 2}
        yield rounding((2, columns), dtype, scope="group", group_size=30000, **noise)
