"""Which nodes express a planned site. Each target is a module with the functions of `Target`."""

from onnxq.rewriter.targets import custom, ort, qdq
from onnxq.rewriter.targets.protocol import Epilogue, MatMulTarget, StoredWeight, Target

_ALL: tuple[Target, ...] = (custom, ort, qdq)
TARGETS = {target.NAME: target for target in _ALL}

__all__ = ["TARGETS", "Epilogue", "MatMulTarget", "StoredWeight", "Target"]
