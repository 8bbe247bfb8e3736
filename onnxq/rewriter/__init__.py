"""The main job: load, tag, plan, quantize, emit, save."""

from onnxq.rewriter.rewriting import rewrite, rewrite_ready
from onnxq.rewriter.summary import Summary

__all__ = ["Summary", "rewrite", "rewrite_ready"]
