"""Whether a model bears a float16 KV cache in place of its float32 one.

Most do. But float16 keeps 11 bits, so it loses what keys or values differ by if they share a large
offset, and it loses whatever lies outside its range. How much that matters depends on the queries
and on the later layers too, so it is measured: the cache is shaken by many times its rounding
error, and the logits must stay where they were.
"""

import numpy as np

from onnxq.decoding.loop import Loop
from onnxq.errors import InputError

_CACHED_TOKENS, _SCORED_TOKENS, _SHAKES = 24, 4, 3
_SHAKE = 4  # in units of the last place; rounding's standard deviation is 0.29
# Of the logits' norm. Models that compute in int8 move by 0.01 to 0.04 on any change at all.
_MOST_CHANGE = 0.08


def bears_float16(loop: Loop) -> bool:
    """`loop` has a float16 cache in place. It is left with no text."""
    try:
        with np.errstate(all="ignore"):
            return bool(_change_when_shaken(loop) <= _MOST_CHANGE)  # never so for NaN
    except InputError:
        return False
    finally:
        loop.rewind()


def _change_when_shaken(loop: Loop) -> float:
    assert loop.steps.cache and loop.vocabulary
    random = np.random.default_rng(0)
    ids = random.integers(loop.vocabulary, size=_CACHED_TOKENS + _SCORED_TOKENS).tolist()

    def last_logits() -> np.ndarray:
        loop.rewind(_CACHED_TOKENS)
        loop.append(ids[_CACHED_TOKENS:], scored=_SCORED_TOKENS)
        logits = loop.scored_logits().astype(np.float32)
        logits[logits == -np.inf] = 0  # tokens that the model itself rules out
        return logits - logits.mean(axis=1, keepdims=True)

    loop.begin(ids[:_CACHED_TOKENS], room=_SCORED_TOKENS)
    steady = last_logits()
    cached = [array[0, :, :_CACHED_TOKENS] for array in loop.steps.cache.block.arrays.values()]
    originals = [(array.astype(np.float32), np.spacing(array)) for array in cached]
    changes = []
    for _ in range(_SHAKES):
        for array, (values, last_place) in zip(cached, originals, strict=True):
            array[...] = (
                values + _SHAKE * random.standard_normal(array.shape, np.float32) * last_place
            )
        changes.append(np.linalg.norm(last_logits() - steady) / np.linalg.norm(steady))
    return float(np.mean(changes))
