"""The cases of Attention and CrossAttention. Sizes are chosen, and the other options are drawn."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

from onnxq.diagnosis.attention.case import BIASES, MASKS, ROPES, AttentionCase
from onnxq.diagnosis.case import some
from onnxq.diagnosis.elements import DTYPES

CACHES = ("", "float16", "int8")


def attention(
    shape: tuple[int, int],
    context: int | None,
    heads: tuple[int, int, int],
    *traits: str,
    dtype: str = "float32",
    **attributes: Any,
) -> AttentionCase:
    """New tokens after `context` slots, or with no cache. `heads` is (query, KV, their size)."""
    total = (context or 0) + shape[1]
    past = context
    if "in_place" in traits or "spare" in traits:
        past = total + 5 if "spare" in traits else total
    sizes = dict(zip(("heads", "kv_heads", "head_size"), heads, strict=True))
    given = sizes | {name: value for name, value in attributes.items() if value}
    return AttentionCase("Attention", dtype, shape, given, traits, total=total, past=past)


def cross_attention(
    shape: tuple[int, int], slots: int, heads: tuple[int, int, int], *traits: str, **options: Any
) -> AttentionCase:
    """Tokens against `slots` keys of another sequence."""
    case = attention(shape, None, heads, *traits, **options)
    return replace(case, op="CrossAttention", total=slots)


def _drawn(
    draw: Random,
    shape: tuple[int, int],
    context: int | None,
    heads: tuple[int, int, int],
    *traits: str,
    **fixed: Any,
) -> AttentionCase:
    def rarely(*options: Any) -> list[Any]:
        return [draw.choice(options)] if draw.random() < 0.3 else []

    extras = [*traits, *some(draw, "packed"), *rarely(*MASKS), *rarely(*BIASES), *rarely("total")]
    extras += rarely("query_norm") + rarely("key_norm") + rarely("misaligned", "sharp", "flat")
    options: dict[str, Any] = {"dtype": draw.choice(DTYPES), "causal": int(draw.random() < 0.8)}
    windows = (1, 5, 64, 100) if options["causal"] else (0,)
    rare = {"softcap": (1.5, 30.0), "scale": (0.3, 0.02), "epsilon": (0.5,), "window": windows}
    options |= {name: value for name, values in rare.items() for value in rarely(*values)}
    if heads[2] > 1 and draw.random() < 0.8:
        extras += [draw.choice(ROPES), *rarely("partial")]
        options["interleaved"] = int(draw.random() < 0.3)
    if context is not None:
        extras += some(draw, "in_place", "last") + rarely("spare")
        options["cache"] = draw.choice(CACHES)
    return attention(shape, context, heads, *extras, **options | fixed)


def attention_cases(draw: Random) -> Iterator[AttentionCase]:
    # As a decoder's own loop runs it: a step, and a chunk of a prompt.
    usual = ("packed", "tables", "last", "in_place")
    for dtype, cache in itertools.product(DTYPES, CACHES):
        options: dict[str, Any] = {"dtype": dtype, "cache": cache, "causal": 1}
        yield attention((1, 1), 700, (9, 3, 64), *usual, **options)
        yield attention((2, 1), 150, (8, 2, 128), *usual, **options)
        yield attention((1, 70), 90, (3, 1, 64), *usual, **options)
        yield attention((1, 37), 0, (2, 1, 128), "packed", "tables", "mask64", **options)
    # Each size of head, for one token, a few, and many.
    groups = itertools.cycle(((2, 2), (4, 2), (3, 1), (4, 1), (8, 1), (7, 1), (1, 1)))
    for size in (1, 2, 7, 16, 24, 32, 33, 64, 80, 96, 128, 192, 256):
        for tokens in (1, 1, draw.choice((2, 3, 5)), draw.choice((16, 17, 33))):
            shape, context = (draw.choice((1, 2, 3)), tokens), draw.choice((0, 1, 15, 63, 64, 130))
            yield _drawn(draw, shape, context, (*next(groups), size))
    for tokens, size in itertools.product((1, 9, 64, 75), (12, 32, 64)):  # encoders
        yield _drawn(draw, (2, tokens), None, (2, 2, size), causal=0, window=0)
        yield _drawn(draw, (1, tokens), None, (*next(groups), size))
    for context, cache in zip((1023, 2100, 4500) * 3, sorted(CACHES * 3), strict=True):
        yield _drawn(draw, (draw.choice((1, 2)), 1), context, (*next(groups), 64), cache=cache)
    for tokens, window in itertools.product((1, 4, 140), (1, 33, 128, 1000)):
        yield _drawn(draw, (1, tokens), 200, (2, 1, 32), causal=1, window=window)
    for tokens, context, heads in (
        (1, 300, (16, 1, 64)),
        (1, 40, (71, 1, 64)),
        (3, 1500, (4, 2, 128)),
        (300, 0, (2, 1, 64)),
        (130, 520, (2, 2, 64)),
    ):
        yield _drawn(draw, (1, tokens), context, heads)
    for shape, past in itertools.product(((2, 1), (3, 20)), (None, 100)):
        for hider in ("mask64", "bias"):
            yield _drawn(draw, shape, past, (4, 2, 64), hider, "blind")
    for tokens, cache in itertools.product((1, 40), CACHES):  # rows of different lengths
        yield attention(
            (4, tokens), 10, (4, 2, 64), "last", "tables", "spare", causal=1, cache=cache
        )
    for (tokens, context), dtype in itertools.product(((1, 420), (210, 130)), DTYPES):
        padding = ("mask8",) if dtype == "bfloat16" else ()
        yield attention((2, tokens), context, (2, 2, 32), "bias", "chunks", *padding, dtype=dtype)
    yield attention((0, 3), 4, (2, 1, 16))
    yield attention((2, 0), 4, (2, 1, 16))
    yield attention((2, 0), None, (2, 1, 16))
    yield attention((4, 1), 6, (2, 1, 16), "positions", "bad_index", causal=1)


def guess_cases(draw: Random) -> Iterator[AttentionCase]:
    """A few tokens after `last`, as lookup checks them. Some rows are shorter than their tokens."""
    for shape, context, heads in (
        ((1, 8), 700, (9, 3, 64)),
        ((4, 5), 2, (4, 2, 32)),
        ((3, 2), 90, (18, 1, 80)),
        ((4, 7), 0, (2, 2, 16)),
    ):
        yield _drawn(draw, shape, context, heads, "last", causal=1)
    yield attention((2, 4), 150, (4, 2, 64), "last", "angles", "bias", causal=1, window=40)


def sink_cases(draw: Random) -> Iterator[AttentionCase]:
    """On each way to an output: whole and split steps, a wide group, a prompt and an encoder."""
    for shape, context, heads in (
        ((2, 1), 20, (4, 2, 64)),
        ((1, 1), 900, (8, 1, 64)),
        ((1, 3), 200, (20, 1, 32)),
        ((2, 37), 70, (6, 2, 24)),
        ((2, 19), None, (3, 3, 128)),
    ):
        yield _drawn(draw, shape, context, heads, "sinks")
        yield _drawn(draw, shape, context, heads, "far_sinks", "mask32", "blind")


def int16_cases(draw: Random) -> Iterator[AttentionCase]:
    """Float32 encoders that let the CPU multiply 16-bit integers."""
    yield attention((2, 197), None, (2, 2, 64), "packed", "mask64", compute="int16")
    yield _drawn(draw, (1, 75), None, (4, 2, 33), dtype="float32", compute="int16")


def cross_cases(draw: Random) -> Iterator[AttentionCase]:
    for dtype in DTYPES:  # as Whisper and T5 run it
        yield cross_attention((1, 1), 1500, (3, 3, 64), dtype=dtype)
        yield cross_attention((3, 1), 45, (2, 2, 64), "mask64", dtype=dtype)
        yield cross_attention((2, 21), 130, (2, 2, 64), "mask8", dtype=dtype)
    groups = itertools.cycle(((2, 2), (4, 2), (9, 1), (3, 1), (18, 1)))
    sizes = itertools.cycle((7, 16, 80, 128, 256))
    for tokens, slots in itertools.product((1, 4, 9, 70), (1, 5, 64, 333)):
        traits = some(draw, draw.choice([*MASKS]), draw.choice([*BIASES]), "misaligned")
        options: dict[str, Any] = {"dtype": draw.choice(DTYPES), "softcap": draw.choice((0, 1.5))}
        heads = (*next(groups), next(sizes))
        yield cross_attention((draw.choice((1, 2)), tokens), slots, heads, *traits, **options)
    for tokens in (1, 20):
        yield cross_attention((2, tokens), 100, (4, 2, 64), "mask32", "bias", "blind", scale=0.3)
        yield cross_attention((2, tokens), 0, (2, 1, 16))
    yield cross_attention((0, 3), 4, (2, 1, 16))
    yield cross_attention((2, 0), 4, (2, 1, 16))
