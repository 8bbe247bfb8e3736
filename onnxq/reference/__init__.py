"""Each `ai.onnxq` op in plain torch, written from docs/ops.md to check the kernels against.

It needs only torch, and shares no rounding or packing code with the rest of the project.
"""

from onnxq.errors import require

require("torch", "export")  # first, so that its absence is explained

from onnxq.reference.decoding import attention, cross_attention, greedy  # noqa: E402
from onnxq.reference.nodes import run  # noqa: E402
from onnxq.reference.rounding import quantize_dequantize  # noqa: E402
from onnxq.reference.weights import dequantize, expert_matmul, gather, matmul  # noqa: E402

__all__ = [
    "attention",
    "cross_attention",
    "dequantize",
    "expert_matmul",
    "gather",
    "greedy",
    "matmul",
    "quantize_dequantize",
    "run",
]
