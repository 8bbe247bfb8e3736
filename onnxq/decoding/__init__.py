"""The one decoding loop, over [batch, tokens]. See docs/decoding.md."""

from onnxq.decoding.continuations import Continuation, decode, decode_one, log_probability
from onnxq.decoding.loop import NOT_FINITE, Loop
from onnxq.decoding.opening import CACHES, loop_on, open_loop

__all__ = [
    "CACHES",
    "NOT_FINITE",
    "Continuation",
    "Loop",
    "decode",
    "decode_one",
    "log_probability",
    "loop_on",
    "open_loop",
]
