"""The decoding loop that `generate`, `chat` and `bench` share. See docs/generate.md."""

from onnxq.running.loop.loop import NOT_FINITE, Loop
from onnxq.running.loop.opening import CACHES, loop_on, open_loop

__all__ = ["CACHES", "NOT_FINITE", "Loop", "loop_on", "open_loop"]
