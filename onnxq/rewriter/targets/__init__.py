"""Which nodes express a planned site. Each target is a module with the functions of `Target`."""

from onnxq.rewriter.targets import custom, ort, qdq
from onnxq.rewriter.targets.protocol import Epilogue, MatMulTarget, StoredWeight, Target

TARGETS: dict[str, Target] = {"onnxq": custom, "ort": ort, "qdq": qdq}
# The targets that have nodes of their own for products and lookups. `qdq` keeps the model's.
MATMUL_TARGETS: dict[str, MatMulTarget] = {"onnxq": custom, "ort": ort}

__all__ = ["MATMUL_TARGETS", "TARGETS", "Epilogue", "MatMulTarget", "StoredWeight", "Target"]
