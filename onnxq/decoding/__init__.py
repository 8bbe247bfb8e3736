"""The decoding loop that `generate`, `chat` and `bench` share. See docs/generate.md."""

from onnxq.decoding.loop import NOT_FINITE, Loop
from onnxq.decoding.opening import CACHES, loop_on, open_loop

__all__ = ["CACHES", "NOT_FINITE", "Loop", "loop_on", "open_loop"]
