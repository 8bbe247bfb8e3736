"""Which nodes express a planned site. Each target is a module with the functions of `Target`."""

from typing import cast

from onnxq.rewriter.targets import custom, ort, qdq, web
from onnxq.rewriter.targets.protocol import Epilogue, MatMulTarget, StoredWeight, Target

_ALL: tuple[Target, ...] = (custom, ort, qdq)
TARGETS = {target.NAME: target for target in _ALL}
WEB = cast(Target, web)  # which `--for web` takes for `ort`

__all__ = ["TARGETS", "WEB", "Epilogue", "MatMulTarget", "StoredWeight", "Target"]
