"""The main job: load, tag, plan, quantize, emit, save."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxq.rewriter.rewriting import Summary, rewrite, rewrite_ready

__all__ = ["Summary", "rewrite", "rewrite_ready"]


def __getattr__(name: str) -> Any:
    """Load the work on first use, so that `onnxq --help` can read `options` without onnx."""
    if name in __all__:
        return getattr(import_module("onnxq.rewriter.rewriting"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
